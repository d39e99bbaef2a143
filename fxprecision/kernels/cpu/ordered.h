// A matmul that adds one term at a time, in the order of K. A term that is 0 then changes nothing,
// so masked keys may lie anywhere among the others. Attention is built on it.

// One long chain of fp32 additions would be less exact than an fp32 result needs.
#if WEIGHT_FORMAT == 0  // FLOAT32
typedef double Sum;
typedef Doubles Sums;
#else
typedef float Sum;
typedef Floats Sums;
#endif

constexpr int ORDERED_M = PANEL_M * sizeof(float) / sizeof(Sum), ORDERED_K = 128, MOST_ROWS = 96;
constexpr int SUM_FLOATS = sizeof(Sum) / sizeof(float), ORDERED_PANEL = (ORDERED_K + VL) * PANEL_N;

INLINE void add_term(Floats& sum, float a, Floats b) { sum = add_products(sum, splat(a), b); }
INLINE void add_term(Doubles& sum, float a, Floats b) { sum += double(a) * __builtin_convertvector(b, Doubles); }

template <int ROWS>
static void ordered_tile(int rows, const float* x, int64_t x_stride, const Floats* panel, int64_t depth, bool goes_on,
                         Sum* to, int64_t stride) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return ordered_tile<ROWS - 1>(rows, x, x_stride, panel, depth, goes_on, to, stride);
  Sums acc[2 * ROWS];
  UNROLL for (int i = 0; i < 2 * ROWS; ++i) acc[i] = goes_on ? *(const Sums*)(to + i / 2 * stride + i % 2 * VL) : Sums{};
  for (int64_t k = 0; k < depth; ++k)
    UNROLL for (int i = 0; i < 2 * ROWS; ++i) add_term(acc[i], x[i / 2 * x_stride + k], panel[2 * k + i % 2]);
  UNROLL for (int i = 0; i < 2 * ROWS; ++i) *(Sums*)(to + i / 2 * stride + i % 2 * VL) = acc[i];
}

// The right operand: [n, k] or, if `turned`, [k, n].
struct Factor {
  const char* data;
  int64_t stride, n, k;  // the stride in bytes
  bool turned;
};

// Values between the rows of sums. A power of two would collide in cache.
INLINE int64_t sum_stride(int64_t n) { return round_up(n, 2 * PANEL_N) + PANEL_N; }

// Writes x [rows, k] times `w` to `to`, whose rows lie sum_stride(n) apart.
static void multiply_in_order(const float* x, int64_t x_stride, int rows, const Factor& w, Sum* to, Floats* panel) {
  const int64_t stride = sum_stride(w.n);
  auto put = [=](uint64_t k, uint64_t n, Floats v) { panel[2 * k + n / VL] = v; };
  for (int64_t k0 = 0; k0 < w.k; k0 += ORDERED_K)
    for (int64_t n = 0; n < w.n; n += PANEL_N) {
      const int64_t depth = std::min<int64_t>(ORDERED_K, w.k - k0);
      const Block block(w.data, W_SIZE, w.stride, w.turned, n, std::min<int64_t>(PANEL_N, w.n - n), k0, depth);
      if (w.turned) copy_block<W>(block, depth, PANEL_N, put);
      else turn_block<W>(block, PANEL_N, put);
      for (int r = 0; r < rows; r += ORDERED_M)
        ordered_tile<ORDERED_M>(rows - r, x + r * x_stride + k0, x_stride, panel, depth, k0 > 0, to + r * stride + n, stride);
    }
}

// Rows for one task, so that `floats` of scratch for each stay in L2 if they can.
INLINE int64_t rows_per_task(int64_t floats) { return std::clamp<int64_t>((1 << 18) / floats / PANEL_M, 2, MOST_ROWS / PANEL_M) * PANEL_M; }

INLINE Floats narrowed(const Sums& sums) { return __builtin_convertvector(sums, Floats); }
