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

constexpr Step ADD_COLUMN{ADD, COLUMN, 0};

struct Problem {
  const Plan& plan;
  const char *x, *w, *bias;
  const float* per_token;
  char* out;
  int out_format;
  int64_t m, n, k, x_stride, w_stride;  // strides in bytes
  bool x_turned, w_turned;  // the operand is stored as [K, rows], as in a backward pass
};

#if PER_LANE == 2
INLINE Floats add_products(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#elif defined(__FMA__)
INLINE Floats add_products(Floats sum, Floats a, Floats b) {  // in place, or GCC shuffles and spills
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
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

// One of the weight's two vectors from `load_pair`. With 16 registers none is left for the mask,
// or to keep the words between the two.
INLINE Floats load_half(const char* from, int half) {
  Floats pair[2];
#if defined(__AVX2__) && !defined(__AVX512F__)
  static const Words HIGH = Words{} + 0xffff0000u;
  const auto& words = *(const char(*)[sizeof(Words)])from;
  if (W == BFLOAT16) {
    if (half) asm("vmovdqu %1, %0; vpand %2, %0, %0" : "=&x"(pair[0]) : "m"(words), "m"(HIGH));
    else asm("vmovdqu %1, %0; vpslld $16, %0, %0" : "=x"(pair[0]) : "m"(words));
    return pair[0];
  }
#endif
  load_pair(W, from, pair[0], pair[1]);
  return pair[half];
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

// Which of a pair's values `load_pair` puts at `position`.
constexpr int unzipped(int position) { return W == BFLOAT16 ? position % VL * 2 + position / VL : position; }

// As `pack_x`, from x stored as [K, M]. It may fill rows up to the next multiple of VL.
static void pack_turned_x(const Problem& p, int64_t m0, int rows, int64_t k0, int64_t depth, float* to,
                          int64_t stride) {
  const int format = p.plan.x_format, size = size_of(format);
  for (int64_t k = 0; k < round_up(depth, PAIR); k += VL)
    for (int r = 0; r < rows; r += VL) {
      Floats block[VL];
      UNROLL for (int i = 0; i < VL; ++i) {
        const int64_t at = k / PAIR * PAIR + unzipped(k % PAIR + i);
        const char* from = p.x + (k0 + at) * p.x_stride + (m0 + r) * size;
        if (at + PAIR < depth) __builtin_prefetch(from + PAIR * p.x_stride, 0, 2);
        block[i] = at < depth ? widen_some(format, from, rows - r) : Floats{};
      }
      transpose(block);
      UNROLL for (int i = 0; i < VL; ++i) store(to + (r + i) * stride + k, block[i]);
    }
}

static void finish(const Problem& p, float* sums, int64_t stride, int64_t m0, int rows, int64_t n0,
                   int columns) {
  const char* bias = p.bias ? p.bias + n0 * size_of(p.plan.bias_format) : nullptr;
  for (int r = 0; r < rows; ++r, sums += stride) {
    char* to = p.out + ((m0 + r) * p.n + n0) * size_of(p.out_format);
    if (p.plan.steps.count)
      run_steps(p.plan.steps, sums, columns, {bias, p.plan.bias_format, p.per_token ? p.per_token[m0 + r] : 0});
    if (p.plan.adds) run_steps({1, &ADD_COLUMN}, sums, columns, {to, FLOAT32, 0});
    if (to != (char*)sums) store_row(p.out_format, to, sums, columns);
  }
}

// ---- Few tokens, few experts, or batch invariance: dot products along K. ----
// Every output is summed in the same order whatever tile it falls in.

constexpr int DOT_M = 4, DOT_N = MANY_REGISTERS ? 4 : 3, DOT_K = 1024 * PER_LANE, DOT_BLOCK = 384;
constexpr int LINE = 64, STRETCH = std::max(PAIR, LINE / W_SIZE);  // of K, between prefetches

// Each line of the rows `w` also prefetches one place in each: first `ahead`, then `pace` further.
template <int ROWS>
static void dot_tile(const float* x, int64_t x_stride, const char* const (&w)[DOT_N], int64_t depth,
                     int64_t ahead, int64_t pace, float* sums, int apart) {
  Floats acc[ROWS][DOT_N];
  const char* rows[DOT_N];
  UNROLL for (int c = 0; c < DOT_N; ++c) {
    rows[c] = w[c];
    UNROLL for (int r = 0; r < ROWS; ++r) acc[r][c] = Floats{};
  }
  auto step = [&](int64_t k, auto load_weight) __attribute__((always_inline)) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Floats right[DOT_N];
      UNROLL for (int c = 0; c < DOT_N; ++c) right[c] = load_weight(c, half);
      UNROLL for (int r = 0; r < ROWS; ++r) {
        Floats left = load<Floats>(x + r * x_stride + k / PER_LANE + half * VL);
        UNROLL for (int c = 0; c < DOT_N; ++c) acc[r][c] = add_products(acc[r][c], left, right[c]);
      }
    }
  };
  auto whole_step = [&](int64_t k) __attribute__((always_inline)) {
    step(k, [&](int c, int half) { return load_half(rows[c] + k * W_SIZE, half); });
  };
  Floats last[DOT_N][2];
  const int64_t whole = depth / PAIR * PAIR;
  if (whole < depth)
    for (int c = 0; c < DOT_N; ++c) load_last_pair(W, w[c] + whole * W_SIZE, depth - whole, last[c]);
  int64_t k = 0;
  for (; k + STRETCH <= whole; k += STRETCH, ahead += pace) {
    UNROLL for (int c = 0; c < DOT_N; ++c)
      UNROLL for (int line = 0; line < STRETCH * W_SIZE; line += LINE)
        __builtin_prefetch(rows[c] + ahead + line, 0, 2);
    UNROLL for (int i = 0; i < STRETCH; i += PAIR) whole_step(k + i);
  }
  for (; k < whole; k += PAIR) whole_step(k);
  if (whole < depth) step(whole, [&](int c, int half) { return last[c][half]; });
  UNROLL for (int first = 0; first < ROWS * DOT_N; first += VL) {
    Floats some[VL];
    UNROLL for (int i = 0, at = first; i < VL; ++i, ++at)
      some[i] = at < ROWS * DOT_N ? acc[at / DOT_N][at % DOT_N] : Floats{};
    float totals[VL];
    store(totals, sum_each(some));
    UNROLL for (int i = 0, at = first; i < VL; ++i, ++at)
      if (at < ROWS * DOT_N) sums[at / DOT_N * DOT_BLOCK + at % DOT_N * apart] += totals[i];
  }
}

template <int ROWS, class... Arguments> INLINE void dot_rows(int rows, Arguments&&... arguments) {
  if (rows >= ROWS) return dot_tile<ROWS>(arguments...);
  if constexpr (ROWS > 1) dot_rows<ROWS - 1>(rows, arguments...);
}

INLINE int64_t dot_stride(int64_t k) { return round_up(k, PAIR) / PER_LANE + VL; }

static void dot_task(const Problem& p, int64_t m0, int rows, int64_t n0, int64_t n1, float* scratch,
                     bool packed) {
  const int64_t stride = dot_stride(p.k), passes = (rows + DOT_M - 1) / DOT_M;
  float *sums = scratch, *x = scratch + rows * DOT_BLOCK;
  if (!packed) pack_x(p, m0, rows, 0, p.k, x, stride);
  // The rows of a tile lie far apart, so that each is a long stream for the hardware's prefetcher.
  const int apart = (n1 - n0 + DOT_N - 1) / DOT_N;
  for (int r = 0; r < rows; ++r) std::fill_n(sums + r * DOT_BLOCK, apart * DOT_N, 0.0f);
  const int64_t run = rows > DOT_M ? DOT_K : p.k;  // of K for all columns; it keeps x in cache
  for (int64_t first = 0; first < p.k; first += run)
    for (int c = 0; c < apart; ++c)
      for (int64_t k0 = first; k0 < std::min(first + run, p.k); k0 += DOT_K) {
        const int64_t depth = std::min<int64_t>(DOT_K, p.k - k0);
        const char* w[DOT_N];
        for (int i = 0; i < DOT_N; ++i)
          w[i] = p.w + std::min(n0 + c + i * apart, p.n - 1) * p.w_stride + k0 * W_SIZE;
        // The passes over these rows share the fetching of the next, so that memory and arithmetic
        // overlap throughout. A prefetch past the weight's end would cost a page walk.
        const int64_t next = passes > 1 ? p.w_stride : 8 * LINE;
        const int64_t ahead = n0 + c + (DOT_N - 1) * apart + 1 < p.n ? next : 0;
        const int64_t pace = (STRETCH * W_SIZE + passes - 1) / passes;
        for (int pass = 0, r = 0; r < rows; ++pass, r += DOT_M)
          dot_rows<DOT_M>(rows - r, x + r * stride + k0 / PER_LANE, stride, w, depth,
                          ahead + pass * depth * W_SIZE / passes, pace, sums + r * DOT_BLOCK + c, apart);
      }
  finish(p, sums, DOT_BLOCK, m0, rows, n0, n1 - n0);
}

// ---- Many tokens: outer products with a widened, transposed panel of the weight. ----

constexpr int PANEL_M = MANY_REGISTERS ? 12 : 6, PANEL_N = 2 * VL, PANEL_DEPTH = 128;
constexpr int PANEL_K = PANEL_DEPTH * PER_LANE, PANEL_STRIDE = PANEL_DEPTH + VL;
constexpr int PANEL_ROWS = 264, PANEL_COLUMNS = 256, SUM_STRIDE = PANEL_COLUMNS + VL;
constexpr int PANEL_SIZE = 2 * PANEL_DEPTH + 2;  // in vectors; a power of two would collide in cache
constexpr int PANELS = PANEL_COLUMNS / PANEL_N * PANEL_SIZE * VL, X_ROWS = PANEL_ROWS + VL;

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

// As `pack_panel`, from a weight stored as [K, N]. Each row of it is read once for all the panels.
static void pack_turned_panels(const Problem& p, int64_t n0, int64_t n1, int64_t k0, int64_t depth,
                               Floats* panels) {
  for (int64_t k = 0; k < round_up(depth, PAIR); ++k) {
    const int64_t at = k / PAIR * PAIR + unzipped(k % PAIR);
    const char* row = p.w + (k0 + at) * p.w_stride;
    for (int64_t i = 0, n = n0; i < round_up(n1 - n0, PANEL_N) / VL; ++i, n += VL) {
      if (k0 + at + PAIR < p.k) __builtin_prefetch(row + PAIR * p.w_stride + n * W_SIZE, 0, 2);
      panels[i / 2 * PANEL_SIZE + 2 * k + i % 2] =
          at < depth && n < p.n ? widen_some(W, row + n * W_SIZE, p.n - n) : Floats{};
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
  float *x = scratch + PANELS, *sums = x + X_ROWS * PANEL_STRIDE;
  const int tiles = (rows + PANEL_M - 1) / PANEL_M, fetches = (PANEL_N + tiles - 1) / tiles;
  // Where K is short, copying the result would cost much, so whole fp32 tiles go straight there.
  const bool direct = p.k <= PANEL_K && p.out_format == FLOAT32 && rows % THIRD == 0 && !p.plan.adds &&
                      (n1 - n0) % PANEL_N == 0;
  float* result = direct ? (float*)p.out + m0 * p.n + n0 : sums;
  const int64_t stride = direct ? p.n : SUM_STRIDE;
  std::fill(x + rows * PANEL_STRIDE, x + round_up(rows, THIRD) * PANEL_STRIDE, 0.0f);
  for (int64_t k0 = 0; k0 < p.k; k0 += PANEL_K) {
    const int64_t depth = std::min<int64_t>(PANEL_K, p.k - k0), padded = round_up(depth, PAIR) / PER_LANE;
    (p.x_turned ? pack_turned_x : pack_x)(p, m0, rows, k0, depth, x, PANEL_STRIDE);
    if (p.w_turned) pack_turned_panels(p, n0, n1, k0, depth, (Floats*)scratch);
    for (int64_t n = n0; n < n1; n += PANEL_N) {
      Floats* panel = (Floats*)scratch + (p.w_turned ? (n - n0) / PANEL_N * PANEL_SIZE : 0);
      if (!p.w_turned) pack_panel(p, n, k0, depth, panel);
      const char* next = n + PANEL_N < n1 ? p.w + (n + PANEL_N) * p.w_stride + k0 * W_SIZE
                                          : p.w + n0 * p.w_stride + (k0 + PANEL_K) * W_SIZE;
      for (int r = 0, fetched = p.w_turned ? PANEL_N : 0; r < rows; r += PANEL_M) {
        for (int i = 0; i < fetches && fetched < PANEL_N; ++i, ++fetched)
          for (int line = 0; line < PANEL_K * W_SIZE; line += LINE)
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
  const bool few = p.m < (W == FLOAT32 ? 12 : MANY_REGISTERS ? 24 : 33) || p.n < PANEL_N;
  const bool dots = !p.x_turned && !p.w_turned && (p.plan.invariant || few);
  const int64_t unit = dots ? DOT_M : PANEL_M;
  const int64_t tallest = dots ? std::clamp<int64_t>((1 << 17) / (p.k + 1) / unit, 2, 32) * unit : PANEL_ROWS;
  int64_t row_blocks = (p.m + tallest - 1) / tallest;
  if (row_blocks > 1 || (p.n <= PANEL_N && p.m >= threads)) row_blocks = round_up(row_blocks, threads);
  const int64_t height = round_up((p.m + row_blocks - 1) / row_blocks, unit);
  row_blocks = (p.m + height - 1) / height;
  const int64_t shares = (threads + row_blocks - 1) / row_blocks;
  const int64_t widest = dots ? DOT_BLOCK : PANEL_COLUMNS;
  const int64_t cuts = round_up((p.n + widest - 1) / widest, shares);
  const int64_t width = round_up((p.n + cuts - 1) / cuts, dots ? DOT_N : PANEL_N);
  const int64_t column_blocks = (p.n + width - 1) / width;
  const int64_t floats = dots ? height * (DOT_BLOCK + dot_stride(p.k))
                              : PANELS + X_ROWS * PANEL_STRIDE + PANEL_ROWS * SUM_STRIDE;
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
