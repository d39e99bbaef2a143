// A matmul that adds one term at a time, in the order of K. A term whose left factor is 0 changes
// nothing, so masked keys may lie anywhere among the others. Attention is built on it.
//
// Sums over keys are doubles, in which every product is exact. Their order then leaves no trace in
// an fp32 result, so a cache may also hold its keys in any order, as a ring buffer does.

constexpr int ORDERED_K = 64, MOST_ROWS = 96;
constexpr int ORDERED_PANEL = 2 * (ORDERED_K + VL) * PANEL_N;  // floats, with room for doubles

// The registers of one tile: ROWS by PANEL_N sums.
template <class Sum> struct Tile {
  typedef Sum Vector __attribute__((vector_size(sizeof(Floats))));
  static constexpr int LANES = sizeof(Vector) / sizeof(Sum), ACROSS = PANEL_N / LANES, ROWS = 2 * PANEL_M / ACROSS;
};

INLINE Floats narrowed(const float* from) { return load<Floats>(from); }
INLINE Floats narrowed(const double* from) { return __builtin_convertvector(*(const Doubles*)from, Floats); }

INLINE void add_term(Floats& sum, float a, Floats b) { sum = add_products(sum, splat(a), b); }
INLINE void add_term(Tile<double>::Vector& sum, double a, Tile<double>::Vector b) { sum += a * b; }

template <class Sum, bool SKIPS_ZEROS, int ROWS>
static void ordered_tile(int rows, const Sum* x, int64_t x_stride, const Sum* panel, int64_t depth, bool goes_on, Sum* to,
                         int64_t stride) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return ordered_tile<Sum, SKIPS_ZEROS, ROWS - 1>(rows, x, x_stride, panel, depth, goes_on, to, stride);
  typedef typename Tile<Sum>::Vector Vector;
  constexpr int ACROSS = Tile<Sum>::ACROSS;
  auto sums = [=](int i) { return (Vector*)(to + i / ACROSS * stride) + i % ACROSS; };
  Vector acc[ACROSS * ROWS];
  UNROLL for (int i = 0; i < ACROSS * ROWS; ++i) acc[i] = goes_on ? *sums(i) : Vector{};
  for (int64_t k = 0; k < depth; ++k)
    UNROLL for (int i = 0; i < ACROSS * ROWS; ++i) {
      const Sum factor = x[i / ACROSS * x_stride + k];
      if (!SKIPS_ZEROS || factor != 0) add_term(acc[i], factor, ((const Vector*)panel)[ACROSS * k + i % ACROSS]);
    }
  UNROLL for (int i = 0; i < ACROSS * ROWS; ++i) *sums(i) = acc[i];
}

// The right operand: [n, k] or, if `turned`, [k, n].
struct Factor {
  const char* data;
  int64_t stride, n, k;  // the stride in bytes
  bool turned;
  // If its rows lie in pages: their table, the rows in each, the bytes between two, and its first row.
  const int32_t* table = nullptr;
  int64_t page = 0, page_stride = 0, origin = 0;

  const char* row(int64_t i) const { return data + table[(origin + i) / page] * page_stride + (origin + i) % page * stride; }

  // A block that lies in several pages is put together in `spare`.
  Block block(int64_t first, int64_t width, int64_t k0, int64_t depth, char* spare) const {
    Block b(data, W_SIZE, stride, turned, first, width, k0, depth);
    if (!table) return b;
    const int64_t top = turned ? k0 : first, skipped = (turned ? first : k0) * W_SIZE, bytes = b.count * W_SIZE;
    b.data = row(top) + skipped;
    if ((origin + top) % page + b.rows <= page) return b;
    const int32_t* own = table + (origin + top) / page;
    for (int64_t r = 0, at = (origin + top) % page; r < b.rows; ++r, ++at) {
      if (at == page) ++own, at = 0;
      memcpy(spare + r * bytes, data + *own * page_stride + at * stride + skipped, bytes);
    }
    b.data = spare, b.stride = bytes;
    return b;
  }
};

// Values between the rows of sums. A power of two would collide in cache.
INLINE int64_t sum_stride(int64_t n) { return round_up(n, 2 * PANEL_N) + PANEL_N; }

// Writes x [rows, k] times `w` to `to`, in which 0 times NaN is NaN unless it SKIPS_ZEROS.
template <class Sum, bool SKIPS_ZEROS = false>
static void multiply_in_order(const Sum* x, int64_t x_stride, int rows, const Factor& w, Sum* to, int64_t stride, Sum* panel) {
  constexpr int ROWS = SKIPS_ZEROS ? 1 : Tile<Sum>::ROWS;
  auto put = [=](uint64_t k, uint64_t n, Floats v) { put_values(panel + k * PANEL_N + n, v); };
  alignas(LINE) char spare[ORDERED_K * PANEL_N * W_SIZE];
  for (int64_t k0 = 0; k0 < w.k; k0 += ORDERED_K)
    for (int64_t n = 0; n < w.n; n += PANEL_N) {
      const int64_t depth = std::min<int64_t>(ORDERED_K, w.k - k0);
      const Block block = w.block(n, std::min<int64_t>(PANEL_N, w.n - n), k0, depth, spare);
      if (w.turned) copy_block<W>(block, depth, PANEL_N, put);
      else turn_block<W>(block, PANEL_N, put);
      for (int r = 0; r < rows; r += ROWS)
        ordered_tile<Sum, SKIPS_ZEROS, ROWS>(rows - r, x + r * x_stride + k0, x_stride, panel, depth, k0 > 0,
                                             to + r * stride + n, stride);
    }
}

// The same for a sum over keys. Skipping is slow, so it is done only for a row that has met a NaN.
static void sum_over_keys(const double* x, int64_t x_stride, int rows, const Factor& w, double* to, double* panel) {
  const int64_t stride = sum_stride(w.n);
  multiply_in_order(x, x_stride, rows, w, to, stride, panel);
  for (int r = 0; r < rows; ++r, x += x_stride, to += stride) {
    Floats all = {};
    for (int64_t j = 0; j < w.n; j += VL) all += narrowed(to + j);
    if (std::isnan(add_lanes(all))) multiply_in_order<double, true>(x, x_stride, 1, w, to, stride, panel);
  }
}

// Rows for one task, so that `floats` of scratch for each stay in L2 if they can.
INLINE int64_t rows_per_task(int64_t floats) { return std::clamp<int64_t>((1 << 18) / floats / PANEL_M, 2, MOST_ROWS / PANEL_M) * PANEL_M; }
