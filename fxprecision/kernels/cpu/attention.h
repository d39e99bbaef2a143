// Attention for prefill and decoding alike. A query's scores are all computed before its softmax,
// and both matmuls are ordered, so its result depends only on the keys that it can see.

// A [batch, head, position, last] tensor whose last axis is contiguous. Strides count values.
struct Heads {
  char* data;
  int64_t batch, head, position;

  char* at(int64_t b, int64_t h, int64_t i, int size) const { return data + (b * batch + h * head + i * position) * size; }
};

enum MaskKind { NO_MASK, CAUSAL, BOOLEAN, ADDED };  // ADDED + f is a bias in the format f

struct AttentionCall {
  Heads q, k, v, mask, out;
  int64_t batch, key_heads, group, queries, keys, depth, value_depth, mask_kind, threads;
  double scale;
};

// What one query's mask adds to its scores.
struct Bias {
  const char* row;
  int kind;
  int64_t first, stop;  // the keys outside these have no share

  Bias() = default;
  Bias(const AttentionCall& c, int64_t b, int64_t h, int64_t i)
      : row(c.mask.at(b, h, i, c.mask_kind >= ADDED ? size_of(c.mask_kind - ADDED) : 1)), kind(c.mask_kind), first(0),
        stop(kind == CAUSAL ? std::min(i + 1, c.keys) : c.keys) {
    if (kind < BOOLEAN) return;
    // Models mask with their dtype's lowest number. A row of nothing else weighs all keys, as in torch.
    auto hidden = [&](int64_t j) {
      const Floats bias = at(j);
      for (int lane = 0; lane < VL; ++lane)
        if (!(bias[lane] < -1e30f)) return false;
      return true;
    };
    int64_t start = 0, end = round_up(stop, VL);
    while (start < stop && hidden(start)) start += VL;
    if (start >= stop) return;
    while (hidden(end - VL)) end -= VL;
    first = start, stop = std::min(stop, end);
  }

  // For the keys from j on, which is a multiple of VL.
  inline __attribute__((always_inline)) Floats at(int64_t j) const {
    typedef int8_t Flags __attribute__((vector_size(VL)));
    const int count = std::clamp<int64_t>(stop - j, 0, VL);
    Ints seen;
    for (int lane = 0; lane < VL; ++lane) seen[lane] = lane;
    seen = seen < count;
    Floats bias = {};
    if (kind == BOOLEAN) {
      Flags flags = {};
      count == VL ? memcpy(&flags, row + j, VL) : memcpy(&flags, row + j, count);
      seen = __builtin_convertvector(flags, Ints);
    } else if (kind >= ADDED) {
      bias = widen_some(kind - ADDED, row + j * size_of(kind - ADDED), count);
    }
    return seen ? bias : splat(-INFINITY);
  }
};

// One long chain of fp32 additions would be less exact than an fp32 result needs.
typedef std::conditional_t<W == FLOAT32, double, float> Score;

constexpr float MASKED = -1e4f;  // as in kernels/body/reference.py

INLINE int64_t attention_row_scratch(const AttentionCall& c) {  // floats
  return 2 * (sum_stride(c.depth) + sum_stride(c.keys) + sum_stride(c.value_depth));
}

// Serves `rows` rows that read one head of keys. A row is a query position and a head of its group.
static void attend(const AttentionCall& c, int64_t b, int64_t key_head, int64_t first_row, int rows, float* scratch) {
  Score* queries = (Score*)(scratch + ORDERED_PANEL);
  double *mixed = (double*)queries + rows * sum_stride(c.depth), *shares = mixed + rows * sum_stride(c.value_depth);
  auto place = [&](const Heads& of, int r) {
    return of.at(b, key_head * c.group + (first_row + r) % c.group, (first_row + r) / c.group, W_SIZE);
  };
  Bias biases[MOST_ROWS];
  float totals[MOST_ROWS];
  int64_t first = c.keys, stop = 0;
  for (int r = 0; r < rows; ++r) {
    biases[r] = Bias(c, b, key_head * c.group + (first_row + r) % c.group, (first_row + r) / c.group);
    first = std::min(first, biases[r].first), stop = std::max(stop, biases[r].stop);
    load_row(place(c.q, r), c.depth, queries + r * sum_stride(c.depth));
  }
  const int64_t n = stop - first, stride = sum_stride(n);
  const Factor keys{c.k.at(b, key_head, first, W_SIZE), c.k.position * W_SIZE, n, c.depth, false};
  // A row of `shares` first holds the scores, then their exponentials as floats, and then those as doubles.
  multiply_in_order(queries, sum_stride(c.depth), rows, keys, (Score*)shares, stride * sizeof(double) / sizeof(Score), (Score*)scratch);
  for (int r = 0; r < rows; ++r) {
    float* row = (float*)(shares + r * stride);
    for (int64_t j = 0; j < n; j += VL) {
      const Floats bias = biases[r].at(first + j), product = narrowed((const Score*)row + j);
      const Floats finite = product - product == 0 ? product : Floats{};
      store(row + j, add_products(bias, bias <= MASKED ? finite : product, splat(c.scale)));
    }
    totals[r] = exponentiate(row, n);
    for (int64_t j = round_up(n, VL) - VL; j >= 0; j -= VL) put_values((double*)row + j, narrowed(row + j));
  }
  const Factor values{c.v.at(b, key_head, first, W_SIZE), c.v.position * W_SIZE, c.value_depth, n, true};
  sum_over_keys(shares, stride, rows, values, mixed, (double*)scratch);
  for (int r = 0; r < rows; ++r) {
    double* row = mixed + r * sum_stride(c.value_depth);
    const float total = totals[r] == 0 ? 1 : totals[r];  // a query that sees no key gives zeros
    for (int64_t j = 0; j < c.value_depth; j += VL) store((float*)row + j, narrowed(row + j) / total);
    store_row(W, place(c.out, r), (float*)row, c.value_depth);
  }
}
