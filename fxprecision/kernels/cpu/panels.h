// Many tokens: outer products with a widened, transposed panel of the weight.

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
