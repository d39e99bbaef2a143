// Portable SIMD: loading the stored formats, rounding, and the functions that epilogues need.
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>
#if defined(__AVX__)
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

// Tests set VECTOR_LANES, so that any processor can run the tiles that are meant for AVX-512.
#if defined(VECTOR_LANES)
constexpr int VL = VECTOR_LANES;
#elif defined(__AVX512F__)
constexpr int VL = 16;
#elif defined(__AVX__)
constexpr int VL = 8;
#else
constexpr int VL = 4;
#endif
#if defined(__aarch64__)
constexpr bool MANY_REGISTERS = true;
#else
constexpr bool MANY_REGISTERS = VL == 16;
#endif

typedef float Floats __attribute__((vector_size(4 * VL)));
typedef int32_t Ints __attribute__((vector_size(4 * VL)));
typedef uint32_t Words __attribute__((vector_size(4 * VL)));
typedef uint16_t Halves __attribute__((vector_size(2 * VL)));
typedef uint16_t HalfPairs __attribute__((vector_size(4 * VL)));

enum Format { FLOAT32, BFLOAT16, FLOAT16 };
constexpr int size_of(int format) { return format == FLOAT32 ? 4 : 2; }

template <class V> INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class V> INLINE void store(void* to, V value) { memcpy(to, &value, sizeof value); }
INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats from_bfloat16(Halves h) {
#if defined(__AVX512F__)  // GCC would widen each half on its own
  return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)h) << 16);
#else
  return (Floats)(__builtin_convertvector(h, Words) << 16);
#endif
}

INLINE Halves to_bfloat16(Floats v) {
  Words bits = (Words)v, nearest = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest : Words{} + 0x7fc0, Halves);
}

INLINE Floats from_float16(Halves h) {
#if defined(__AVX512F__)
  return (Floats)_mm512_cvtph_ps((__m256i)h);
#elif defined(__F16C__) && !defined(VECTOR_LANES)
  return (Floats)_mm256_cvtph_ps((__m128i)h);
#else
  Words bits = __builtin_convertvector(h, Words), rest = bits & 0x7fff;
  Words tiny = (Words)(__builtin_convertvector((Ints)rest, Floats) * 0x1p-24f);
  Words normal = (rest << 13) + (rest >= 0x7c00 ? Words{} + (224u << 23) : Words{} + (112u << 23));
  return (Floats)((rest < 0x400 ? tiny : normal) | ((bits & 0x8000) << 16));
#endif
}

INLINE Halves to_float16(Floats v) {
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__) && !defined(VECTOR_LANES)
  return (Halves)_mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT);
#else
  Words rest = (Words)v & 0x7fffffff;
  Words tiny = (Words)((Floats)rest + 0.5f) - 0x3f000000;  // the sum's last place is 2^-24
  Words normal = (rest - (112u << 23) + 0xfff + ((rest >> 13) & 1)) >> 13;
  Words huge = rest > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  Words h = rest < (113u << 23) ? tiny : rest < (143u << 23) ? normal : huge;
  return __builtin_convertvector(h | (((Words)v >> 16) & 0x8000), Halves);
#endif
}

INLINE Floats widen(int format, const char* from) {
  if (format == FLOAT32) return load<Floats>(from);
  Halves h = load<Halves>(from);
  return format == BFLOAT16 ? from_bfloat16(h) : from_float16(h);
}

INLINE void narrow(int format, char* to, Floats v) {
  if (format == FLOAT32) return store(to, v);
  store(to, format == BFLOAT16 ? to_bfloat16(v) : to_float16(v));
}

// Lane i of the result is lane pick(i) of a followed by b.
template <int (*pick)(int), class V, int... I> INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, pick(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){pick(I)...});
#endif
}

template <int LANES, int UNIT, int SPAN, int HIGH> constexpr int zipped(int i) {
  const int unit = i % SPAN / UNIT;
  return unit % 2 * LANES + i / SPAN * SPAN + HIGH * SPAN / 2 + unit / 2 * UNIT + i % UNIT;
}

// Within each SPAN of lanes, takes UNITs from a and b in turn: the low halves to a, the high to b.
// It is one instruction each on AVX2 if SPAN is 128 bits, or if UNIT is.
template <int UNIT = 1, int SPAN = VL, class V> INLINE void zip(V& a, V& b) {
  constexpr int LANES = sizeof a / sizeof a[0];
  constexpr auto all = std::make_integer_sequence<int, LANES>{};
  const V low = shuffle<zipped<LANES, UNIT, SPAN, 0>>(a, b, all);
  b = shuffle<zipped<LANES, UNIT, SPAN, 1>>(a, b, all), a = low;
}

template <int UNIT, int ODD> constexpr int unzipped(int i) { return (i / UNIT * 2 + ODD) * UNIT + i % UNIT; }

// The even UNITs of both go to a, and the odd ones to b.
template <int UNIT = 1> INLINE void unzip(Floats& a, Floats& b) {
  constexpr auto all = std::make_integer_sequence<int, VL>{};
  const Floats even = shuffle<unzipped<UNIT, 0>>(a, b, all);
  b = shuffle<unzipped<UNIT, 1>>(a, b, all), a = even;
}

// Row i becomes column i: first within blocks of 4 by 4, then among those blocks.
INLINE void transpose(Floats (&rows)[VL]) {
  UNROLL for (int i = 0; i < VL; i += 4) {
    Floats* r = rows + i;
    zip<1, 4>(r[0], r[2]), zip<1, 4>(r[1], r[3]), zip<1, 4>(r[0], r[1]), zip<1, 4>(r[2], r[3]);
  }
  if constexpr (VL > 4)
    UNROLL for (int apart = VL / 2; apart >= 4; apart /= 2)
      UNROLL for (int i = 0; i < VL; ++i)
        if (!(i & apart)) zip<4>(rows[i], rows[i + apart]);
}

// In each 128 bits, lane i is the sum of those bits of the i-th argument.
INLINE Floats sum_fours(Floats a, Floats b, Floats c, Floats d) {
  zip<1, 4>(a, c), zip<1, 4>(b, d);
  a += c, b += d;
  zip<1, 4>(a, b);
  return a + b;
}

// Lane i of the result is the sum of rows[i]; the order of additions is the same for every i.
INLINE Floats sum_each(Floats (&rows)[VL]) {
  UNROLL for (int i = 0; i < VL; i += 4) rows[i] = sum_fours(rows[i], rows[i + 1], rows[i + 2], rows[i + 3]);
  if constexpr (VL > 4)
    UNROLL for (int apart = VL / 2; apart >= 4; apart /= 2)
      UNROLL for (int i = 0; i < apart; i += 4) {
        zip<4>(rows[i], rows[i + apart]);
        rows[i] += rows[i + apart];
      }
  return rows[0];
}

// A product that is rounded before anything is added to it. Only this 0 can join it in an FMA.
INLINE Floats rounded_product(Floats a, Floats b) { return a * b + 0.0f; }

// Within 2 units in the last place; results below the normal range become 0. Unless it CONTRACTS,
// its bits are the same in any compiler.
template <bool CONTRACTS = true> INLINE Floats exp_of(Floats x) {
  auto times = [](Floats a, Floats b) { return CONTRACTS ? a * b : rounded_product(a, b); };
  const float shift = 0x1.8p23f;
  Floats held = x < -88.0f ? splat(-88.0f) : x > 89.0f ? splat(89.0f) : x;
  Floats biased = times(held, splat(1.44269504f)) + shift, n = biased - shift;
  Floats r = (held - n * 0.693359375f) + times(n, splat(2.12194440e-4f));
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = times(series, r) + term;
  return series * (Floats)(((Words)biased + 127) << 23);
}

// A series near 0, where the exponential form cancels.
INLINE Floats tanh_of(Floats x) {
  Floats size = x < 0 ? -x : x, square = x * x, series = splat(21844.0f / 6081075);
  for (float term : {-1382.0f / 155925, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3})
    series = series * square + term;
  Floats far = 1.0f - 2.0f / (exp_of(2.0f * size) + 1.0f);
  return size < 0.4f ? x + x * square * series : x < 0 ? -far : far;
}
