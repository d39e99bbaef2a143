// What the instructions of Intel's matrix unit do, for amx.h on a processor without one.
static bool amx_is_allowed() { return true; }

struct TileRegisters {
  Floats tiles[8][16];
  template <int T> void zero() { std::fill_n(tiles[T], 16, Floats{}); }
  template <int T> void load(const char* from, int64_t stride) {
    for (int r = 0; r < 16; ++r) memcpy(&tiles[T][r], from + r * stride, LINE);
  }
  template <int T> void store(Floats* to) { std::copy_n(tiles[T], 16, to); }
  template <int C, int A, int B> void add_products() {
    for (int r = 0; r < 16; ++r) {
      Floats even = {}, odd = {};
      for (int k = 0; k < 16; ++k) {
        const Words a = ((Words)tiles[A][r])[k] + Words{}, b = (Words)tiles[B][k];
        even += (Floats)(a << 16) * (Floats)(b << 16);
        odd += (Floats)(a & 0xffff0000u) * (Floats)(b & 0xffff0000u);
      }
      tiles[C][r] += even + odd;
    }
  }
};
