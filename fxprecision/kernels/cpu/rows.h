// Sums, softmax and norms whose result depends neither on the order of their terms nor on zeros
// among them. The terms are rounded to one grid, far finer than fp32's, and added as integers.
// body/fusable.py takes the same steps, so nothing here may become an FMA.

typedef double Doubles __attribute__((vector_size(8 * VL), aligned(4 * VL)));
typedef int64_t Wholes __attribute__((vector_size(8 * VL)));

// The grid is this many bits below the largest term. It leaves room for 2^21 terms.
constexpr int GRID_BITS = 40;

INLINE int grid_bits(int64_t n) { return std::min(GRID_BITS, __builtin_clzll(n | 1) - 2); }

// The integers nearest to v * scale. After this addition they are a double's lowest bits.
INLINE void add_on_grid(Wholes& total, Floats v, const Doubles& scale) {
  const Doubles shift = Doubles{} + 0x1.8p52;
  total += (Wholes)(__builtin_convertvector(v, Doubles) * scale + shift) - (Wholes)shift;
}

template <class V> INLINE auto add_lanes(const V& lanes) {
  auto total = lanes[0];
  for (int i = 1; i < VL; ++i) total += lanes[i];
  return total;
}

// Adds the vectors term(0) to term(count - 1), and divides. With ACROSS it also adds the lanes.
template <bool ACROSS, class Term> INLINE Floats order_free_sum(int64_t count, int bits, double divisor, Term term) {
  Ints tops = {};
  Floats plain = {};  // it is used only where a term is not finite
  for (int64_t i = 0; i < count; ++i) {
    const Floats v = term(i);
    const Ints size = (Ints)v & INT32_MAX;
    tops = size > tops ? size : tops, plain += v;
  }
  if (ACROSS) tops = Ints{} + *std::max_element(&tops[0], &tops[0] + VL), plain = splat(add_lanes(plain));
  const Doubles scale = (Doubles)((1023 + 127 + bits - __builtin_convertvector(tops >> 23, Wholes)) << 52);
  Wholes total = {};
  for (int64_t i = 0; i < count; ++i) add_on_grid(total, term(i), scale);
  if (ACROSS) total = Wholes{} + add_lanes(total);
  const Floats exact = __builtin_convertvector(__builtin_convertvector(total, Doubles) / (scale * divisor), Floats);
  return tops >= 0x7f800000 ? plain : exact;
}

// The mean of term(vector) over a row of `n` values, whose buffer is padded to whole vectors.
template <class Term> INLINE float row_mean(const float* row, int64_t n, Term term) {
  Ints lane;
  for (int i = 0; i < VL; ++i) lane[i] = i;
  return order_free_sum<true>((n + VL - 1) / VL, grid_bits(n), n, [&](int64_t i) {
    return lane < int(std::min<int64_t>(VL, n - i * VL)) ? term(load<Floats>(row + i * VL)) : Floats{};
  })[0];
}

INLINE void put_values(float* to, Floats v) { store(to, v); }
INLINE void put_values(double* to, Floats v) {
#if defined(__AVX512DQ__)  // GCC would take the wide vector through the stack
  store(to, _mm512_cvtps_pd(_mm512_castps512_ps256(v))), store(to + 8, _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1)));
#else
  *(Doubles*)to = __builtin_convertvector(v, Doubles);
#endif
}

template <class Value> INLINE void load_row(const char* from, int64_t n, Value* row) {
  for (int64_t i = 0; i < n; i += VL) put_values(row + i, widen_some(W, from + i * W_SIZE, n - i));
}

// Turns a padded row into exp(row - its maximum), and returns the sum. A row of -inf gives zeros.
static float exponentiate(float* row, int64_t n) {
  const float top = reduce(row, n, -INFINITY, [](Floats a, Floats b) { return a > b ? a : b; });
  const float shift = top == -INFINITY ? 0 : top;
  const Doubles scale = Doubles{} + std::ldexp(1.0, grid_bits(n));
  Wholes total = {};
  Floats plain = {};
  map(row, n, [&](Floats v, int64_t) {
    const Floats weight = exp_of<false>(v - shift);
    add_on_grid(total, weight, scale), plain += weight;
    return weight;
  });
  return std::isnan(add_lanes(plain)) ? NAN : add_lanes(total) / scale[0];
}

// LayerNorm or, if not `centres`, RMSNorm, in place. Writes the mean and 1 / deviation to `stats`.
static void normalize(float* row, int64_t n, bool centres, float eps, const float* weight, const float* bias, float* stats) {
  const float mean = centres ? row_mean(row, n, [](Floats v) { return v; }) : 0;
  const float variance = row_mean(row, n, [=](Floats v) { return (v - mean) * (v - mean); });
  const float inverse = 1 / std::sqrt(double(variance) + eps);
  map(row, n, [=](Floats v, int64_t i) {
    const Floats by = weight ? widen_some(FLOAT32, (const char*)(weight + i), n - i) : splat(1);
    return bias ? rounded_product((v - mean) * inverse, by) + widen_some(FLOAT32, (const char*)(bias + i), n - i)
                : (v - mean) * inverse * by;
  });
  stats[0] = mean, stats[1] = inverse;
}
