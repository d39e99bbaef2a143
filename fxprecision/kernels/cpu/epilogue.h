// Epilogue steps and expert selection on one row of fp32 values.
// A row's buffer is padded to whole vectors. The structs mirror those in launch.py.
#include <algorithm>
#include <cmath>

enum Op { OPCODES };  // from the table in ir/steps.py; a missing case below fails the build
enum Source { CONSTANT, COLUMN, TOKEN };
struct Step { Op op; Source source; float value; };
struct Steps { int count; const Step* items; };

struct Plan {
  int x_format, bias_format, selection_bias_format, out_format, weights_format, invariant, adds, fp32_terms;
  int top_k, groups, top_groups, group_top, reuse_choice;
  float fill;
  Steps steps, choice, values, final;
};

INLINE int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

// The first `count` values at `from`, with zeros after them.
INLINE Floats widen_some(int format, const char* from, int64_t count) {
  if (count >= VL) return widen(format, from);
  char padded[sizeof(Floats)] = {};
  memcpy(padded, from, count * size_of(format));
  return widen(format, padded);
}

static void store_row(int format, char* to, const float* row, int64_t n) {
  int64_t i = 0;
  for (; i + VL <= n; i += VL) narrow(format, to + i * size_of(format), load<Floats>(row + i));
  if (i == n) return;
  char last[sizeof(Floats)];
  narrow(format, last, load<Floats>(row + i));
  memcpy(to + i * size_of(format), last, (n - i) * size_of(format));
}

template <class F> INLINE void map(float* row, int64_t n, F f) {
  for (int64_t i = 0; i < n; i += VL) store(row + i, f(load<Floats>(row + i), i));
}

template <class F> INLINE float reduce(float* row, int64_t n, float neutral, F f) {
  std::fill(row + n, row + round_up(n, VL), neutral);
  Floats lanes = splat(neutral);
  for (int64_t i = 0; i < n; i += VL) lanes = f(lanes, load<Floats>(row + i));
  for (int width = 1; width < VL; width *= 2) {
    Floats other = lanes;
    zip(lanes, other);
    lanes = f(lanes, other);
  }
  return lanes[0];
}

// What a row's steps may read beside their constants.
struct Operands { const char* column; int format; float token; };

static void run_steps(Steps steps, float* row, int64_t n, Operands given) {
  auto total = [&] { return reduce(row, n, 0, [](Floats a, Floats b) { return a + b; }); };
  auto divide = [&](float by) { map(row, n, [=](Floats v, int64_t) { return v / by; }); };
  for (int s = 0; s < steps.count; ++s) {
    const Step step = steps.items[s];
    const float c = step.source == TOKEN ? given.token : step.value;
    auto binary = [&](auto f) {
      if (step.source != COLUMN) return map(row, n, [=](Floats v, int64_t) { return f(v, splat(c)); });
      map(row, n, [=](Floats v, int64_t i) {
        return f(v, widen_some(given.format, given.column + i * size_of(given.format), n - i));
      });
    };
    switch (step.op) {
      case CAST:
        map(row, n, [=](Floats v, int64_t) {
          char stored[sizeof(Floats)];
          narrow(int(c), stored, v);
          return widen(int(c), stored);
        });
        break;
      case ADD: binary([](Floats v, Floats by) { return v + by; }); break;
      case MUL: binary([](Floats v, Floats by) { return v * by; }); break;
      case DIV: binary([](Floats v, Floats by) { return v / by; }); break;
      case TANH: map(row, n, [](Floats v, int64_t) { return tanh_of(v); }); break;
      case SIGMOID: map(row, n, [](Floats v, int64_t) { return 1.0f / (1.0f + exp_of(-v)); }); break;
      case SOFTPLUS:
        for (int64_t i = 0; i < n; ++i) row[i] = row[i] > 20 ? row[i] : log1pf(expf(row[i]));
        break;
      case SQRT:
        for (int64_t i = 0; i < n; ++i) row[i] = sqrtf(row[i]);
        break;
      case SOFTMAX: {
        float top = reduce(row, n, -INFINITY, [](Floats a, Floats b) { return a > b ? a : b; });
        map(row, n, [=](Floats v, int64_t) { return exp_of(v - top); });
        divide(total());
        break;
      }
      case NORMALIZE: divide(total() + c); break;
      case CLAMPED: divide(std::max(total(), c)); break;
    }
  }
}

// Writes the indices of the `count` best values: NaN first, the lowest index among equals.
static void select_best(const float* row, int n, int count, int32_t* keys, int64_t* ids) {
  const int padded = round_up(n, VL);
  Ints lane;
  for (int i = 0; i < VL; ++i) lane[i] = i;
  for (int i = 0; i < n; i += VL) {  // integers that sort as the floats do
    Floats v = load<Floats>(row + i);
    Ints bits = (Ints)v, key = bits < 0 ? -(bits & INT32_MAX) : bits;
    key = v == v ? key : Ints{} + INT32_MAX;
    store(keys + i, lane + i < n ? key : Ints{} + INT32_MIN);
  }
  for (int round = 0; round < count; ++round) {
    Ints best = load<Ints>(keys), at = lane;
    for (int i = VL; i < padded; i += VL) {
      Ints key = load<Ints>(keys + i);
      at = key > best ? lane + i : at;
      best = key > best ? key : best;
    }
    for (int width = 1; width < VL; width *= 2) {
      Ints a = best, b = best, a_at = at, b_at = at;
      zip(a, b), zip(a_at, b_at);
      at = a == b ? (a_at < b_at ? a_at : b_at) : a > b ? a_at : b_at;
      best = a > b ? a : b;
    }
    ids[round] = at[0];
    keys[at[0]] = INT32_MIN;
  }
}

INLINE int64_t route_scratch(int64_t n) { return 6 * (round_up(n, VL) + VL); }  // floats

static void route_row(const Plan& p, const float* logits, int n, const char* selection_bias,
                      const int64_t* given, char* weights, int64_t* ids, float* scratch) {
  const Operands shift{selection_bias, p.selection_bias_format, 0};
  const int64_t unit = route_scratch(n) / 6;
  float *choice = scratch, *values = scratch + unit, *few = scratch + 2 * unit;
  int32_t* keys = (int32_t*)(scratch + 3 * unit);
  std::copy_n(logits, n, choice);
  run_steps(p.choice, choice, n, shift);
  if (p.groups > 1) {
    const int size = n / p.groups;
    int64_t* kept = (int64_t*)(scratch + 4 * unit);
    for (int g = 0; g < p.groups; ++g) {
      select_best(choice + g * size, size, p.group_top, keys, kept);
      few[g] = 0;
      for (int i = 0; i < p.group_top; ++i) few[g] += choice[g * size + kept[i]];
    }
    select_best(few, p.groups, p.top_groups, keys, kept);
    for (int g = 0; g < p.groups; ++g)
      if (std::find(kept, kept + p.top_groups, g) == kept + p.top_groups)
        std::fill_n(choice + g * size, size, p.fill);
  }
  select_best(choice, n, p.top_k, keys, ids);
  for (int i = 0; given && i < p.top_k; ++i)
    if (given[i] >= 0 && given[i] < n) ids[i] = given[i];
  if (!p.reuse_choice) {
    std::copy_n(logits, n, values);
    run_steps(p.values, values, n, shift);
  }
  for (int i = 0; i < p.top_k; ++i) few[i] = (p.reuse_choice ? choice : values)[ids[i]];
  run_steps(p.final, few, p.top_k, {});
  store_row(p.weights_format, weights, few, p.top_k);
}
