// Many tokens: outer products with widened, transposed panels of the weight.
// A block of panels stays in L2, and passes a few rows of x that stay in L1.

constexpr int PANEL_M = MANY_REGISTERS ? 12 : 6, PANEL_N = 2 * VL, PANEL_DEPTH = 256;
constexpr int PANEL_K = PANEL_DEPTH * PER_LANE, X_STRIDE = PANEL_DEPTH + 16;
constexpr int GROUP = MANY_REGISTERS ? 48 : 24;  // rows of x that are packed together: whole tiles, and whole vectors
constexpr int PANEL_ROWS = 528, PANEL_COLUMNS = 192, SUM_STRIDE = PANEL_COLUMNS + 16;
constexpr int PANEL_SIZE = 2 * PANEL_DEPTH + 2;  // in vectors; a power of two would collide in cache
constexpr int PANELS = PANEL_COLUMNS / PANEL_N * PANEL_SIZE * VL;
constexpr int PANEL_SCRATCH = PANELS + GROUP * X_STRIDE + PANEL_ROWS * SUM_STRIDE;

// Part of an operand as it lies in memory: each of `rows` has `count` contiguous values.
struct Block {
  const char* data;
  int64_t rows, count, stride;

  Block(const char* all, int size, int64_t stride, bool turned, int64_t first, int64_t width, int64_t k0,
        int64_t depth)
      : data(all + (turned ? k0 * stride + first * size : first * stride + k0 * size)),
        rows(turned ? depth : width), count(turned ? width : depth), stride(stride) {}

  Fetcher fetcher(int size, int64_t shares) const { return {data, rows, count * size, stride, shares}; }
};

// Calls put(row, index, vector) for each vector along each row, and for zeros up to `rows` by `lanes`.
template <int FORMAT, class Put> INLINE void copy_block(const Block b, int64_t rows, int64_t lanes, Put put) {
  for (int64_t r = 0; r < rows; ++r) {
    const char* from = b.data + r * b.stride;
    const int64_t count = r < b.rows ? b.count : 0;
    int64_t i = 0;
    for (; (i + VL) * PER_LANE <= count; i += VL) put(r, i, load_lanes(FORMAT, from + i * PER_LANE * size_of(FORMAT)));
    for (; i < lanes; i += VL) {
      const int64_t left = count - i * PER_LANE;
      put(r, i, left > 0 ? load_lanes(FORMAT, from + i * PER_LANE * size_of(FORMAT), left) : Floats{});
    }
  }
}

// The same for the block's transpose, up to the next whole vector along its rows.
template <int FORMAT, class Put> INLINE void turn_block(const Block b, int64_t rows, Put put) {
  for (int64_t r = 0; r < rows; r += VL)
    for (int64_t i = 0; i * PER_LANE < b.count; i += VL) {
      const char* from = b.data + r * b.stride + i * PER_LANE * size_of(FORMAT);
      const int64_t left = b.count - i * PER_LANE;
      auto turn = [&](auto load_row) __attribute__((always_inline)) {
        Floats square[VL];
        UNROLL for (int j = 0; j < VL; ++j) square[j] = load_row(j);
        transpose(square);
        UNROLL for (int j = 0; j < VL; ++j) put(i + j, r, square[j]);
      };
      if (r + VL <= b.rows && left >= VL * PER_LANE) {
        turn([&](int j) { return load_lanes(FORMAT, from + j * b.stride); });
      } else {
        Floats edge[VL] = {};
        for (int j = 0; j < VL && r + j < b.rows; ++j) edge[j] = load_lanes(FORMAT, from + j * b.stride, left);
        turn([&](int j) { return edge[j]; });
      }
    }
}

static void pack_panels(const Problem& p, const Block& w, int64_t columns, Floats* panels) {
  auto put = [=](uint64_t k, uint64_t n, Floats v) { panels[n / PANEL_N * PANEL_SIZE + 2 * k + n / VL % 2] = v; };
  if (p.w_turned) copy_block<W>(w, w.rows, round_up(columns, PANEL_N), put);
  else turn_block<W>(w, round_up(columns, PANEL_N), put);
}

template <int FORMAT> static void pack_group(const Problem& p, const Block& x, int rows, int64_t depth, float* to) {
  auto put = [=](int64_t r, int64_t k, Floats v) { store(to + r * X_STRIDE + k, v); };
  if (p.x_turned) turn_block<FORMAT>(x, depth, put);
  else copy_block<FORMAT>(x, rows, depth, put);
}

template <int ROWS>
static void panel_tile(const float* x, const Floats* panel, int64_t depth, bool adds, float* to) {
  Floats acc[ROWS][2];
  UNROLL for (int r = 0; r < ROWS; ++r) acc[r][0] = acc[r][1] = Floats{};
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
    UNROLL for (int r = 0; r < ROWS; ++r) {
      Floats value = (Floats)(load<uint32_t>(x + r * X_STRIDE + k) + Words{});
      acc[r][0] = add_products(acc[r][0], value, panel[2 * k]);
      acc[r][1] = add_products(acc[r][1], value, panel[2 * k + 1]);
    }
  }
  UNROLL for (int r = 0; r < ROWS; ++r) {
    UNROLL for (int half = 0; half < 2; ++half) {
      if (adds) acc[r][half] += load<Floats>(to + r * SUM_STRIDE + half * VL);
      store(to + r * SUM_STRIDE + half * VL, acc[r][half]);
    }
  }
}

// Computes up to PANEL_ROWS rows of the columns from n0 to n1, a block of panels at a time.
// While a group of rows is multiplied, all that comes next is prefetched.
static void panel_task(const Problem& p, int64_t m0, int rows, int64_t n0, int64_t n1, float* scratch) {
  constexpr int THIRD = PANEL_M / 3;
  const int format = p.plan.x_format, size = size_of(format), out_size = size_of(p.out_format);
  const auto pack_x = format == FLOAT32 ? pack_group<FLOAT32> : format == BFLOAT16 ? pack_group<BFLOAT16> : pack_group<FLOAT16>;
  float *x = scratch + PANELS, *all_sums = x + GROUP * X_STRIDE;
  auto depth_at = [&](int64_t k0) { return std::min<int64_t>(PANEL_K, p.k - k0); };
  auto x_at = [&](int r, int64_t k0) {
    return Block(p.x, size, p.x_stride, p.x_turned, m0 + r, std::min(GROUP, rows - r), k0, depth_at(k0));
  };
  auto w_at = [&](int64_t n, int64_t k0) {
    return Block(p.w, W_SIZE, p.w_stride, p.w_turned, n, std::min<int64_t>(PANEL_COLUMNS, n1 - n), k0, depth_at(k0));
  };
  for (int64_t n = n0; n < n1; n += PANEL_COLUMNS)
    for (int64_t k0 = 0; k0 < p.k; k0 += PANEL_K) {
      const int64_t columns = std::min<int64_t>(PANEL_COLUMNS, n1 - n), panels = (columns + PANEL_N - 1) / PANEL_N;
      const int64_t depth = (depth_at(k0) + PER_LANE - 1) / PER_LANE;
      const bool last = k0 + PANEL_K >= p.k;
      const int64_t next_k = last ? 0 : k0 + PANEL_K, next_n = last ? n + columns : n;
      pack_panels(p, w_at(n, k0), columns, (Floats*)scratch);
      Fetcher next_w, next_x, out;
      if (next_n < n1) next_w = w_at(next_n, next_k).fetcher(W_SIZE, (rows + PANEL_M - 1) / PANEL_M * panels);
      for (int first = 0; first < rows; first += GROUP) {
        const int height = std::min(GROUP, rows - first), tiles = (height + PANEL_M - 1) / PANEL_M * panels;
        float* sums = all_sums + (p.k > PANEL_K) * first * SUM_STRIDE;
        pack_x(p, x_at(first, k0), round_up(height, THIRD), depth, x);
        next_x = (first + GROUP < rows ? x_at(first + GROUP, k0) : x_at(0, next_k)).fetcher(size, tiles);
        if (last) out = {p.out + ((m0 + first) * p.n + n) * out_size, height, columns * out_size, p.n * out_size, tiles};
        for (int r = 0; r < height; r += PANEL_M) {
          const auto tile = height - r > 2 * THIRD ? panel_tile<PANEL_M>
                            : height - r > THIRD   ? panel_tile<2 * THIRD>
                                                   : panel_tile<THIRD>;
          for (int64_t i = 0; i < panels; ++i) {
            next_w.fetch_share(), next_x.fetch_share(), out.fetch_share();
            tile(x + r * X_STRIDE, (Floats*)scratch + i * PANEL_SIZE, depth, k0 > 0, sums + r * SUM_STRIDE + i * PANEL_N);
          }
        }
        if (last) finish(p, sums, SUM_STRIDE, m0 + first, height, n, columns);
      }
    }
}
