// Attention for prefill and decoding alike. A query's scores are all computed before its softmax,
// and both matmuls are ordered, so its result depends only on the keys that it can see.

#include <numeric>

// A [batch, head, position, last] tensor whose last axis is contiguous. Strides count values.
struct Heads {
  char* data;
  int64_t batch, head, position;

  char* at(int64_t b, int64_t h, int64_t i, int size) const { return data + (b * batch + h * head + i * position) * size; }
};

enum MaskKind { NO_MASK, CAUSAL, SPANS, BOOLEAN, ADDED };  // ADDED + f is a bias in the format f

struct AttentionCall {
  Heads q, k, v, mask, out;
  float* stats;  // [batch, head, position], or null
  int64_t batch, key_heads, group, queries, keys, depth, value_depth, mask_kind, threads;
  double scale;
};

// Where one sequence's keys lie, if k and v are [page, head, position in it, last].
struct PageTable {
  const int32_t* pages = nullptr;
  int64_t size = 0;

  // The keys or values from `first` on, as [n, k] or `turned`.
  Factor factor(const Heads& of, int64_t b, int64_t head, int64_t first, int64_t n, int64_t k, bool turned) const {
    return {of.at(b, head, pages ? 0 : first, W_SIZE), of.position * W_SIZE, n, k, turned, pages, size, of.batch * W_SIZE, first};
  }
};

// What one query's mask adds to its scores.
struct Bias {
  const char* row;
  int kind;
  int64_t first, stop;  // the keys outside these have no share
  int64_t begins = 0;   // nor have those before this one. `first` is a multiple of VL

  Bias() = default;
  Bias(const AttentionCall& c, int64_t b, int64_t h, int64_t i)
      : row(c.mask.at(b, h, i, c.mask_kind >= ADDED ? size_of(c.mask_kind - ADDED) : c.mask_kind == SPANS ? 4 : 1)),
        kind(c.mask_kind), first(0), stop(kind == CAUSAL ? std::min(i + 1, c.keys) : c.keys) {
    if (kind == SPANS) {
      begins = std::max(0, load<int32_t>(row)), stop = std::min<int64_t>(stop, load<int32_t>(row + 4));
      if (begins >= stop) begins = stop = 1;  // one key, which is hidden
      first = std::min(begins, stop - 1) / VL * VL;
    }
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
    seen = (seen < count) & (seen >= int(begins - j));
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

INLINE int64_t attention_panel(const AttentionCall& c) {  // floats, also enough for the matrix unit's tiles
  return std::max<int64_t>(ORDERED_PANEL, (MOST_ROWS + 64) * round_up(c.depth, 32) / 2);
}

// Writes the products of some queries with the keys. `row(r)` says where the r-th query lies.
template <class Row> static void score(int rows, Row row, const Factor& keys, Score* queries, Score* to, int64_t stride, float* panel) {
#ifdef HAS_AMX
  if (W == BFLOAT16 && amx_is_allowed()) {
    for (int r = 0; r < rows; ++r) memcpy((char*)queries + 2 * r * keys.k, row(r), 2 * keys.k);
    const Tiles packed = packed_tiles(panel, keys.k, 1), x = packed.from(32, 0);
    pack_tiles<BFLOAT16, 1>({(char*)queries, 2, 2 * keys.k, false, 0, rows, 0, keys.k}, false, false, x);
    char* spare = (char*)panel + (MOST_ROWS + 32) * round_up(keys.k, 32) * 2;
    TileRegisters unit;
    Fetcher none;
    for (int64_t j = 0; j < keys.n; j += 32) {
      const Block block = keys.block(j, std::min<int64_t>(32, keys.n - j), 0, keys.k, spare);
      Tiles w{block.data, block.stride, LINE, 16 * block.stride, 1};  // whole tiles are read in place
      if (block.rows % 16 || keys.k % TILE_K) pack_tiles<BFLOAT16, 1>(block, false, true, w = packed);
      for (int r = 0; r < rows; r += 32)
        amx_square(unit, true, x.from(r, 0), w, rows - r, block.rows, keys.k, none, false, (float*)to + r * stride + j, stride);
    }
    return;
  }
#endif
  for (int r = 0; r < rows; ++r) load_row(row(r), keys.k, queries + r * sum_stride(keys.k));
  multiply_in_order(queries, sum_stride(keys.k), rows, keys, to, stride, (Score*)panel);
}

// Serves `rows` rows that read one head of keys. A row is a query position and a head of its group.
static void attend(const AttentionCall& c, int64_t b, int64_t key_head, int64_t first_row, int rows, float* scratch,
                   const PageTable table = {}) {
  Score* queries = (Score*)(scratch + attention_panel(c));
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
  }
  const int64_t n = stop - first, stride = sum_stride(n);
  const Factor keys = table.factor(c.k, b, key_head, first, n, c.depth, false);
  // A row of `shares` first holds the scores, as floats, and then their exponentials as doubles.
  score(rows, [&](int r) { return place(c.q, r); }, keys, queries, (Score*)shares, stride * sizeof(double) / sizeof(Score), scratch);
  for (int r = 0; r < rows; ++r) {
    float* row = (float*)(shares + r * stride);
    const Bias own = biases[r];
    const Floats scale = splat(c.scale);
    Floats tops = splat(-INFINITY);
    for (int64_t j = 0; j < n; j += VL) {
      Floats product = narrowed((const Score*)row + j), bias = {};
      if (own.kind > CAUSAL || first + j + VL > own.stop) {
        bias = own.at(first + j);
        product = (bias <= MASKED) & (product - product != 0) ? Floats{} : product;
      }
      const Floats scores = add_products(bias, product, scale);
      store(row + j, scores), tops = scores > tops ? scores : tops;
    }
    float top = -INFINITY;
    for (int lane = 0; lane < VL; ++lane) top = std::max(top, tops[lane]);
    const float shift = top == -INFINITY ? 0 : top;
    Tile<double>::Vector total = {};
    for (int64_t j = round_up(n, VL) - VL; j >= 0; j -= VL) {
      put_values((double*)row + j, exp_of(narrowed(row + j) - shift));
      total += ((Tile<double>::Vector*)row)[2 * j / VL] + ((Tile<double>::Vector*)row)[2 * j / VL + 1];
    }
    totals[r] = std::accumulate(&total[0], &total[0] + VL / 2, 0.0);
    const int64_t head = (b * c.key_heads + key_head) * c.group + (first_row + r) % c.group;
    if (c.stats) c.stats[head * c.queries + (first_row + r) / c.group] = totals[r] == 0 ? 0 : shift + std::log(totals[r]);
  }
  const Factor values = table.factor(c.v, b, key_head, first, c.value_depth, n, true);
  sum_over_keys(shares, stride, rows, values, mixed, (double*)scratch);
  for (int r = 0; r < rows; ++r) {
    double* row = mixed + r * sum_stride(c.value_depth);
    const float total = totals[r] == 0 ? 1 : totals[r];  // a query that sees no key gives zeros
    for (int64_t j = 0; j < c.value_depth; j += VL) store((float*)row + j, narrowed(row + j) / total);
    store_row(W, place(c.out, r), (float*)row, c.value_depth);
  }
}
