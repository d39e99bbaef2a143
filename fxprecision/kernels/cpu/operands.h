// What the three main loops share: a problem, reading its operands, and finishing its sums.

constexpr int W = WEIGHT_FORMAT, W_SIZE = size_of(W);
constexpr int LINE = 64;  // bytes in a cache line
constexpr int PAIR = 2 * VL * PER_LANE;  // K advances two vectors at a time

constexpr Step ADD_COLUMN{ADD, COLUMN, 0};

struct Problem {
  const Plan& plan;
  const char *x, *w, *bias;
  const float* per_token;
  char* out;
  int out_format;
  int64_t m, n, k, x_stride, w_stride;  // strides in bytes
  bool x_turned, w_turned;  // the operand is stored as [K, rows], as in a backward pass
};

#if PER_LANE == 2
INLINE Floats add_products(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#elif defined(__FMA__)
INLINE Floats add_products(Floats sum, Floats a, Floats b) {  // in place, or GCC shuffles and spills
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
INLINE Floats add_products(Floats sum, Floats a, Floats b) { return sum + a * b; }
#endif

// A bf16 pair splits into even and odd elements with one instruction each, so for bf16 weights
// both operands use that order along K.
INLINE void load_pair(int format, const char* from, Floats& a, Floats& b) {
  if (PER_LANE == 2) {
    a = load<Floats>(from), b = load<Floats>(from + sizeof a);
    return;
  }
  if (W == BFLOAT16 && format == BFLOAT16) {
    Words words = load<Words>(from);
    a = (Floats)(words << 16), b = (Floats)(words & 0xffff0000u);
    return;
  }
  a = widen(format, from), b = widen(format, from + VL * size_of(format));
  if (W == BFLOAT16) unzip(a, b);
}

// One of the weight's two vectors from `load_pair`. With 16 registers none is left for the mask,
// or to keep the words between the two.
INLINE Floats load_half(const char* from, int half) {
  Floats pair[2];
#if defined(__AVX2__) && !defined(__AVX512F__)
  static const Words HIGH = Words{} + 0xffff0000u;
  const auto& words = *(const char(*)[sizeof(Words)])from;
  if (W == BFLOAT16) {
    if (half) asm("vmovdqu %1, %0; vpand %2, %0, %0" : "=&x"(pair[0]) : "m"(words), "m"(HIGH));
    else asm("vmovdqu %1, %0; vpslld $16, %0, %0" : "=x"(pair[0]) : "m"(words));
    return pair[0];
  }
#endif
  load_pair(W, from, pair[0], pair[1]);
  return pair[half];
}

static void __attribute__((noinline))
load_last_pair(int format, const char* from, int64_t count, Floats* pair) {
  char padded[2 * sizeof(Floats)] = {};
  memcpy(padded, from, count * size_of(format));
  load_pair(format, padded, pair[0], pair[1]);
}

// Loads `rows` rows of x from column k0 on, `depth` values each, zero-padded to whole pairs.
static void pack_x(const Problem& p, int64_t m0, int rows, int64_t k0, int64_t depth, float* to,
                   int64_t stride) {
  const int format = p.plan.x_format, size = size_of(format);
  for (int r = 0; r < rows; ++r, to += stride) {
    const char* from = p.x + (m0 + r) * p.x_stride + k0 * size;
    int64_t k = 0;
    for (; k + PAIR <= depth; k += PAIR) {
      Floats* pair = (Floats*)(to + k / PER_LANE);
      if (m0 + r + 4 < p.m) __builtin_prefetch(from + k * size + 4 * p.x_stride, 0, 2);
      load_pair(format, from + k * size, pair[0], pair[1]);
    }
    if (k < depth) load_last_pair(format, from + k * size, depth - k, (Floats*)(to + k / PER_LANE));
  }
}

// Which of a pair's values `load_pair` puts at `position`.
constexpr int unzipped(int position) { return W == BFLOAT16 ? position % VL * 2 + position / VL : position; }

// As `pack_x`, from x stored as [K, M]. It may fill rows up to the next multiple of VL.
static void pack_turned_x(const Problem& p, int64_t m0, int rows, int64_t k0, int64_t depth, float* to,
                          int64_t stride) {
  const int format = p.plan.x_format, size = size_of(format);
  for (int64_t k = 0; k < round_up(depth, PAIR); k += VL)
    for (int r = 0; r < rows; r += VL) {
      Floats block[VL];
      UNROLL for (int i = 0; i < VL; ++i) {
        const int64_t at = k / PAIR * PAIR + unzipped(k % PAIR + i);
        const char* from = p.x + (k0 + at) * p.x_stride + (m0 + r) * size;
        if (at + PAIR < depth) __builtin_prefetch(from + PAIR * p.x_stride, 0, 2);
        block[i] = at < depth ? widen_some(format, from, rows - r) : Floats{};
      }
      transpose(block);
      UNROLL for (int i = 0; i < VL; ++i) store(to + (r + i) * stride + k, block[i]);
    }
}

static void finish(const Problem& p, float* sums, int64_t stride, int64_t m0, int rows, int64_t n0,
                   int columns) {
  const char* bias = p.bias ? p.bias + n0 * size_of(p.plan.bias_format) : nullptr;
  for (int r = 0; r < rows; ++r, sums += stride) {
    char* to = p.out + ((m0 + r) * p.n + n0) * size_of(p.out_format);
    if (p.plan.steps.count)
      run_steps(p.plan.steps, sums, columns, {bias, p.plan.bias_format, p.per_token ? p.per_token[m0 + r] : 0});
    if (p.plan.adds) run_steps({1, &ADD_COLUMN}, sums, columns, {to, FLOAT32, 0});
    if (to != (char*)sums) store_row(p.out_format, to, sums, columns);
  }
}
