// Vectors and the arithmetic on them. setup.py builds the kernel once per instruction set.
// Lanes hold pixels, not channels, so any width of network fills them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

constexpr double LOG2_E = 1.4426950408889634;  // M_LOG2E is not standard, and Windows hides it

typedef float Vec __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

INLINE Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }
INLINE void copy(float* to, const float* from, size_t count) { std::memcpy(to, from, count * 4); }
INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Lane i of the result is lane pick(i) of a and b laid end to end.
template <int (*pick)(int), int... I>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, pick(I)...);
#else
  return __builtin_shuffle(a, b, Bits{uint32_t(pick(I))...});
#endif
}
template <int (*pick)(int)>
INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<pick>(a, b, std::make_integer_sequence<int, LANES>());
}
constexpr int evens(int i) { return 2 * i; }
constexpr int odds(int i) { return 2 * i + 1; }
constexpr int zip_low(int i) { return i / 2 + i % 2 * LANES; }
constexpr int zip_high(int i) { return zip_low(i) + LANES / 2; }

INLINE void transpose_4x4(const float* from, int from_step, float* to, int to_step) {
  typedef float Four __attribute__((vector_size(16)));
  Four v[4];
  UNROLL for (int i = 0; i < 4; i++) std::memcpy(v + i, from + i * from_step, sizeof(Four));
  UNROLL for (int round = 0; round < 2; round++) {  // the compiler makes each line one shuffle
    const Four a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = Four{a[0], c[0], a[1], c[1]};
    v[1] = Four{a[2], c[2], a[3], c[3]};
    v[2] = Four{b[0], d[0], b[1], d[1]};
    v[3] = Four{b[2], d[2], b[3], d[3]};
  }
  UNROLL for (int i = 0; i < 4; i++) std::memcpy(to + i * to_step, v + i, sizeof(Four));
}

INLINE Vec inverse_root(Vec v) {
  for (int i = 0; i < LANES; i++) v[i] = std::sqrt(v[i]);
  return 1.0f / v;
}

// round(clamp(v, 0, 1) * white) in the low 16 bits, exactly as PyTorch would have it.
INLINE Bits nearest_level(Vec v, float white) {
  v = larger(v * white, Vec{});  // the clamp in between keeps the product and the sum from fusing
  return Bits((v > white ? splat(white) : v) + 12582912.0f);
}

// 2^x within 2e-7 of itself. The floor keeps later products clear of slow denormals.
INLINE Vec power_of_two(Vec x) {
  x = larger(splat(-60.0f), x);
  const Vec shifted = x + 12582912.0f;  // 1.5 * 2^23 leaves round(x) in the low bits
  const Vec f = x - (shifted - 12582912.0f);
  Vec p = f * 0.00132764817f + 0.00967554633f;
  p = (((p * f + 0.0555071329f) * f + 0.240221196f) * f + 0.693146967f) * f + 1.00000007f;
  return Vec(Bits(p) + (Bits(shifted) << 23));
}

// The erf form within 1e-7: max(x, 0) - |x| Phi(-|x|), with a minimax fit of log2 Phi up to 8.
INLINE Vec gelu(Vec x) {
  Vec a = Vec(Bits(x) & 0x7fffffffu);
  a = a > 8.0f ? splat(8.0f) : a;
  Vec p = (a * 2.90412586e-05f - 0.000732312164f) * a + 0.00795374858f;
  p = (((p * a - 0.0532050516f) * a - 0.458934867f) * a - 1.15114493f) * a - 0.999999098f;
  return larger(Vec{}, x) - a * power_of_two(p);
}
