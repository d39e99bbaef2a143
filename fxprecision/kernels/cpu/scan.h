// The recurrence of kernels/body/recurrence.py, token by token, and its backward pass. The rows of S
// do not meet, so a task takes a strip of them, which stays in the nearest cache.

enum Mark { PADDING, REAL, START };
constexpr int64_t STRIP = 32;
constexpr int64_t WINDOW = 8;  // the tokens whose S the backward pass holds at once

struct ScanCall {
  struct {
    const char* at;
    int64_t batch, token, head;
    const char* row(int64_t b, int64_t t, int64_t h) const { return at + (b * batch + t * token + h * head) * W_SIZE; }
  } q, k, v;
  const float *decay, *beta, *state;
  int64_t batch, tokens, groups, heads, depth, width, decays, delta, threads;

  int64_t padded() const { return round_up(depth, VL); }
  int64_t place(int64_t b, int64_t t, int64_t h) const { return (b * tokens + t) * heads + h; }
};

// exp(x) - 1. A decay near 1 would lose its last bits as a factor, and the same ones at every token.
INLINE Floats expm1_of(Floats x) {
  Floats series = splat(1.0f / 40320);
  for (float term : {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f}) series = series * x + term;
  return x * x < 0.125f ? x * series : exp_of(x) - 1.0f;
}

static void scale_row(float* row, int64_t n, bool normalises, double scale) {
  Floats squares = {};
  if (normalises) map(row, n, [&](Floats v, int64_t) { return squares += v * v, v; });
  const float by = normalises ? scale / std::sqrt(add_lanes(squares) + 1e-6) : scale;
  map(row, n, [=](Floats v, int64_t) { return v * by; });
}

// One token's operands for a strip, in scratch space. Its vectors of K are padded with zeros.
struct Token {
  float *q, *k, *change, *decayed_k, *v;
  float beta;

  static int64_t size(int64_t n) { return 4 * n + STRIP; }
  Token(float* at, int64_t n) : q(at), k(at + n), change(at + 2 * n), decayed_k(at + 3 * n), v(at + 4 * n) {}

  __attribute__((noinline)) void read(const ScanCall& c, int64_t b, int64_t t, int64_t h, int64_t first, int64_t rows,
                                      bool scales, bool normalises) {
    const int64_t group = h / (c.heads / c.groups), n = c.padded();
    load_row(c.q.row(b, t, group), c.depth, q), load_row(c.k.row(b, t, group), c.depth, k);
    load_row(c.v.row(b, t, h) + first * W_SIZE, rows, v);
    if (scales) scale_row(q, n, normalises, 1 / std::sqrt(double(c.depth)));
    if (normalises) scale_row(k, n, true, 1);
    const float* decay = c.decay + c.place(b, t, h) * c.decays;
    const Floats shared = expm1_of(splat(decay[0]));
    for (int64_t i = 0; i < n; i += VL) {
      const Floats e = c.decays == 1 ? shared : expm1_of(widen_some(FLOAT32, (const char*)(decay + i), c.depth - i));
      store(change + i, e), store(decayed_k + i, load<Floats>(k + i) * e + load<Floats>(k + i));
    }
    beta = c.beta[c.place(b, t, h)];
  }
};

template <int ROWS> INLINE void add_rows(const Floats (&sums)[ROWS], float* to) {
  if constexpr (ROWS == 1) {
    to[0] = add_lanes(sums[0]);
  } else {
    const Floats parts = sum_fours(sums[0], sums[1], sums[2], sums[3]);
    UNROLL for (int r = 0; r < 4; ++r) to[r] = parts[r];
    UNROLL for (int i = 4; i < VL; ++i) to[i % 4] += parts[i];
  }
}

// Takes `rows` of S past one token. Writes r to `rest`, and S @ q to `out`.
template <int ROWS>
__attribute__((noinline)) static void advance(const float* from, float* to, int64_t rows, int64_t n, const Token token, bool delta,
                                              float* rest, float* out) {
  for (int64_t row = 0; row < rows; row += ROWS, from += ROWS * n, to += ROWS * n) {
    Floats held[ROWS] = {}, sums[ROWS] = {}, written[ROWS];
    for (int64_t i = 0; delta && i < n; i += VL)
      UNROLL for (int r = 0; r < ROWS; ++r) held[r] += load<Floats>(from + r * n + i) * load<Floats>(token.decayed_k + i);
    float read[ROWS];
    add_rows(held, read);
    UNROLL for (int r = 0; r < ROWS; ++r) written[r] = splat(token.beta * (rest[row + r] = token.v[row + r] - read[r]));
    for (int64_t i = 0; i < n; i += VL) {
      const Floats q = load<Floats>(token.q + i), k = load<Floats>(token.k + i), e = load<Floats>(token.change + i);
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const Floats old = load<Floats>(from + r * n + i), next = (old * e + old) + written[r] * k;
        store(to + r * n + i, next), sums[r] += next * q;
      }
    }
    add_rows(sums, out + row);
  }
}

static void load_strip(const float* from, int64_t rows, const ScanCall& c, float* to) {
  for (int64_t r = 0; r < rows; ++r)
    map(to + r * c.padded(), c.depth, [&](Floats, int64_t i) { return widen_some(FLOAT32, (const char*)(from + r * c.depth + i), c.depth - i); });
}

static void store_strip(const float* from, int64_t rows, const ScanCall& c, float* to) {
  for (int64_t r = 0; r < rows; ++r) memcpy(to + r * c.depth, from + r * c.padded(), 4 * c.depth);
}

struct ScanForward {
  ScanCall c;
  const int8_t* marks;
  char* out;
  float* final;
  const int32_t* slots;  // each row's place among the states, or null for its own
  int64_t state_stride, normalises, out_format;

  int64_t scratch() const { return STRIP * c.padded() + Token::size(c.padded()) + 2 * STRIP; }

  template <int ROWS> void run(int64_t plane, int64_t first, float* matrix) const {
    const int64_t b = plane / c.heads, h = plane % c.heads, n = c.padded(), rows = std::min(STRIP, c.width - first);
    float *rest = matrix + STRIP * n, *result = rest + STRIP;
    Token token(result + STRIP, n);
    const int64_t own = (slots ? slots[b] : b) * state_stride + (h * c.width + first) * c.depth;
    load_strip(c.state + own, rows, c, matrix);
    for (int64_t t = 0; t < c.tokens; ++t) {
      const int mark = marks ? marks[b * c.tokens + t] : REAL;
      if (mark == START) std::fill_n(matrix, rows * n, 0.0f);
      if (mark == PADDING) {
        std::fill_n(result, rows, 0.0f);
      } else {
        token.read(c, b, t, h, first, rows, c.delta, normalises);
        advance<ROWS>(matrix, matrix, rows, n, token, c.delta, rest, result);
      }
      store_row(out_format, out + (c.place(b, t, h) * c.width + first) * size_of(out_format), result, rows);
    }
    store_strip(matrix, rows, c, final + own);
  }
};

// It keeps S at the start of every CHUNK, then of each WINDOW in one chunk, and then of each token.
struct ScanBackward {
  ScanCall c;
  const float *grad, *state_grad;
  float *for_q, *for_k, *for_v, *for_decay, *for_beta, *for_state;  // all but the last begin as zeros

  static constexpr int64_t CHUNK = WINDOW * WINDOW;
  int64_t height() const { return std::min(STRIP, c.width); }
  int64_t scratch() const {
    const int64_t n = c.padded();
    return (c.tokens / CHUNK + 2 * WINDOW + 3) * height() * n + Token::size(n) + 3 * n + (WINDOW + 1) * STRIP;
  }

  // Takes `later`, the gradient of S, back past one token. `sums` holds three vectors of K.
  template <int ROWS>
  void retreat(float* later, const float* before, const float* after, int64_t rows, const Token token, const float* rest,
               int64_t place, int64_t first, float* sums) const {
    const int64_t n = c.padded();
    const float* own = grad + place * c.width + first;
    std::fill_n(sums, 3 * n, 0.0f);
    for (int64_t row = 0; row < rows; row += ROWS, later += ROWS * n, before += ROWS * n, after += ROWS * n) {
      Floats dots[ROWS] = {}, by[ROWS], read[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r) by[r] = splat(own[row + r]);
      for (int64_t i = 0; i < n; i += VL) {
        Floats q = load<Floats>(token.q + i), k = load<Floats>(token.k + i), dq = load<Floats>(sums + i);
        UNROLL for (int r = 0; r < ROWS; ++r) {
          const Floats d = load<Floats>(later + r * n + i) + by[r] * q;
          store(later + r * n + i, d), dots[r] += d * k, dq += load<Floats>(after + r * n + i) * by[r];
        }
        store(sums + i, dq);
      }
      float written[ROWS];
      add_rows(dots, written);
      UNROLL for (int r = 0; r < ROWS; ++r) {
        for_v[place * c.width + first + row + r] = token.beta * written[r], for_beta[place] += rest[row + r] * written[r];
        by[r] = splat(token.beta * rest[row + r]), read[r] = splat(c.delta ? token.beta * written[r] : 0);
      }
      for (int64_t i = 0; i < n; i += VL) {
        const Floats k = load<Floats>(token.k + i), e = load<Floats>(token.change + i);
        Floats dk = load<Floats>(sums + n + i), de = load<Floats>(sums + 2 * n + i), taken = {};
        UNROLL for (int r = 0; r < ROWS; ++r) {
          Floats d = load<Floats>(later + r * n + i), old = load<Floats>(before + r * n + i);
          dk += d * by[r], taken += old * read[r];
          d -= k * read[r], d += d * e;
          de += d * old, store(later + r * n + i, d);
        }
        store(sums + n + i, dk - (taken * e + taken)), store(sums + 2 * n + i, de);
      }
    }
    add_to(for_q + place * c.depth, sums), add_to(for_k + place * c.depth, sums + n);
    if (c.decays > 1) return add_to(for_decay + place * c.depth, sums + 2 * n);
    Floats total = {};
    for (int64_t i = 0; i < n; i += VL) total += load<Floats>(sums + 2 * n + i);
    for_decay[place] += add_lanes(total);
  }

  void add_to(float* to, float* row) const {
    map(row, c.depth, [&](Floats v, int64_t i) { return v + widen_some(FLOAT32, (const char*)(to + i), c.depth - i); });
    memcpy(to, row, 4 * c.depth);
  }

  template <int ROWS> void run(int64_t plane, int64_t first, float* later) const {
    const int64_t b = plane / c.heads, h = plane % c.heads, n = c.padded(), rows = std::min(STRIP, c.width - first);
    const int64_t size = height() * n, chunks = (c.tokens + CHUNK - 1) / CHUNK, offset = (plane * c.width + first) * c.depth;
    float *each = later + size, *windows = each + (WINDOW + 1) * size, *sums = windows + WINDOW * size;
    float *rests = sums + 3 * n, *unread = rests + WINDOW * STRIP, *starts = unread + STRIP + Token::size(n);
    Token token(unread + STRIP, n);
    // From kept[0], fills `count` more, each `apart` tokens after the last.
    auto fill = [&](float* kept, int64_t t, int64_t count, int64_t apart) {
      for (int64_t i = 0; i < count * apart; ++i) {
        float* to = kept + (i / apart + 1) * size;
        token.read(c, b, t + i, h, first, rows, false, false);
        advance<ROWS>(i % apart ? to : to - size, to, rows, n, token, c.delta, rests + i % WINDOW * STRIP, unread);
      }
    };
    load_strip(c.state + offset, rows, c, starts), load_strip(state_grad + offset, rows, c, later);
    fill(starts, 0, chunks - 1, CHUNK);
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      const int64_t last = (std::min(CHUNK, c.tokens - chunk * CHUNK) - 1) / WINDOW;
      std::copy_n(starts + chunk * size, size, windows), fill(windows, chunk * CHUNK, last, WINDOW);
      for (int64_t window = last; window >= 0; --window) {
        const int64_t t = chunk * CHUNK + window * WINDOW, count = std::min(WINDOW, c.tokens - t);
        std::copy_n(windows + window * size, size, each), fill(each, t, count, 1);
        for (int64_t i = count - 1; i >= 0; --i) {
          token.read(c, b, t + i, h, first, rows, false, false);
          retreat<ROWS>(later, each + i * size, each + (i + 1) * size, rows, token, rests + i * STRIP, c.place(b, t + i, h), first, sums);
        }
        // Over a prompt that has no loss it decays, and would stay among the slow subnormal numbers.
        map(later, rows * n, [](Floats v, int64_t) { return (v < 0 ? -v : v) < 0x1p-110f ? Floats{} : v; });
      }
    }
    store_strip(later, rows, c, for_state + offset);
  }
};
