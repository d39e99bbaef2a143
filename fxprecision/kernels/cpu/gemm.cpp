// x @ weight.T with fp32 accumulation, built once for each WEIGHT_FORMAT. This file picks one of
// three main loops, and shares the work among threads.
// The weight is widened in registers or in one cache-sized panel, never as a whole. With PER_LANE=2
// both operands are bf16 and stay so: the processor multiplies two values in each 32-bit lane.
#include <atomic>
#include <cstdlib>
#include <sys/mman.h>

static int tune(int i,int d){char n[8]={'T',char('0'+i),0};auto e=getenv(n);return e?atoi(e):d;}
#define TUNE(i,d) ([]{static int v=tune(i,d);return v;}())
#include "vector.h"
#include "epilogue.h"
#include "softmax.h"
#include "operands.h"
#include "dots.h"
#include "panels.h"
#include "lanes.h"

struct Scratch {
  float* data = nullptr;
  int64_t size = 0;
  ~Scratch() { free(data); }
  float* at_least(int64_t floats) {
    if (floats <= size) return data;
    free(data);
    data = (float*)aligned_alloc(64, round_up(floats * 4, 64));
    size = data ? floats : 0;
    if (data) memset(data, 0, floats * 4);
    return data;
  }
};

// Calls task(index, previous index on this thread, scratch); false if memory ran out.
template <class Task> static bool share(int64_t tasks, int threads, int64_t floats, Task task) {
  std::atomic<int64_t> next{0}, done{0};
  auto work = [&] {
    static thread_local Scratch scratch;
    float* memory = scratch.at_least(floats);
    for (int64_t i, previous = -1; memory && (i = next++) < tasks; previous = i, ++done)
      task(i, previous, memory);
  };
  if (threads > 1 && tasks > 1) {
#pragma omp parallel num_threads(threads)
    work();
  } else {
    work();
  }
  return done == tasks;
}

static bool multiply(const Problem& p, int threads) {
  if (p.m * p.n * p.k < (1 << 17)) threads = 1;
  if (fills_lanes(p))
    return share((p.n + LANE_BLOCK - 1) / LANE_BLOCK, threads, lane_scratch(p),
                 [&](int64_t i, int64_t previous, float* scratch) {
                   lane_task(p, i * LANE_BLOCK, std::min((i + 1) * LANE_BLOCK, p.n), scratch, previous >= 0);
                 });
  const bool few = p.m < TUNE(3, 33) || p.n < PANEL_N;
  const bool dots = !p.x_turned && !p.w_turned && (p.plan.invariant || few);
  const int64_t unit = dots ? DOT_M : PANEL_M;
  const int64_t tallest = dots ? std::clamp<int64_t>((1 << 17) / (p.k + 1) / unit, 2, 32) * unit : PANEL_ROWS;
  int64_t row_blocks = (p.m + tallest - 1) / tallest;
  if (row_blocks > 1 || (p.n <= PANEL_N && p.m >= threads)) row_blocks = round_up(row_blocks, threads);
  const int64_t height = round_up((p.m + row_blocks - 1) / row_blocks, unit);
  row_blocks = (p.m + height - 1) / height;
  const int64_t shares = (threads + row_blocks - 1) / row_blocks;
  const int64_t widest = dots ? DOT_BLOCK : PANEL_COLUMNS * TUNE(4, 6);
  const int64_t cuts = round_up((p.n + widest - 1) / widest, shares);
  const int64_t width = round_up((p.n + cuts - 1) / cuts, dots ? DOT_N : PANEL_N);
  const int64_t column_blocks = (p.n + width - 1) / width;
  const int64_t floats = dots ? dot_scratch(height, p.k) : PANEL_SCRATCH;
  return share(row_blocks * column_blocks, threads, floats, [&](int64_t i, int64_t previous, float* scratch) {
    const int64_t m0 = i / column_blocks * height, n0 = i % column_blocks * width;
    const int rows = std::min(height, p.m - m0);
    const int64_t n1 = std::min(n0 + width, p.n);
    const bool packed = previous >= 0 && previous / column_blocks == i / column_blocks;
    dots ? dot_task(p, m0, rows, n0, n1, scratch, packed) : panel_task(p, m0, rows, n0, n1, scratch);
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
  char* out = c.out ? c.out : (char*)own.at_least(c.m * c.n);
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

struct SoftmaxCall {
  float* logits;
  const int64_t* labels;
  float *stats, *factors;  // one of the two: write statistics, or turn logits into their gradient
  int64_t m, n, threads;
};

extern "C" int fxprecision_softmax(const void* words) {
  const SoftmaxCall c = load<SoftmaxCall>(words);
#pragma omp parallel for num_threads(c.threads) if (c.m > 1)
  for (int64_t r = 0; r < c.m; ++r) {
    if (c.stats) stats_row(c.logits + r * c.n, c.n, c.labels[r], c.stats + r, c.m);
    else grad_row(c.logits + r * c.n, c.n, c.labels[r], c.factors + 5 * r);
  }
  return 1;
}
