// x @ weight.T with fp32 accumulation, built once for each WEIGHT_FORMAT. This file picks one of
// four main loops, and shares the work among threads.
// The weight is widened in registers or in one cache-sized panel, never as a whole. With PER_LANE=2
// both operands are bf16 and stay so: the processor multiplies two values in each 32-bit lane.
#include <sys/mman.h>
#include <vector>

#include "vector.h"
#include "epilogue.h"
#include "threads.h"
#include "softmax.h"
#include "operands.h"
#include "dots.h"
#include "panels.h"
#include "lanes.h"
#include "amx.h"

// The result, cut into blocks that are the threads' tasks. A block's sides are whole units.
struct Grid {
  int64_t m, n, height, width = 0;

  Grid(const Problem& p, int threads, int64_t tallest, int64_t unit, bool narrow) : m(p.m), n(p.n) {
    int64_t blocks = (m + tallest - 1) / tallest;
    if (blocks > 1 || (narrow && m >= threads)) blocks = round_up(blocks, threads);
    height = round_up((m + blocks - 1) / blocks, unit);
  }
  int64_t row_blocks() const { return (m + height - 1) / height; }

  void cut_columns(int threads, int64_t widest, int64_t unit) {
    const int64_t cuts = round_up((n + widest - 1) / widest, (threads + row_blocks() - 1) / row_blocks());
    width = round_up((n + cuts - 1) / cuts, unit);
  }

  // Calls task(m0, rows, n0, n1, scratch, whether this thread's last task had the same rows).
  template <class Task> bool run(int threads, int64_t floats, Task task) const {
    const int64_t across = (n + width - 1) / width;
    return share(row_blocks() * across, threads, floats, [&](int64_t i, int64_t previous, float* scratch) {
      const int64_t m0 = i / across * height, n0 = i % across * width;
      task(m0, std::min(height, m - m0), n0, std::min(n0 + width, n), scratch, previous >= 0 && previous / across == i / across);
    });
  }
};

// Dot products need the weight's rows. This copies those from n0 to n1 out of a weight that lies as
// [K, N], and returns the problem that reads them there.
static Problem with_rows_unturned(const Problem& p, int64_t n0, int64_t n1, char* room) {
  Problem own = p;
  own.w_stride = round_up(p.k, VL) * W_SIZE, own.w_turned = false, own.w = room - n0 * own.w_stride;
  for (int64_t k = 0; k < p.k; k += VL)
    for (int64_t n = n0; n < n1; n += VL) {
      Floats square[VL];
      UNROLL for (int i = 0; i < VL; ++i)
        square[i] = widen_some(W, p.w + std::min(k + i, p.k - 1) * p.w_stride + n * W_SIZE, p.n - n);
      transpose(square);
      UNROLL for (int i = 0; i < VL; ++i) narrow(W, room + (n - n0 + i) * own.w_stride + k * W_SIZE, square[i]);
    }
  return own;
}

static bool multiply(const Problem& p, int threads) {
  if ((p.m + 3) * p.n * p.k < (1 << 19)) threads = 1;  // reading a weight costs about three tokens
#if defined(HAS_AMX)
  if (suits_amx(p)) {
    const AmxCut cut(p);
    Grid grid(p, threads, cut.tallest, 32, p.n <= p.m);
    grid.cut_columns(threads, cut.widest(p, grid.height), 32);
    return grid.run(threads, cut.scratch(p, grid.height, grid.width), [&](auto... block) { amx_task(p, cut, block...); });
  }
#endif
  if (fills_lanes(p))
    return share((p.n + LANE_BLOCK - 1) / LANE_BLOCK, threads, lane_scratch(p),
                 [&](int64_t i, int64_t previous, float* scratch) {
                   lane_task(p, i * LANE_BLOCK, std::min((i + 1) * LANE_BLOCK, p.n), scratch, previous >= 0);
                 });
  const bool few = p.m < (PER_LANE == 2 ? 24 : W == FLOAT32 ? 33 : 97) || p.n < PANEL_N;
  if (!p.x_turned && (p.plan.invariant || (few && !p.w_turned))) {
    // Each block of rows reads the whole weight. So with a long K, rather let the packed rows spill from L2.
    const int64_t fit = (1 << 17) / (p.k + 1), spilt = std::min<int64_t>((1 << 21) / (p.k + 1), 16 * DOT_M);
    Grid grid(p, threads, std::clamp<int64_t>(std::max(fit, spilt) / DOT_M, 2, 32) * DOT_M, DOT_M, p.n <= PANEL_N);
    grid.cut_columns(threads, p.w_turned ? 4 * PANEL_N : DOT_BLOCK, p.w_turned ? PANEL_N : DOT_N);
    const int64_t own = dot_scratch(grid.height, p.k), copy = p.w_turned * (grid.width + VL) * round_up(p.k, VL);
    return grid.run(threads, own + copy, [&](int64_t m0, int rows, int64_t n0, int64_t n1, float* scratch, bool packed) {
      dot_task(p.w_turned ? with_rows_unturned(p, n0, n1, (char*)(scratch + own)) : p, m0, rows, n0, n1, scratch, packed);
    });
  }
  Grid grid(p, threads, PANEL_ROWS, PANEL_M, p.n <= PANEL_N);
  grid.cut_columns(threads, PANEL_COLUMNS * 6, PANEL_N);
  return grid.run(threads, PANEL_SCRATCH, [&](int64_t m0, int rows, int64_t n0, int64_t n1, float* scratch, bool) {
    panel_task(p, m0, rows, n0, n1, scratch);
  });
}

// Faulting in a large result 4 KiB at a time can cost a third as much as computing it.
static void prefer_huge_pages(char* data, int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t PAGE = 2 << 20;
  const int64_t skipped = round_up((intptr_t)data, PAGE) - (intptr_t)data;
  if (bytes >= 8 * PAGE) madvise(data + skipped, (bytes - skipped) / PAGE * PAGE, MADV_HUGEPAGE);
#endif
}

// The arguments come as one block of 64-bit words, which costs the caller least.
struct Call {
  const Plan* plan;
  const char *x, *w, *bias;
  const float* per_token;
  char* out;
  int64_t m, n, k, x_stride, w_stride, x_turned, w_turned, threads;
  const char* selection_bias;
  const int64_t* given;
  char* weights;
  int64_t* ids;
};

// Computes the logits, into `out` unless it is null, then routes if the plan has a top_k.
// Returns 0 if memory ran out.
extern "C" int fxprecision_run(const void* words) {
  const Call c = load<Call>(words);
  const Plan& plan = *c.plan;
  Scratch own;
  float few[2048];
  char* out = c.out ? c.out : (char*)(c.m * c.n <= 2048 ? few : own.at_least(c.m * c.n));
  const Problem p{plan, c.x, c.w, c.bias, c.per_token, out, plan.top_k ? FLOAT32 : plan.out_format,
                  c.m, c.n, c.k, c.x_stride * size_of(plan.x_format), c.w_stride * W_SIZE,
                  c.x_turned != 0, c.w_turned != 0};
  if (!out) return 0;
  prefer_huge_pages(out, c.m * c.n * size_of(p.out_format));
  if (!multiply(p, c.threads)) return 0;
  if (!plan.top_k) return 1;
  constexpr int ROWS = 16;
  return share((c.m + ROWS - 1) / ROWS, c.threads, route_scratch(c.n), [&](int64_t i, int64_t, float* scratch) {
    for (int64_t r = i * ROWS; r < std::min(c.m, (i + 1) * ROWS); ++r)
      route_row(plan, (float*)out + r * c.n, c.n, c.selection_bias, c.given ? c.given + r * plan.top_k : nullptr,
                c.weights + r * plan.top_k * size_of(plan.weights_format), c.ids + r * plan.top_k, scratch);
  });
}

// Many GEMMs in one call, each on its own rows of x [m, k] and its own weight [n, k]. Group g ends
// at row `ends[g]`; without `ends`, the groups are equal. Rows beyond the last group become zeros.
struct GroupsCall {
  const Plan* plan;
  const char *x, *w, *bias;
  const int32_t* ends;
  char* out;
  int64_t groups, m, n, k, x_stride, w_group_stride, w_stride, w_turned, threads;
};

extern "C" int fxprecision_groups(const void* words) {
  const GroupsCall c = load<GroupsCall>(words);
  const int64_t row_bytes = c.n * size_of(c.plan->out_format);
  std::vector<Problem> parts;
  int64_t start = 0, tallest = 0;
  for (int64_t g = 0; g < c.groups; ++g) {
    const int64_t end = c.ends ? std::clamp<int64_t>(c.ends[g], start, c.m) : c.m / c.groups * (g + 1);
    if (end > start)
      parts.push_back({*c.plan, c.x + start * c.x_stride * W_SIZE, c.w + g * c.w_group_stride * W_SIZE, c.bias, nullptr,
                       c.out + start * row_bytes, c.plan->out_format, end - start, c.n, c.k, c.x_stride * W_SIZE,
                       c.w_stride * W_SIZE, false, c.w_turned != 0});
    tallest = std::max(tallest, end - start), start = end;
  }
  memset(c.out + start * row_bytes, 0, (c.m - start) * row_bytes);
  prefer_huge_pages(c.out, c.m * row_bytes);
  // A thread takes whole groups if there are enough to keep all busy. Else they share each.
  const bool whole = 2 * tallest * c.threads <= start && start * c.n * c.k >= (1 << 17);
  std::atomic<bool> done{true};
  share(parts.size(), whole ? c.threads : 1, 1, [&](int64_t i, int64_t, float*) {
    if (!multiply(parts[i], whole ? 1 : c.threads)) done = false;
  });
  return done;
}

// Folds the raw sums [m, n] of the columns from `first` on into each token's statistics.
struct FoldCall {
  const Plan* plan;
  const float* sums;
  const char* bias;
  const float* per_token;
  const int64_t* labels;
  Running* states;
  int64_t m, n, stride, first, threads;
};

extern "C" void fxprecision_fold(const void* words) {
  const FoldCall c = load<FoldCall>(words);
  const char* bias = c.bias ? c.bias + c.first * size_of(c.plan->bias_format) : nullptr;
#pragma omp parallel for num_threads(c.threads) if (c.m > 1)
  for (int64_t r = 0; r < c.m; ++r)
    fold_row(*c.plan, c.sums + r * c.stride, c.n, bias, c.per_token ? c.per_token[r] : 0, c.labels[r] - c.first, c.states[r]);
}

// Writes the statistics [4, m] of softmax_stats.py.
struct StatsCall {
  const Running* states;
  float* out;
  int64_t m, entropy;
};

extern "C" void fxprecision_stats(const void* words) {
  const StatsCall c = load<StatsCall>(words);
  for (int64_t r = 0; r < c.m; ++r) {
    const Running& state = c.states[r];
    c.out[r] = state.top, c.out[c.m + r] = state.log_sum(), c.out[2 * c.m + r] = state.picked;
    c.out[3 * c.m + r] = c.entropy && state.total != 0 ? state.moment / state.total : 0;
  }
}

// Turns the logits [m, n] into their gradient, in place.
struct GradCall {
  float* logits;
  const int64_t* labels;
  const float* factors;
  int64_t m, n, threads;
};

extern "C" void fxprecision_logit_grad(const void* words) {
  const GradCall c = load<GradCall>(words);
#pragma omp parallel for num_threads(c.threads) if (c.m > 1)
  for (int64_t r = 0; r < c.m; ++r) grad_row(c.logits + r * c.n, c.n, c.labels[r], c.factors + 5 * r);
}
