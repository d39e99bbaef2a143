// Few tokens, few experts, or batch invariance: dot products along K, on the weight where it lies.
// Every output is summed in the same order whatever tile it falls in.

constexpr int DOT_M = MANY_REGISTERS ? 6 : 4, DOT_N = MANY_REGISTERS ? 4 : 3;
constexpr int DOT_K = 1024 * PER_LANE, DOT_BLOCK = 384, DOT_SUM_STRIDE = DOT_BLOCK + 16;
constexpr int STRETCH = std::max(PAIR, LINE / W_SIZE);  // of K, between prefetches
constexpr bool UNPACKS = W == BFLOAT16 && PER_LANE == 1;

// Zipping bf16 with zeros widens it in one instruction, but deals out its values four at a time to
// the two vectors. So against a bf16 weight, both operands take that order along K.
INLINE void load_pair(int format, const char* from, Floats& a, Floats& b) {
  if (UNPACKS && format == BFLOAT16) {
    HalfPairs low = {}, high = load<HalfPairs>(from);
    zip<1, 8>(low, high);
    a = (Floats)low, b = (Floats)high;
    return;
  }
  a = load_lanes(format, from), b = load_lanes(format, from + PAIR / 2 * size_of(format));
  if (UNPACKS) unzip<4>(a, b);
}

static void __attribute__((noinline))
load_last_pair(int format, const char* from, int64_t count, Floats* pair) {
  char padded[2 * sizeof(Floats)] = {};
  memcpy(padded, from, count * size_of(format));
  load_pair(format, padded, pair[0], pair[1]);
}

// The first or second vector of `load_pair`, from each of a tile's rows of the weight.
INLINE void load_halves(const char* const (&w)[DOT_N], int64_t offset, int half, Floats (&to)[DOT_N]) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(VECTOR_LANES)
  if (UNPACKS) {  // With 16 registers, none is left to keep the zeros in.
    Floats zeros;
    asm volatile("vpxor %x0, %x0, %x0" : "=x"(zeros));
    UNROLL for (int c = 0; c < DOT_N; ++c) {
      const auto& values = *(const char(*)[sizeof(Floats)])(w[c] + offset);
      if (half) asm("vpunpckhwd %2, %1, %0" : "=x"(to[c]) : "x"(zeros), "m"(values));
      else asm("vpunpcklwd %2, %1, %0" : "=x"(to[c]) : "x"(zeros), "m"(values));
    }
    return;
  }
#endif
  UNROLL for (int c = 0; c < DOT_N; ++c) {
    Floats pair[2];
    load_pair(W, w[c] + offset, pair[0], pair[1]);
    to[c] = pair[half];
  }
}

INLINE int64_t dot_depth(int64_t k) { return round_up(k, PAIR) / PER_LANE; }

// Interleaves the vectors of up to DOT_M rows of x, so that a tile reads them as one stream.
static void pack_dot_rows(const Problem& p, int64_t m0, int rows, Floats* to) {
  const int format = p.plan.x_format, size = size_of(format);
  for (int64_t k = 0; k < p.k; k += PAIR, to += 2 * rows)
    for (int r = 0; r < rows; ++r) {
      const char* from = p.x + (m0 + r) * p.x_stride + k * size;
      if (k + PAIR <= p.k) {
        load_pair(format, from, to[r], to[rows + r]);
      } else {
        Floats last[2];
        load_last_pair(format, from, p.k - k, last);
        to[r] = last[0], to[rows + r] = last[1];
      }
    }
}

// Some tiles that meet the same tokens. A tile's rows of the weight lie `apart`, so that each
// belongs to a long stream for the hardware's prefetcher.
struct DotTiles {
  const Floats* x;
  float* sums;
  int64_t n0, apart, first, stop, k0, depth;
  int64_t ahead, pace;  // each row prefetches this far on at its start, and `pace` further each STRETCH
};

template <int ROWS> static void dot_tiles(const Problem& p, const DotTiles t) {
  const int64_t whole = t.depth / PAIR * PAIR;
  for (int64_t tile = t.first; tile < t.stop; ++tile) {
    const char* w[DOT_N];
    Floats last[DOT_N][2];
    UNROLL for (int c = 0; c < DOT_N; ++c)
      w[c] = p.w + std::min(t.n0 + tile + c * t.apart, p.n - 1) * p.w_stride + t.k0 * W_SIZE;
    if (whole < t.depth)
      UNROLL for (int c = 0; c < DOT_N; ++c) load_last_pair(W, w[c] + whole * W_SIZE, t.depth - whole, last[c]);
    Floats acc[ROWS][DOT_N];
    UNROLL for (int i = 0; i < ROWS * DOT_N; ++i) acc[i / DOT_N][i % DOT_N] = Floats{};
    const Floats* x = t.x;
    auto step = [&](auto load_weight) __attribute__((always_inline)) {
      UNROLL for (int half = 0; half < 2; ++half, x += ROWS) {
        Floats right[DOT_N];
        load_weight(half, right);
        UNROLL for (int r = 0; r < ROWS; ++r)
          UNROLL for (int c = 0; c < DOT_N; ++c) acc[r][c] = add_products(acc[r][c], x[r], right[c]);
      }
    };
    auto whole_step = [&](int64_t k) __attribute__((always_inline)) {
      step([&](int half, auto& right) { load_halves(w, k * W_SIZE, half, right); });
    };
    int64_t k = 0;
    for (int64_t ahead = t.ahead; k + STRETCH <= whole; k += STRETCH, ahead += t.pace) {
      UNROLL for (int c = 0; c < DOT_N; ++c)
        UNROLL for (int line = 0; line < STRETCH * W_SIZE; line += LINE)
          __builtin_prefetch(w[c] + ahead + line, 0, 2);
      UNROLL for (int i = 0; i < STRETCH; i += PAIR) whole_step(k + i);
    }
    for (; k < whole; k += PAIR) whole_step(k);
    if (whole < t.depth)
      step([&](int half, auto& right) { UNROLL for (int c = 0; c < DOT_N; ++c) right[c] = last[c][half]; });
    UNROLL for (int first = 0; first < ROWS * DOT_N; first += VL) {
      Floats some[VL];
      UNROLL for (int i = 0, at = first; i < VL; ++i, ++at)
        some[i] = at < ROWS * DOT_N ? acc[at / DOT_N][at % DOT_N] : Floats{};
      const Floats totals = sum_each(some);
      UNROLL for (int i = 0, at = first; i < VL; ++i, ++at)
        if (at < ROWS * DOT_N) t.sums[at / DOT_N * DOT_SUM_STRIDE + at % DOT_N * t.apart + tile] += totals[i];
    }
  }
}

template <int ROWS> INLINE void dot_rows(int rows, const Problem& p, const DotTiles& tiles) {
  if (rows >= ROWS) return dot_tiles<ROWS>(p, tiles);
  if constexpr (ROWS > 1) dot_rows<ROWS - 1>(rows, p, tiles);
}

INLINE int64_t dot_scratch(int64_t rows, int64_t k) { return rows * (DOT_SUM_STRIDE + dot_depth(k)); }

static void dot_task(const Problem& p, int64_t m0, int rows, int64_t n0, int64_t n1, float* sums, bool packed) {
  const int64_t passes = (rows + DOT_M - 1) / DOT_M, apart = (n1 - n0 + DOT_N - 1) / DOT_N;
  const int64_t vectors = dot_depth(p.k) / VL;
  Floats* x = (Floats*)(sums + rows * DOT_SUM_STRIDE);
  for (int r = 0; r < rows && !packed; r += DOT_M)
    pack_dot_rows(p, m0 + r, std::min(DOT_M, rows - r), x + r * vectors);
  for (int r = 0; r < rows; ++r) std::fill_n(sums + r * DOT_SUM_STRIDE, apart * DOT_N, 0.0f);
  // One pass reads each row of the weight from end to end. With more, a few tokens stay in L1 while
  // they meet `block` tiles, and the passes over those tiles share the prefetching of the next.
  const int64_t run = passes > 1 ? DOT_K : p.k;
  const int64_t block = passes > 1 ? std::min<int64_t>(2 * passes, MANY_REGISTERS ? 8 : 16) : p.k <= DOT_K ? apart : 1;
  // A single pass on cores that multiply bf16 does better with the hardware's prefetcher alone.
  const bool fetches = passes > 1 || PER_LANE == 1;
  const int64_t pace = fetches ? (STRETCH * W_SIZE + passes - 1) / passes : 0;
  for (int64_t start = 0; start < p.k; start += run)
    for (int64_t first = 0; first < apart; first += block)
      for (int64_t k0 = start; k0 < std::min(start + run, p.k); k0 += DOT_K) {
        const int64_t depth = std::min<int64_t>(DOT_K, p.k - k0), stop = std::min(first + block, apart);
        int64_t next = passes > 1 ? block * p.w_stride : 8 * LINE;
        if (passes > 1 && stop == apart) next = k0 + depth < p.k ? depth * W_SIZE - first * p.w_stride : 0;
        const int64_t share = depth * W_SIZE / passes;
        for (int pass = 0, r = 0; r < rows; ++pass, r += DOT_M) {
          const int height = std::min(DOT_M, rows - r);
          dot_rows<DOT_M>(height, p, {x + r * vectors + k0 / PER_LANE / VL * height, sums + r * DOT_SUM_STRIDE,
                                      n0, apart, first, stop, k0, depth, fetches * next + pass * share, pace});
        }
      }
  finish(p, sums, DOT_SUM_STRIDE, m0, rows, n0, n1 - n0);
}
