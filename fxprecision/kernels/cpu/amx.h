// Intel's matrix unit, which multiplies tiles of bf16 exactly and sums them in fp32.
// One operand is bf16. The other is too, or is split into bf16 terms that add up to it.
// Every output is summed in the same order whatever tile it falls in.
#if (defined(__AMX_BF16__) && defined(__linux__) && !defined(VECTOR_LANES)) || defined(EMULATE_AMX)
#define HAS_AMX
#include <sys/syscall.h>
#include <unistd.h>

constexpr int TILE_K = 32, TILE_BYTES = 16 * LINE;  // a tile is 16 rows by 32 values of K
constexpr int AMX_K = 1024;  // the values of K, times their terms, between moves into the sums
constexpr int AMX_BLOCK = 256;  // columns whose weights are packed together
constexpr int AMX_X_BYTES = 1 << 20, AMX_SUM_BYTES = 1 << 19;  // both stay in L2

#if defined(__AMX_BF16__) && !defined(VECTOR_LANES)
static bool amx_is_allowed() {  // Linux lends the tile registers only to a process that asks
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  static const bool allowed = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
  return allowed;
}

// Plain assembly, because GCC's intrinsics do not tell the optimiser which memory they touch.
struct TileRegisters {
  TileRegisters() {
    struct alignas(64) { uint8_t palette = 1, unused[15] = {}; uint16_t bytes[16] = {}; uint8_t rows[16] = {}; } shapes;
    std::fill_n(shapes.bytes, 8, LINE), std::fill_n(shapes.rows, 8, 16);
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~TileRegisters() { asm volatile("tilerelease"); }
  template <int T> void zero() { asm volatile("tilezero %%tmm%c0" ::"i"(T)); }
  template <int T> void load(const char* from, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(T), "r"(from), "r"(stride) : "memory");
  }
  template <int T> void store(Floats* to) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(T), "r"(to), "r"(int64_t{LINE}) : "memory");
  }
  template <int C, int A, int B> void add_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  }
};
#else
#include EMULATE_AMX  // tests name a header that does the same on other processors
#endif

INLINE int terms_of(const Problem& p, int format) {
  return format == BFLOAT16 ? 1 : format == FLOAT16 ? 2 : p.plan.fp32_terms;
}
INLINE int terms_of(const Problem& p) { return terms_of(p, W) * terms_of(p, p.plan.x_format); }

// The unit's left operand has a tile row for each of its rows, and the right one for each pair
// along K. Whichever way the weight lies, it takes the side that needs no transposition.
INLINE bool weight_is_left(const Problem& p) { return !p.w_turned; }

// Writes one tile for each term, from 16 lines of 32 values or, if `turned`, 32 lines of 16.
template <int FORMAT, int TERMS>
INLINE void pack_tile(const char* from, int64_t stride, bool turned, bool transposes, Floats* to) {
  for (int i = 0; i < 16; ++i) {
    if (FORMAT == BFLOAT16 && !turned) {
      to[i] = load<Floats>(from + i * stride);
      continue;
    }
    const char* line = from + (turned ? 2 * i : i) * stride;
    Floats pair[2] = {widen(FORMAT, line), widen(FORMAT, line + (turned ? stride : VL * size_of(FORMAT)))};
    if (!turned) unzip(pair[0], pair[1]);
    UNROLL for (int term = 0; term < TERMS; ++term) {
      const uint32_t rounding = term == 1 && TERMS == 2 ? 0x8000 : 0;
      Words top[2];
      UNROLL for (int j = 0; j < 2; ++j) top[j] = ((Words)pair[j] + rounding) & 0xffff0000u, pair[j] -= (Floats)top[j];
      to[16 * term + i] = (Floats)(top[0] >> 16 | top[1]);
    }
  }
  for (int term = 0; transposes && term < TERMS; ++term) {
    Floats square[VL];
    UNROLL for (int i = 0; i < VL; ++i) square[i] = to[16 * term + i];
    transpose(square);
    UNROLL for (int i = 0; i < VL; ++i) to[16 * term + i] = square[i];
  }
}

// Tiles of an operand, packed or where they lie.
struct Tiles {
  const char* data;
  int64_t stride, next_k, next_rows;  // bytes to a tile's next row, and to its neighbours
  int terms;

  Tiles from(int64_t row, int64_t k) const {
    return {data + row / 16 * next_rows + k / TILE_K * next_k, stride, next_k, next_rows, terms};
  }
};

INLINE Tiles packed_tiles(const float* at, int64_t depth, int terms) {
  return {(const char*)at, LINE, terms * TILE_BYTES, round_up(depth, TILE_K) / TILE_K * terms * TILE_BYTES, terms};
}

template <int FORMAT, int TERMS> static void pack_tiles(const Block b, bool turned, bool left, const Tiles to) {
  constexpr int SIZE = size_of(FORMAT);
  const int lines = turned ? TILE_K : 16, values = turned ? 16 : TILE_K;
  for (int64_t r = 0; r < b.rows; r += lines)
    for (int64_t i = 0; i < b.count; i += values) {
      const char* from = b.data + r * b.stride + i * SIZE;
      int64_t stride = b.stride;
      char edge[16 * TILE_K * SIZE];
      if (r + lines > b.rows || i + values > b.count) {
        memset(edge, 0, sizeof edge);
        for (int j = 0; j < lines && r + j < b.rows; ++j)
          memcpy(edge + j * values * SIZE, from + j * stride, std::min<int64_t>(values, b.count - i) * SIZE);
        from = edge, stride = values * SIZE;
      }
      Floats* tile = (Floats*)(turned ? to.from(i, r) : to.from(r, i)).data;
      turned ? pack_tile<FORMAT, TERMS>(from, stride, true, left, tile)
             : pack_tile<FORMAT, TERMS>(from, stride, false, !left, tile);
    }
}

static auto packer(int format, int terms) {
  if (format == FLOAT32) return terms == 2 ? pack_tiles<FLOAT32, 2> : pack_tiles<FLOAT32, 3>;
  return format == BFLOAT16 ? pack_tiles<BFLOAT16, 1> : pack_tiles<FLOAT16, 2>;
}

// Multiplies one or two tiles' rows of each side. `out[i][j]` is left's i-th against right's j-th.
template <bool TWO_LEFT, bool TWO_RIGHT>
static void multiply_tiles(TileRegisters& unit, Tiles a, Tiles b, int64_t depth, Fetcher& ahead, Floats (*out)[2][VL]) {
  unit.zero<0>(), unit.zero<1>(), unit.zero<2>(), unit.zero<3>();
  Fetcher fetcher = ahead;
  for (int64_t k = 0; k < depth; k += TILE_K, a.data += a.next_k, b.data += b.next_k) {
    for (int term = 0; term < a.terms * b.terms; ++term) {
      const char *left = a.data + term * TILE_BYTES, *right = b.data + term * TILE_BYTES;
      if (term < a.terms) unit.load<4>(left, a.stride);
      if (term < b.terms) unit.load<6>(right, b.stride);
      unit.add_products<0, 4, 6>();
      if (TWO_RIGHT && term < b.terms) unit.load<7>(right + b.next_rows, b.stride);
      if (TWO_RIGHT) unit.add_products<1, 4, 7>();
      if (TWO_LEFT && term < a.terms) unit.load<5>(left + a.next_rows, a.stride);
      if (TWO_LEFT) unit.add_products<2, 5, 6>();
      if (TWO_LEFT && TWO_RIGHT) unit.add_products<3, 5, 7>();
    }
    fetcher.fetch_share();
  }
  ahead = fetcher;
  unit.store<0>(out[0][0]);
  if (TWO_RIGHT) unit.store<1>(out[0][1]);
  if (TWO_LEFT) unit.store<2>(out[1][0]);
  if (TWO_LEFT && TWO_RIGHT) unit.store<3>(out[1][1]);
}

// Computes up to 32 by 32 sums, and writes them to `to` or adds them there.
static void amx_square(TileRegisters& unit, bool turns, Tiles x, Tiles w, int rows, int columns, int64_t depth,
                       Fetcher& ahead, bool adds, float* to, int64_t stride) {
  const bool two_left = (turns ? columns : rows) > 16, two_right = (turns ? rows : columns) > 16;
  const auto multiply = two_left ? (two_right ? multiply_tiles<true, true> : multiply_tiles<true, false>)
                                 : (two_right ? multiply_tiles<false, true> : multiply_tiles<false, false>);
  Floats out[2][2][VL];
  multiply(unit, turns ? w : x, turns ? x : w, depth, ahead, out);
  for (int i = 0; i <= (rows > 16); ++i)
    for (int j = 0; j <= (columns > 16); ++j) {
      Floats square[VL];
      UNROLL for (int r = 0; r < VL; ++r) square[r] = (turns ? out[j][i] : out[i][j])[r];
      if (turns) transpose(square);
      float* at = to + 16 * (i * stride + j);
      UNROLL for (int r = 0; r < VL; ++r, at += stride)
        if (16 * i + r < rows) store(at, adds ? square[r] + load<Floats>(at) : square[r]);
    }
}

// How a problem is cut into tasks. If all of K fits, a thread packs its rows of x only once.
struct AmxCut {
  int64_t step, span, tallest;  // values of K in each move into the sums, and in each packing of x

  explicit AmxCut(const Problem& p) : step(AMX_K / terms_of(p) / TILE_K * TILE_K) {
    const int64_t bytes = 2 * terms_of(p, p.plan.x_format), whole = round_up(p.k, TILE_K);
    const int64_t fitting = AMX_X_BYTES / (bytes * whole) / 32 * 32;
    span = fitting >= std::min<int64_t>(p.m, 128) ? whole : step;
    tallest = span == whole ? std::min<int64_t>(fitting, 512) : 256;
  }
  int64_t widest(const Problem& p, int64_t rows) const {
    return span >= p.k && (p.k <= step || rows > 64) ? AMX_BLOCK : std::clamp<int64_t>(AMX_SUM_BYTES / 4 / rows / 32 * 32, AMX_BLOCK, 1024);
  }
  int64_t x_floats(const Problem& p, int64_t rows) const { return round_up(rows, 16) * span * terms_of(p, p.plan.x_format) / 2; }
  int64_t scratch(const Problem& p, int64_t rows, int64_t columns) const {
    const int64_t for_weight = std::max(AMX_BLOCK * AMX_K / 2, PANEL_SCRATCH * (terms_of(p) > 1));
    return x_floats(p, rows) + rows * (round_up(columns, 32) + 16) + for_weight;
  }
};

static bool any_nan(const float* sums, int64_t stride, int rows, int64_t columns) {
  Ints found = {};
  for (int r = 0; r < rows; ++r)
    for (int64_t i = 0; i < columns; i += VL) found |= load<Floats>(sums + r * stride + i) != load<Floats>(sums + r * stride + i);
  return std::any_of(&found[0], &found[0] + VL, [](int lane) { return lane; });
}

static void amx_task(const Problem& p, const AmxCut& cut, int64_t m0, int rows, int64_t n0, int64_t n1,
                     float* scratch, bool packed) {
  const int format = p.plan.x_format, x_terms = terms_of(p, format), w_terms = terms_of(p, W);
  const bool left = weight_is_left(p);
  const int64_t stride = round_up(n1 - n0, 32) + 16, squares = (rows + 31) / 32;
  float *sums = scratch + cut.x_floats(p, rows), *room = sums + rows * stride;
  const Tiles x = packed_tiles(scratch, cut.span, x_terms);
  const int64_t block = p.w_turned ? AMX_BLOCK : 32;
  auto w_at = [&](int64_t n, int64_t k0) {
    return Block(p.w, W_SIZE, p.w_stride, p.w_turned, n, std::min(block, p.n - n), k0, std::min(cut.step, p.k - k0));
  };
  TileRegisters unit;
  for (int64_t start = 0; start < p.k; start += cut.span) {
    const int64_t stop = std::min(start + cut.span, p.k);
    if (!packed || cut.span < p.k)
      packer(format, x_terms)({p.x, size_of(format), p.x_stride, p.x_turned, m0, rows, start, stop - start}, p.x_turned, !left, x);
    for (int64_t n = n0; n < n1; n += block)
      for (int64_t k0 = start; k0 < stop; k0 += cut.step) {
        const int64_t columns = std::min(block, n1 - n), depth = std::min(cut.step, stop - k0);
        const Block here(p.w, W_SIZE, p.w_stride, p.w_turned, n, columns, k0, depth);
        Tiles w = packed_tiles(room, depth, w_terms);
        if (W == BFLOAT16 && left && columns % 16 == 0 && depth % TILE_K == 0)
          w = {here.data, p.w_stride, LINE, 16 * p.w_stride, 1};
        else
          packer(W, w_terms)(here, p.w_turned, left, w);
        const int64_t shares = (columns + 31) / 32 * squares * ((depth + TILE_K - 1) / TILE_K);
        Fetcher ahead;
        if (k0 + depth < stop) ahead = w_at(n, k0 + depth).fetcher(W_SIZE, shares);
        else if (n + block < (stop < p.k ? n1 : p.n)) ahead = w_at(n + block, start).fetcher(W_SIZE, shares);
        else if (stop < p.k) ahead = w_at(n0, stop).fetcher(W_SIZE, shares);
        if (p.plan.adds && n + block >= n1 && k0 + depth == p.k)
          ahead = {p.out + (m0 * p.n + n0) * 4, rows, (n1 - n0) * 4, p.n * 4, shares};
        if (rows <= 16) ahead = {};  // so little arithmetic does better with the hardware's prefetcher alone
        for (int64_t c = 0; c < columns; c += 32)
          for (int r = 0; r < rows; r += 32)
            amx_square(unit, left, x.from(r, k0 - start), w.from(c, 0), rows - r, columns - c, depth, ahead, k0 > 0,
                       sums + r * stride + n - n0 + c, stride);
      }
  }
  // An infinity has no terms, and makes NaN of a term that is 0. Plain arithmetic gets those right.
  if (terms_of(p) > 1 && any_nan(sums, stride, rows, n1 - n0)) return panel_task(p, m0, rows, n0, n1, room);
  finish(p, sums, stride, m0, rows, n0, n1 - n0);
}

INLINE bool suits_amx(const Problem& p) {
  if (W != BFLOAT16 && p.plan.x_format != BFLOAT16) return false;
  if (p.plan.invariant) return terms_of(p) == 1 && amx_is_allowed();
  return p.m >= (terms_of(p) == 1 ? 8 : 24) && p.n >= 16 && amx_is_allowed();
}
#endif
