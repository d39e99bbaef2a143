// One row of the statistics in softmax_stats.py, and of their gradient, in a single pass or two.
#include <cfloat>

// Calls f(vector, index) along an unpadded row; lanes past its end hold -inf.
template <class F> INLINE void visit(const float* row, int64_t n, F f) {
  int64_t i = 0;
  for (; i + VL <= n; i += VL) f(load<Floats>(row + i), i);
  if (i == n) return;
  Floats last = splat(-INFINITY);
  memcpy(&last, row + i, (n - i) * sizeof(float));
  f(last, i);
}

// A row is folded in blocks of this many columns, counted from its first. So its statistics have
// the same bits however the row is handed over, provided that it is cut between blocks.
constexpr int STATS_BLOCK = 1008;  // `COLUMNS` in tails/stats.py

// Over the columns so far: the largest logit, and the sums of exp(z - top) and of that times z - top.
struct Running {
  double top, total, picked, moment;

  float log_sum() const { return total == 0 ? 0 : log(total); }  // 0 is a row of nothing but -inf

  void fold(const float* block, int64_t n) {
    Floats tops = splat(top), totals = {}, moments = {};
    visit(block, n, [&](Floats v, int64_t) { tops = v > tops ? v : tops; });
    float highest = top;
    for (int lane = 0; lane < VL; ++lane) highest = std::max(highest, tops[lane]);
    if (highest > top) {
      const double shift = std::max(top - highest, -1e4), scale = exp(shift);
      moment = (moment + shift * total) * scale, total *= scale, top = highest;
    }
    visit(block, n, [&](Floats v, int64_t) {
      Floats shifted = v - highest, weight = exp_of(shifted);
      totals += weight;
      moments += weight * (shifted < -1e4f ? splat(-1e4f) : shifted);
    });
    for (int lane = 0; lane < VL; ++lane) total += totals[lane], moment += moments[lane];
  }
};

// Finishes `n` raw sums into logits, and folds them in. `label` counts from the first of them.
static void fold_row(const Plan& plan, const float* sums, int64_t n, const char* bias, float per_token,
                     int64_t label, Running& state) {
  alignas(64) float logits[STATS_BLOCK];
  for (int64_t first = 0; first < n; first += STATS_BLOCK) {
    const int64_t count = std::min<int64_t>(STATS_BLOCK, n - first);
    const float* block = sums + first;
    if (plan.steps.count) {
      std::fill(std::copy_n(block, count, logits), logits + round_up(count, VL), 0.0f);
      const char* column = bias ? bias + first * size_of(plan.bias_format) : nullptr;
      run_steps(plan.steps, logits, count, {column, plan.bias_format, per_token});
      block = logits;
    }
    state.fold(block, count);
    if (label >= first && label < first + count) state.picked = block[label - first];
  }
}

// Turns a row of logits into their gradient, in place.
static void grad_row(float* row, int64_t n, int64_t label, const float* factors) {
  const float top = factors[0], log_sum = factors[1], share = factors[3], slope = factors[4];
  visit(row, n, [&](Floats v, int64_t i) {
    Floats shifted = v - top;
    Floats grad = exp_of(shifted - log_sum) * (share + slope * (shifted < -1e4f ? splat(-1e4f) : shifted));
    i + VL <= n ? store(row + i, grad) : (void)memcpy(row + i, &grad, (n - i) * sizeof(float));
  });
  if (label >= 0 && label < n) row[label] += factors[2];
}
