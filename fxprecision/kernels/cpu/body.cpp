// The body's kernels but for its GEMMs, built once for each WEIGHT_FORMAT of their operands.
// Each entry takes one block of 64-bit words from body.py, and returns 0 if memory ran out.
#include <vector>
#include "vector.h"
#include "epilogue.h"
#include "threads.h"
#include "operands.h"
#include "panels.h"
#include "amx.h"
#include "rows.h"
#include "ordered.h"
#include "attention.h"
#include "scan.h"

// Calls work(index, scratch) for each of `count` items, which each read about `size` values.
template <class Work> static bool for_each(int64_t count, int64_t size, int threads, int64_t floats, Work work) {
  const int64_t batch = std::max<int64_t>(1, (1 << 14) / (size + 16));
  return share((count + batch - 1) / batch, threads, floats + VL, [&](int64_t task, int64_t, float* scratch) {
    for (int64_t i = task * batch; i < std::min(count, (task + 1) * batch); ++i) work(i, scratch);
  });
}

// Sums x [outer, n, inner] over n.
struct SumCall {
  const char* x;
  char* out;
  int64_t outer, n, inner, divisor, out_format, threads;
};

extern "C" int fxprecision_sum(const void* words) {
  const SumCall c = load<SumCall>(words);
  const int64_t across = (c.inner + VL - 1) / VL;
  return for_each(c.outer * across, c.inner == 1 ? c.n : c.n * VL, c.threads, 0, [&](int64_t i, float* result) {
    const int64_t row = i / across, column = i % across * VL;
    const char* x = c.x + (row * c.n * c.inner + column) * W_SIZE;
    auto along = [&](int64_t j) { return widen_some(W, x + j * VL * W_SIZE, c.n - j * VL); };
    auto down = [&](int64_t j) { return widen_some(W, x + j * c.inner * W_SIZE, c.inner - column); };
    store(result, c.inner == 1 ? order_free_sum<true>((c.n + VL - 1) / VL, grid_bits(c.n), c.divisor, along)
                               : order_free_sum<false>(c.n, grid_bits(c.n), c.divisor, down));
    char* to = c.out + (row * c.inner + column) * size_of(c.out_format);
    store_row(c.out_format, to, result, std::min<int64_t>(VL, c.inner - column));
  });
}

// The softmax of each row of x [m, n]. If it is `safe`, a row of -inf gives zeros, not NaN.
struct SoftmaxCall {
  const char* x;
  char* out;
  int64_t m, n, safe, out_format, threads;
};

extern "C" int fxprecision_softmax(const void* words) {
  const SoftmaxCall c = load<SoftmaxCall>(words);
  return for_each(c.m, c.n, c.threads, c.n, [&](int64_t r, float* row) {
    load_row(c.x + r * c.n * W_SIZE, c.n, row);
    const float total = exponentiate(row, c.n), by = c.safe && total == 0 ? 1 : total;
    map(row, c.n, [=](Floats v, int64_t) { return v / by; });
    store_row(c.out_format, c.out + r * c.n * size_of(c.out_format), row, c.n);
  });
}

// The norm of each row of x [m, n], with `stats` as [m, 2].
struct NormCall {
  const char* x;
  const float *weight, *bias;
  char* out;
  float* stats;
  int64_t m, n, centres, threads;
  double eps;
};

extern "C" int fxprecision_norm(const void* words) {
  const NormCall c = load<NormCall>(words);
  return for_each(c.m, c.n, c.threads, c.n, [&](int64_t r, float* row) {
    load_row(c.x + r * c.n * W_SIZE, c.n, row);
    normalize(row, c.n, c.centres, c.eps, c.weight, c.bias, c.stats + 2 * r);
    store_row(W, c.out + r * c.n * W_SIZE, row, c.n);
  });
}

// Any function of a 16-bit value, from a table of all its results. x is [m, n], with any row stride.
struct LookupCall {
  const uint16_t *x, *table;
  uint16_t* out;
  int64_t m, n, stride, threads;
};

extern "C" int fxprecision_lookup(const void* words) {
  const LookupCall c = load<LookupCall>(words);
  return for_each(c.m, c.n, c.threads, 0, [&](int64_t r, float*) {
    const uint16_t *from = c.x + r * c.stride, *table = c.table;
    std::transform(from, from + c.n, c.out + r * c.n, [=](uint16_t bits) { return table[bits]; });
  });
}

// A batch of ordered matmuls: x [batch, m, k], contiguous, by w [batch, n, k].
struct OrderedCall {
  const char *x, *w;
  char* out;
  int64_t batch, m, n, k, w_batch_stride, w_stride, w_turned, out_format, threads;
};

extern "C" int fxprecision_ordered(const void* words) {
  const OrderedCall c = load<OrderedCall>(words);
  const int64_t each = 2 * (sum_stride(c.k) + sum_stride(c.n)), height = std::min(c.m, rows_per_task(each));
  const int64_t blocks = (c.m + height - 1) / height;
  return for_each(c.batch * blocks, height * c.n * c.k / 8, c.threads, ORDERED_PANEL + height * each, [&](int64_t i, float* scratch) {
    const int64_t b = i / blocks, first = b * c.m + i % blocks * height, rows = std::min(height, (b + 1) * c.m - first);
    double *x = (double*)(scratch + ORDERED_PANEL), *sums = x + rows * sum_stride(c.k);
    for (int r = 0; r < rows; ++r) load_row(c.x + (first + r) * c.k * W_SIZE, c.k, x + r * sum_stride(c.k));
    const Factor w{c.w + b * c.w_batch_stride * W_SIZE, c.w_stride * W_SIZE, c.n, c.k, c.w_turned != 0};
    sum_over_keys(x, sum_stride(c.k), rows, w, sums, (double*)scratch);
    for (int r = 0; r < rows; ++r, sums += sum_stride(c.n)) {
      for (int64_t j = 0; j < c.n; j += VL) store((float*)sums + j, narrowed(sums + j));
      store_row(c.out_format, c.out + (first + r) * c.n * size_of(c.out_format), (float*)sums, c.n);
    }
  });
}

extern "C" int fxprecision_attention(const void* words) {
  const AttentionCall c = load<AttentionCall>(words);
  const int64_t all = c.queries * c.group, each = attention_row_scratch(c), height = std::min(all, rows_per_task(each));
  const int64_t blocks = (all + height - 1) / height;
  return for_each(c.batch * c.key_heads * blocks, height * c.keys * c.depth / 4, c.threads, attention_panel(c) + height * each,
                  [&](int64_t i, float* scratch) {
                    const int64_t head = i / blocks, first = i % blocks * height;
                    attend(c, head / c.key_heads, head % c.key_heads, first, std::min(height, all - first), scratch);
                  });
}

// Attention on a flat batch, whose keys and values first go to their pages. See kernels/body/pages.py.
struct PagedCall {
  Heads q, k, v, out, keys, values;
  const int32_t *spans, *table, *starts;
  const int64_t* slots;
  int64_t tokens, requests, table_stride, page, longest, key_heads, group, depth, value_depth, threads;
  double scale;

  AttentionCall of(int64_t request) const {
    const int64_t start = starts[request];
    auto from_start = [&](Heads all) { return all.data = all.at(0, 0, start, W_SIZE), all; };
    return {from_start(q), keys, values, {(char*)(spans + 2 * start), 0, 0, 2}, from_start(out), nullptr, 1, key_heads, group,
            starts[request + 1] - start, longest, depth, value_depth, SPANS, threads, scale};
  }
};

extern "C" int fxprecision_paged_attention(const void* words) {
  const PagedCall p = load<PagedCall>(words);
  const bool stored = for_each(p.tokens, p.key_heads * p.depth, p.threads, 0, [&](int64_t t, float*) {
    for (int64_t h = 0, slot = p.slots[t]; slot >= 0 && h < p.key_heads; ++h) {
      memcpy(p.keys.at(slot / p.page, h, slot % p.page, W_SIZE), p.k.at(0, h, t, W_SIZE), p.depth * W_SIZE);
      memcpy(p.values.at(slot / p.page, h, slot % p.page, W_SIZE), p.v.at(0, h, t, W_SIZE), p.value_depth * W_SIZE);
    }
  });
  const int64_t each = attention_row_scratch(p.of(0)), height = rows_per_task(each);
  std::vector<std::pair<int64_t, int64_t>> blocks;  // a request, and a first row of it
  for (int64_t r = 0; r < p.requests; ++r)
    for (int64_t first = 0; first < p.of(r).queries * p.group; first += height) blocks.push_back({r, first});
  const int64_t floats = attention_panel(p.of(0)) + std::min(height, p.tokens * p.group) * each;
  return stored && for_each(blocks.size() * p.key_heads, p.group * p.longest * p.depth, p.threads, floats, [&](int64_t i, float* scratch) {
    const auto [request, first] = blocks[i / p.key_heads];
    const AttentionCall c = p.of(request);
    attend(c, 0, i % p.key_heads, first, std::min(height, c.queries * c.group - first), scratch, {p.table + request * p.table_stride, p.page});
  });
}

extern "C" int fxprecision_scan(const void* words) {
  const ScanForward call = load<ScanForward>(words);
  const ScanCall& c = call.c;
  const int64_t strips = (c.width + STRIP - 1) / STRIP, size = c.tokens * std::min(STRIP, c.width) * c.depth;
  return for_each(c.batch * c.heads * strips, size, c.threads, call.scratch(), [&](int64_t i, float* scratch) {
    c.width % 4 ? call.run<1>(i / strips, i % strips * STRIP, scratch) : call.run<4>(i / strips, i % strips * STRIP, scratch);
  });
}

#if WEIGHT_FORMAT == 0
// A head's strips add to the same gradients, so one task takes them all.
extern "C" int fxprecision_scan_grad(const void* words) {
  const ScanBackward call = load<ScanBackward>(words);
  const ScanCall& c = call.c;
  return for_each(c.batch * c.heads, c.tokens * c.width * c.depth, c.threads, call.scratch(), [&](int64_t plane, float* scratch) {
    for (int64_t first = 0; first < c.width; first += STRIP)
      c.width % 4 ? call.run<1>(plane, first, scratch) : call.run<4>(plane, first, scratch);
  });
}
#endif
