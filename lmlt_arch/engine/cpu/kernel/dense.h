// Layers that work pixel by pixel, on a *run*: 64 pixels, stored as [channel][64].
#pragma once

#include "runtime.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

constexpr int RUN = 64;
constexpr int RUN_VECS = RUN / LANES;
constexpr int PANEL = 12;                    // weights come in panels of this many outputs
constexpr int ROWS = REGISTERS == 32 ? 12 : 6;  // as many as the registers hold, two vectors each
constexpr int ANY = -1;

#ifdef __AVX512BF16__
constexpr bool HAS_BFLOAT16 = true;
#else
constexpr bool HAS_BFLOAT16 = false;
#endif

// Walks the flat array that packing.py writes. The two must agree on the order.
class Weights {
  const float *next, *end;

 public:
  explicit Weights(const Job& job) : next(job.weights), end(next + job.weights_size) {}

  const float* take(size_t count) {
    require(count <= size_t(end - next));
    return std::exchange(next, next + count);
  }
  // The next value is a size. It must be `expected`, unless that is ANY.
  int size(int expected) {
    const float value = *take(1);
    require(expected == ANY ? value >= 1 && value <= 1 << 16 : value == expected);
    return int(value);
  }
  bool flag() { return *take(1) != 0; }
  void expect_end() const { require(next == end); }
};

// out[r][x] = start + sum over k of a[k * a_step + r * ROW_STEP] * b[k][x]
struct Product {
  const float* a;
  int a_step, depth;
  const float* b;
  int b_step;
  float* out;
  int columns;                  // also the step between rows of `out`
  const float* bias = nullptr;  // per row
  bool add = false;             // to what `out` holds
};

// With PAIRS, each float of a and b is two bfloat16 values from neighbouring k.
template <int R, int ROW_STEP, bool PAIRS>
void multiply_rows(const Product& p, int first, int count) {
  if constexpr (R > 1)
    if (count < R) return multiply_rows<R - 1, ROW_STEP, PAIRS>(p, first, count);
  const Product q = p;  // a copy that the stores below cannot alias
  for (int x = 0; x < q.columns; x += 2 * LANES) {
    float* out = q.out + first * q.columns + x;
    Vec sum[R][2];
    UNROLL for (int r = 0; r < R; r++) sum[r][0] = sum[r][1] = splat(q.bias ? q.bias[first + r] : 0);
    const float *a = q.a + first * ROW_STEP, *b = q.b + x;
    for (int k = 0; k < q.depth; k++, a += q.a_step, b += q.b_step) {
      const Vec pixels[2] = {load(b), load(b + LANES)};
      UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++) {
        if constexpr (!PAIRS) sum[r][v] += pixels[v] * a[r * ROW_STEP];
#ifdef __AVX512BF16__
        else sum[r][v] = _mm512_dpbf16_ps(sum[r][v], __m512bh(pixels[v]),
                                          __m512bh(_mm512_set1_ps(a[r * ROW_STEP])));
#endif
      }
    }
    if (q.add)
      UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++)
        sum[r][v] += load(out + r * q.columns + v * LANES);
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2; v++)
      store(out + r * q.columns + v * LANES, sum[r][v]);
  }
}

template <int ROW_STEP = 1, bool PAIRS = false>
void multiply(const Product& product, int rows) {
  for (int first = 0; first < rows; first += ROWS)
    multiply_rows<ROWS, ROW_STEP, PAIRS>(product, first, rows - first);
}

// Rounds both to bfloat16, and keeps them in one float.
INLINE Vec pair(Vec low, Vec high) {
  return Vec((Bits(low) + 0x8000u) >> 16 | ((Bits(high) + 0x8000u) & 0xffff0000u));
}

// A 1x1 convolution.
struct Dense {
  static constexpr int MAX_PAIRED = 256;  // inputs; packing.py keeps wider layers in float32
  int outputs, inputs, paired, depth;
  const float *bias, *panels;

  Dense(Weights& w, int from, int to)
      : outputs(w.size(to)), inputs(w.size(from)), paired(w.flag()),
        depth(paired ? inputs / 2 : inputs), bias(w.take(outputs)),
        panels(w.take(size_t(divide_up(outputs, PANEL)) * PANEL * depth)) {
    require(!paired || (HAS_BFLOAT16 && inputs % 2 == 0 && inputs <= MAX_PAIRED));
  }

  void operator()(const float* in, float* out, bool add = false) const {
    alignas(64) float pairs[MAX_PAIRED / 2 * RUN];
    if (paired)
      for (int k = 0; k < depth; k++)
        UNROLL for (int x = 0; x < RUN; x += LANES)
          store(pairs + k * RUN + x, pair(load(in + 2 * k * RUN + x), load(in + (2 * k + 1) * RUN + x)));
    for (int first = 0; first < outputs; first += PANEL) {
      const Product product{panels + first * depth, PANEL, depth, paired ? pairs : in, RUN,
                            out + first * RUN, RUN, bias + first, add};
      (paired ? multiply<1, true> : multiply<1, false>)(product, std::min(PANEL, outputs - first));
    }
  }
};

// LayerNorm over the channels. `out` may be `in`.
struct Norm {
  int channels;
  const float *weight, *bias;

  Norm(Weights& w, int dim) : channels(w.size(dim)), weight(w.take(channels)), bias(w.take(channels)) {}

  // With a standardised `key`, the input first passes through ESAB. That scales a pixel by s with
  // 1 / s^2 = 1 + exp(correlation), of which the norm leaves only a larger epsilon.
  template <bool ESAB = false>
  void apply(const float* in, float* out, const float* key = nullptr) const {
    const int count = channels;
    const float share = 1.0f / count, *gains = weight, *shifts = bias;
    for (int x = 0; x < RUN; x += 4 * LANES) {
      Vec mean[4] = {}, spread[4] = {}, along_key[4] = {};
      for (int c = 0; c < count; c++)
        UNROLL for (int v = 0; v < 4; v++) mean[v] += load(in + c * RUN + x + v * LANES);
      UNROLL for (int v = 0; v < 4; v++) mean[v] *= share;
      for (int c = 0; c < count; c++)
        UNROLL for (int v = 0; v < 4; v++) {
          const Vec centred = load(in + c * RUN + x + v * LANES) - mean[v];
          spread[v] += centred * centred;
          if (ESAB) along_key[v] += centred * key[c];
        }
      UNROLL for (int v = 0; v < 4; v++) {
        const Vec variance = spread[v] * share;
        Vec epsilon = splat(1e-6f);
        if (ESAB) {
          const Vec correlation = along_key[v] * share * inverse_root(variance + 1e-12f);
          epsilon *= 1.0f + power_of_two(correlation * float(LOG2_E));
        }
        spread[v] = inverse_root(variance + epsilon);
      }
      for (int c = 0; c < count; c++) {
        const float gain = gains[c], shift = shifts[c];
        UNROLL for (int v = 0; v < 4; v++) {
          const int at = c * RUN + x + v * LANES;
          store(out + at, (load(in + at) - mean[v]) * spread[v] * gain + shift);
        }
      }
    }
  }
};

// x += GELU(gate) * value, which ends both LHSB and SEM.
inline void add_gated(float* x, const float* gate, const float* value, int channels) {
  for (int i = 0; i < channels * RUN; i += LANES)
    store(x + i, load(x + i) + gelu(load(gate + i)) * load(value + i));
}
