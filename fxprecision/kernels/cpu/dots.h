// Few tokens, few experts, or batch invariance: dot products along K.
// Every output is summed in the same order whatever tile it falls in.

constexpr int DOT_M = 4, DOT_N = MANY_REGISTERS ? 4 : 3, DOT_K = 1024 * PER_LANE, DOT_BLOCK = 384;
constexpr int STRETCH = std::max(PAIR, LINE / W_SIZE);  // of K, between prefetches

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
        // A single pass on cores that multiply bf16 does better with the hardware's prefetcher alone.
        const bool fetches = passes > 1 || PER_LANE == 1;
        const int64_t next = passes > 1 ? p.w_stride : 8 * LINE;
        const int64_t ahead = fetches && n0 + c + (DOT_N - 1) * apart + 1 < p.n ? next : 0;
        const int64_t pace = fetches ? (STRETCH * W_SIZE + passes - 1) / passes : 0;
        for (int pass = 0, r = 0; r < rows; ++pass, r += DOT_M)
          dot_rows<DOT_M>(rows - r, x + r * stride + k0 / PER_LANE, stride, w, depth,
                          ahead + pass * depth * W_SIZE / passes, pace, sums + r * DOT_BLOCK + c, apart);
      }
  finish(p, sums, DOT_BLOCK, m0, rows, n0, n1 - n0);
}
