// What the main loops share: a problem, reading its operands, and finishing its sums.

constexpr int W = WEIGHT_FORMAT, W_SIZE = size_of(W);
constexpr int LINE = 64;  // bytes in a cache line
constexpr int PAIR = 2 * VL * PER_LANE;  // values in two vectors

struct Problem {
  const Plan& plan;
  const char *x, *w, *bias;
  const float* per_token;
  char* out;
  int out_format;
  int64_t m, n, k, x_stride, w_stride;  // strides in bytes
  bool x_turned, w_turned;  // the operand is stored as [K, rows], as in a backward pass
};

#if PER_LANE == 2 && defined(__AVX512BF16__)
INLINE Floats add_products(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#elif PER_LANE == 2  // what that instruction does, for tests on other processors
INLINE Floats add_products(Floats sum, Floats a, Floats b) {
  sum += (Floats)((Words)a & 0xffff0000u) * (Floats)((Words)b & 0xffff0000u);
  return sum + (Floats)((Words)a << 16) * (Floats)((Words)b << 16);
}
#elif defined(__FMA__) && !defined(VECTOR_LANES)
INLINE Floats add_products(Floats sum, Floats a, Floats b) {  // in place, or GCC shuffles and spills
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
INLINE Floats add_products(Floats sum, Floats a, Floats b) { return sum + a * b; }
#endif

// One vector of an operand as `add_products` takes it. Values past `count` are zeros.
INLINE Floats load_lanes(int format, const char* from, int64_t count = PAIR) {
  if (PER_LANE == 1) return widen_some(format, from, count);
  if (count >= 2 * VL) return load<Floats>(from);
  Floats padded = {};
  memcpy(&padded, from, count * 2);
  return padded;
}

// Prefetches a block of rows in equal shares, so that memory and arithmetic overlap.
class Fetcher {
 public:
  Fetcher() = default;
  Fetcher(const char* first, int64_t rows, int64_t bytes, int64_t stride, int64_t shares)
      : row_(first), rows_(rows), bytes_(bytes), stride_(stride),
        lines_((rows * ((bytes + LINE - 1) / LINE + (((intptr_t)first | stride) % LINE != 0)) + shares - 1) / shares) {}

  inline __attribute__((always_inline)) void fetch_share() {
    for (int64_t left = lines_ * LINE; left > 0 && rows_ > 0;) {
      const int64_t end = (intptr_t)row_ % LINE + bytes_, stop = std::min(end, at_ + left);
      const char* first = row_ - (intptr_t)row_ % LINE;
      int64_t at = at_;
      for (; at < stop; at += LINE) __builtin_prefetch(first + at, 0, 2);
      left -= at - at_, at_ = at;
      if (at >= end) row_ += stride_, --rows_, at_ = 0;
    }
  }

 private:
  const char* row_ = nullptr;
  int64_t rows_ = 0, bytes_ = 0, stride_ = 0, lines_ = 0, at_ = 0;
};

static void finish(const Problem& p, float* sums, int64_t stride, int64_t m0, int rows, int64_t n0,
                   int columns) {
  const char* bias = p.bias ? p.bias + n0 * size_of(p.plan.bias_format) : nullptr;
  for (int r = 0; r < rows; ++r, sums += stride) {
    char* to = p.out + ((m0 + r) * p.n + n0) * size_of(p.out_format);
    if (p.plan.steps.count)
      run_steps(p.plan.steps, sums, columns, {bias, p.plan.bias_format, p.per_token ? p.per_token[m0 + r] : 0});
    if (!p.plan.adds) {
      store_row(p.out_format, to, sums, columns);
      continue;
    }
    float* total = (float*)to;
    int i = 0;
    for (; i + VL <= columns; i += VL) store(total + i, load<Floats>(total + i) + load<Floats>(sums + i));
    for (; i < columns; ++i) total[i] += sums[i];
  }
}
