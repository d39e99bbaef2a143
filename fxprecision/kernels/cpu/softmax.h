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

// Writes top, log_sum, picked and mean, `stride` apart.
static void stats_row(const float* row, int64_t n, int64_t label, float* out, int64_t stride) {
  Floats tops = splat(-FLT_MAX), totals = {}, moments = {};
  visit(row, n, [&](Floats v, int64_t) { tops = v > tops ? v : tops; });
  float top = -FLT_MAX, total = 0, moment = 0;
  for (int lane = 0; lane < VL; ++lane) top = std::max(top, tops[lane]);
  visit(row, n, [&](Floats v, int64_t) {
    Floats shifted = v - top, weight = exp_of(shifted);
    totals += weight;
    moments += weight * (shifted < -1e4f ? splat(-1e4f) : shifted);
  });
  for (int lane = 0; lane < VL; ++lane) total += totals[lane], moment += moments[lane];
  if (total == 0) total = 1;  // nothing but -inf
  out[0] = top;
  out[stride] = logf(total);
  out[2 * stride] = label >= 0 && label < n ? row[label] : 0;
  out[3 * stride] = moment / total;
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
