// A head at a decode batch, where both operands stay bf16: a token in each lane.
// The weight is broadcast from where it lies, so it is never packed, and no lanes are summed.

constexpr int LANE_N = VL / 2, LANE_BLOCK = 512 - VL, LANE_X_BYTES = 1 << 19;
constexpr int LANE_DEPTH = 128;  // lanes of K, between moves into the totals

INLINE bool fills_lanes(const Problem& p) {
  const bool plain = PER_LANE == 2 && !p.plan.invariant && !p.x_turned && !p.w_turned && p.k % PAIR == 0;
  const bool cached = round_up(p.m, VL) * p.k * W_SIZE <= LANE_X_BYTES;
  return plain && cached && p.m > VL / 2 && p.m <= 12 * VL && p.n >= 8 * LANE_BLOCK;
}

typedef uint64_t Longs __attribute__((vector_size(4 * VL)));

// Each broadcast meets two vectors of x: of two groups of tokens, or of the halves of a lone group,
// in which a token takes two lanes and so two places of K.
template <int GROUPS>
static void lane_tile(const Floats* x, const char* const (&w)[LANE_N], int64_t depth, const char*& next,
                      int pace, Floats* totals) {
  constexpr int STEP = 2 / GROUPS;
  const Floats* second = x + (GROUPS == 2 ? depth : 1);
  const char* ahead = next;
  for (int64_t k0 = 0; k0 < depth; k0 += STEP * LANE_DEPTH) {
    Floats acc[LANE_N][2] = {};
    for (int64_t k = k0; k < std::min(depth, k0 + STEP * LANE_DEPTH); k += STEP, ahead += pace) {
      __builtin_prefetch(ahead, 0, 2);
      UNROLL for (int c = 0; c < LANE_N; ++c) {
        const Floats value = GROUPS == 2 ? (Floats)(load<uint32_t>(w[c] + 4 * k) + Words{})
                                         : (Floats)(load<uint64_t>(w[c] + 4 * k) + Longs{});
        acc[c][0] = add_products(acc[c][0], x[k], value);
        acc[c][1] = add_products(acc[c][1], second[k], value);
      }
    }
    UNROLL for (int c = 0; c < LANE_N; ++c) {
      if (GROUPS == 1) unzip(acc[c][0], acc[c][1]);
      UNROLL for (int i = 0; i < 2; ++i) totals[i % GROUPS * VL + c] += acc[c][i];
    }
  }
  next = ahead;
}

INLINE int64_t lane_scratch(const Problem& p) { return round_up(p.m, VL) * (LANE_BLOCK + VL + p.k / PER_LANE); }

static void lane_task(const Problem& p, int64_t n0, int64_t n1, float* sums, bool packed) {
  const int64_t rows = round_up(p.m, VL), groups = rows / VL, depth = p.k / PER_LANE;
  Floats *totals = (Floats*)(sums + rows * LANE_BLOCK), *x = totals + rows, block[VL];
  for (int64_t m = 0; m < rows && !packed; m += VL)
    for (int64_t k = 0; k < depth; k += VL) {
      for (int r = 0; r < VL; ++r) block[r] = m + r < p.m ? load<Floats>(p.x + (m + r) * p.x_stride + 4 * k) : Floats{};
      transpose(block);
      for (int i = 0; i < VL && groups % 2 && m + VL == rows; i += 2) zip(block[i], block[i + 1]);
      std::copy_n(block, VL, x + m / VL * depth + k);
    }
  const int pace = (LINE + groups - 1) / groups;
  for (int64_t n = n0; n < n1; n += VL) {
    std::fill_n(totals, rows, Floats{});
    for (int first = 0; first < VL; first += LANE_N) {
      const char* w[LANE_N];
      for (int c = 0; c < LANE_N; ++c) w[c] = p.w + std::min(n + first + c, p.n - 1) * p.w_stride;
      const char* next = w[0] + (n + 3 * VL < p.n) * VL * p.w_stride;
      for (int64_t g = 0; g < groups; g += 2)
        (g + 1 < groups ? lane_tile<2> : lane_tile<1>)(x + g * depth, w, depth, next, pace, totals + g * VL + first);
    }
    for (int64_t m = 0; m < rows; m += VL) {
      std::copy_n(totals + m, VL, block);
      transpose(block);
      for (int r = 0; r < VL; ++r) store(sums + (m + r) * LANE_BLOCK + n - n0, block[r]);
    }
  }
  finish(p, sums, LANE_BLOCK, 0, p.m, n0, n1 - n0);
}
