// x @ weight.T with fp32 accumulation, built once for each WEIGHT_FORMAT.
// The weight is widened in registers or in one cache-sized panel, never as a whole. With PER_LANE=2
// both operands are bf16 and stay so: the processor multiplies two values in each 32-bit lane.
#include <atomic>
#include <cstdlib>
#include <sys/mman.h>

#include "vector.h"
#include "epilogue.h"
#include "softmax.h"

constexpr int W = WEIGHT_FORMAT, W_SIZE = size_of(W);
constexpr int PAIR = 2 * VL * PER_LANE;  // K advances two vectors at a time

struct Problem {
  const Plan& plan;
  const char *x, *w, *bias;
  char* out;
  int out_format;
  int64_t m, n, k, x_stride, w_stride;  // strides in bytes
};

#if PER_LANE == 2
INLINE Floats add_products(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
INLINE Floats add_products(Floats sum, Floats a, Floats b) { return sum + a * b; }
#endif

// A bf16 pair splits into even and odd elements with one instruction each, so for bf16 weights
// both operands use that order along K.
INLINE void load_pair(int format, const char* from, Floats& a, Floats& b) {
  if (PER_LANE == 2) {
    a = load<Floats>(from), b = load<Floats>(from + sizeof a);
    return;
  }
  if (W == BFLOAT16 && format == BFLOAT16) {
    Words words = load<Words>(from);
    a = (Floats)(words << 16), b = (Floats)(words & 0xffff0000u);
    return;
  }
  a = widen(format, from), b = widen(format, from + VL * size_of(format));
  if (W != BFLOAT16) return;
  UNROLL for (int round = 1; round < VL; round *= 2) {  // zipping this often unzips once
    Floats low = SHUFFLE(a, b, ZIP_LOW);
    b = SHUFFLE(a, b, ZIP_HIGH), a = low;
  }
}

static void __attribute__((noinline))
load_last_pair(int format, const char* from, int64_t count, Floats* pair) {
  char padded[2 * sizeof(Floats)] = {};
  memcpy(padded, from, count * size_of(format));
  load_pair(format, padded, pair[0], pair[1]);
}

// Loads `rows` rows of x from column k0 on, `depth` values each, zero-padded to whole pairs.
static void pack_x(const Problem& p, int64_t m0, int rows, int64_t k0, int64_t depth, float* to,
                   int64_t stride) {
  const int format = p.plan.x_format, size = size_of(format);
  for (int r = 0; r < rows; ++r, to += stride) {
    const char* from = p.x + (m0 + r) * p.x_stride + k0 * size;
    int64_t k = 0;
    for (; k + PAIR <= depth; k += PAIR) {
      Floats* pair = (Floats*)(to + k / PER_LANE);
      if (m0 + r + 4 < p.m) __builtin_prefetch(from + k * size + 4 * p.x_stride, 0, 2);
      load_pair(format, from + k * size, pair[0], pair[1]);
    }
    if (k < depth) load_last_pair(format, from + k * size, depth - k, (Floats*)(to + k / PER_LANE));
  }
}

static void finish(const Problem& p, float* sums, int64_t stride, int64_t m0, int rows, int64_t n0,
                   int columns) {
  const char* bias = p.bias ? p.bias + n0 * size_of(p.plan.bias_format) : nullptr;
  for (int r = 0; r < rows; ++r, sums += stride) {
    run_steps(p.plan.steps, sums, columns, bias, p.plan.bias_format);
    char* to = p.out + ((m0 + r) * p.n + n0) * size_of(p.out_format);
    if (to != (char*)sums) store_row(p.out_format, to, sums, columns);
  }
}

// ---- Few tokens, few experts, or batch invariance: dot products along K. ----
// Every output is summed in the same order whatever tile it falls in.

constexpr int DOT_M = MANY_REGISTERS ? 4 : 2, DOT_N = 4, DOT_K = 1024 * PER_LANE, DOT_BLOCK = 32;

template <int ROWS>
static void dot_tile(const float* x, int64_t x_stride, const char* const (&w)[DOT_N], int64_t depth,
                     int64_t ahead, float* sums) {
  constexpr int COUNT = (ROWS * DOT_N + VL - 1) / VL;
  Floats acc[COUNT][VL] = {};
  auto step = [&](int64_t k, auto load_weight) __attribute__((always_inline)) {
    Floats left[ROWS][2];
    UNROLL for (int r = 0; r < ROWS; ++r) {
      left[r][0] = load<Floats>(x + r * x_stride + k / PER_LANE);
      left[r][1] = load<Floats>(x + r * x_stride + k / PER_LANE + VL);
    }
    UNROLL for (int c = 0; c < DOT_N; ++c) {
      Floats a, b;
      load_weight(c, a, b);
      UNROLL for (int r = 0; r < ROWS; ++r) {
        Floats& sum = acc[(r * DOT_N + c) / VL][(r * DOT_N + c) % VL];
        sum = add_products(add_products(sum, left[r][0], a), left[r][1], b);
      }
    }
  };
  int64_t k = 0;
  Floats last[DOT_N][2];
  const int64_t whole = depth / PAIR * PAIR;
  if (whole < depth)
    for (int c = 0; c < DOT_N; ++c) load_last_pair(W, w[c] + whole * W_SIZE, depth - whole, last[c]);
  for (; k < whole; k += PAIR)
    step(k, [&](int c, Floats& a, Floats& b) {
      UNROLL for (int line = 0; line < PAIR * W_SIZE; line += 64)
        __builtin_prefetch(w[c] + k * W_SIZE + ahead + line, 0, 2);
      load_pair(W, w[c] + k * W_SIZE, a, b);
    });
  if (k < depth) step(k, [&](int c, Floats& a, Floats& b) { a = last[c][0], b = last[c][1]; });
  float totals[COUNT * VL];
  UNROLL for (int i = 0; i < COUNT; ++i) store(totals + i * VL, sum_each(acc[i]));
  typedef float Quad __attribute__((vector_size(4 * DOT_N)));
  UNROLL for (int r = 0; r < ROWS; ++r)
    store(sums + r * DOT_BLOCK, load<Quad>(sums + r * DOT_BLOCK) + load<Quad>(totals + r * DOT_N));
}

template <int ROWS, class... Arguments> INLINE void dot_rows(int rows, Arguments&&... arguments) {
  if (rows >= ROWS) return dot_tile<ROWS>(arguments...);
  if constexpr (ROWS > 1) dot_rows<ROWS - 1>(rows, arguments...);
}

INLINE int64_t dot_stride(int64_t k) { return round_up(k, PAIR) / PER_LANE + VL; }

static void dot_task(const Problem& p, int64_t m0, int rows, int64_t n0, int64_t n1, float* scratch,
                     bool packed) {
  const int64_t stride = dot_stride(p.k);
  float *sums = scratch, *x = scratch + rows * DOT_BLOCK;
  if (!packed) pack_x(p, m0, rows, 0, p.k, x, stride);
  for (; n0 < n1; n0 += DOT_BLOCK) {
    const int columns = std::min<int64_t>(DOT_BLOCK, n1 - n0);
    std::fill_n(sums, rows * DOT_BLOCK, 0.0f);
    for (int64_t k0 = 0; k0 < p.k; k0 += DOT_K)
      for (int r = 0; r < rows; r += DOT_M)
        for (int c = 0; c < columns; c += DOT_N) {
          const char* w[DOT_N];
          for (int i = 0; i < DOT_N; ++i)
            w[i] = p.w + std::min(n0 + c + i, p.n - 1) * p.w_stride + k0 * W_SIZE;
          // Each pass over the block fetches the tile that follows it; the last looks a block on.
          // A prefetch past the weight's end would cost a page walk.
          const int skip = r == 0 ? 2 * DOT_N : r + DOT_M >= rows ? DOT_BLOCK : 0;
          const int64_t ahead = n0 + c + skip < p.n ? skip * p.w_stride : 0;
          dot_rows<DOT_M>(rows - r, x + r * stride + k0 / PER_LANE, stride, w,
                          std::min<int64_t>(DOT_K, p.k - k0), ahead, sums + r * DOT_BLOCK + c);
        }
    finish(p, sums, DOT_BLOCK, m0, rows, n0, columns);
  }
}

// ---- Many tokens: outer products with a widened, transposed panel of the weight. ----

constexpr int PANEL_M = MANY_REGISTERS ? 12 : 6, PANEL_N = 2 * VL, PANEL_DEPTH = 128;
constexpr int PANEL_K = PANEL_DEPTH * PER_LANE, PANEL_STRIDE = PANEL_DEPTH + VL;
constexpr int PANEL_ROWS = 264, PANEL_COLUMNS = 256, SUM_STRIDE = PANEL_COLUMNS + VL;

static void pack_panel(const Problem& p, int64_t n0, int64_t k0, int64_t depth, Floats* panel) {
  for (int half = 0; half < 2; ++half) {
    const char* w[VL];
    for (int i = 0; i < VL; ++i)
      w[i] = p.w + std::min(n0 + half * VL + i, p.n - 1) * p.w_stride + k0 * W_SIZE;
    for (int64_t k = 0; k < depth; k += PAIR) {
      Floats last[VL][2];
      const bool whole = k + PAIR <= depth;
      if (!whole)
        for (int i = 0; i < VL; ++i) load_last_pair(W, w[i] + k * W_SIZE, depth - k, last[i]);
      UNROLL for (int part = 0; part < 2; ++part) {
        Floats rows[VL];
        UNROLL for (int i = 0; i < VL; ++i) {
          Floats pair[2];
          if (whole) load_pair(W, w[i] + k * W_SIZE, pair[0], pair[1]);
          rows[i] = whole ? pair[part] : last[i][part];
        }
        transpose(rows);
        UNROLL for (int i = 0; i < VL; ++i) panel[2 * (k / PER_LANE + part * VL + i) + half] = rows[i];
      }
    }
  }
}

template <int ROWS>
static void panel_tile(const float* x, const Floats* panel, int64_t depth, bool adds, float* to,
                       int64_t stride) {
  Floats acc[ROWS][2] = {};
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      Floats value = (Floats)(load<uint32_t>(x + r * PANEL_STRIDE + k) + Words{});
      acc[r][0] = add_products(acc[r][0], value, panel[2 * k]);
      acc[r][1] = add_products(acc[r][1], value, panel[2 * k + 1]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; ++r) {
    UNROLL for (int half = 0; half < 2; ++half) {
      if (adds) acc[r][half] += load<Floats>(to + r * stride + half * VL);
      store(to + r * stride + half * VL, acc[r][half]);
    }
  }
}

static void panel_task(const Problem& p, int64_t m0, int rows, int64_t n0, int64_t n1, float* scratch) {
  constexpr int THIRD = PANEL_M / 3;
  Floats* panel = (Floats*)scratch;
  float *x = scratch + PANEL_DEPTH * PANEL_N, *sums = x + PANEL_ROWS * PANEL_STRIDE;
  const int tiles = (rows + PANEL_M - 1) / PANEL_M, fetches = (PANEL_N + tiles - 1) / tiles;
  // Where K is short, copying the result would cost much, so whole fp32 tiles go straight there.
  const bool direct = p.k <= PANEL_K && p.out_format == FLOAT32 && rows % THIRD == 0 &&
                      (n1 - n0) % PANEL_N == 0;
  float* result = direct ? (float*)p.out + m0 * p.n + n0 : sums;
  const int64_t stride = direct ? p.n : SUM_STRIDE;
  std::fill(x + rows * PANEL_STRIDE, x + round_up(rows, THIRD) * PANEL_STRIDE, 0.0f);
  for (int64_t k0 = 0; k0 < p.k; k0 += PANEL_K) {
    const int64_t depth = std::min<int64_t>(PANEL_K, p.k - k0), padded = round_up(depth, PAIR) / PER_LANE;
    pack_x(p, m0, rows, k0, depth, x, PANEL_STRIDE);
    for (int64_t n = n0; n < n1; n += PANEL_N) {
      pack_panel(p, n, k0, depth, panel);
      const char* next = n + PANEL_N < n1 ? p.w + (n + PANEL_N) * p.w_stride + k0 * W_SIZE
                                          : p.w + n0 * p.w_stride + (k0 + PANEL_K) * W_SIZE;
      for (int r = 0, fetched = 0; r < rows; r += PANEL_M) {
        for (int i = 0; i < fetches && fetched < PANEL_N; ++i, ++fetched)
          for (int line = 0; line < PANEL_K * W_SIZE; line += 64)
            __builtin_prefetch(next + fetched * p.w_stride + line, 0, 2);
        auto tile = rows - r > 2 * THIRD ? panel_tile<PANEL_M>
                    : rows - r > THIRD   ? panel_tile<2 * THIRD>
                                         : panel_tile<THIRD>;
        tile(x + r * PANEL_STRIDE, panel, padded, k0 > 0, result + r * stride + (n - n0), stride);
      }
    }
  }
  finish(p, result, stride, m0, rows, n0, n1 - n0);
}

// ---- Sharing the work among threads. ----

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
  const bool dots = p.plan.invariant || p.m < (W == FLOAT32 ? 12 : 24) || p.n < PANEL_N || p.k == 0;
  const int64_t unit = dots ? DOT_M : PANEL_M;
  const int64_t tallest = dots ? std::clamp<int64_t>((1 << 17) / (p.k + 1) / unit, 2, 32) * unit : PANEL_ROWS;
  int64_t row_blocks = (p.m + tallest - 1) / tallest;
  if (row_blocks > 1 || (p.n <= PANEL_N && p.m >= threads)) row_blocks = round_up(row_blocks, threads);
  const int64_t height = round_up((p.m + row_blocks - 1) / row_blocks, unit);
  row_blocks = (p.m + height - 1) / height;
  const int64_t shares = (threads + row_blocks - 1) / row_blocks;
  const int64_t cuts = round_up((p.n + PANEL_COLUMNS - 1) / PANEL_COLUMNS, shares);
  const int64_t width = round_up((p.n + cuts - 1) / cuts, DOT_BLOCK);
  const int64_t column_blocks = (p.n + width - 1) / width;
  const int64_t floats = dots ? height * (DOT_BLOCK + dot_stride(p.k))
                              : PANEL_DEPTH * PANEL_N + PANEL_ROWS * (PANEL_STRIDE + SUM_STRIDE);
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
  char* out;
  int64_t m, n, k, x_stride, w_stride, threads;
  const char* selection_bias;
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
  const Problem p{plan, c.x, c.w, c.bias, out, plan.top_k ? FLOAT32 : plan.out_format, c.m, c.n, c.k,
                  c.x_stride * size_of(plan.x_format), c.w_stride * W_SIZE};
  if (!out) return 0;
  prefer_huge_pages(out, c.m * c.n * size_of(p.out_format));
  if (!multiply(p, c.threads)) return 0;
  if (!plan.top_k) return 1;
  constexpr int ROWS = 16;
  return share((c.m + ROWS - 1) / ROWS, c.threads, route_scratch(c.n), [&](int64_t i, int64_t, float* scratch) {
    for (int64_t r = i * ROWS; r < std::min(c.m, (i + 1) * ROWS); ++r)
      route_row(plan, (float*)out + r * c.n, c.n, c.selection_bias,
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
