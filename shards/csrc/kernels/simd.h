// Vectors, and the few operations on them that differ between instruction sets.
// Apart from lookup.h and fixed_point.*, the rest of this folder is written once, in the compiler's
// generic vector arithmetic.
#pragma once

#include <cstring>

#include "operations.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Sums stay in registers only if the code around them is inlined and its small loops unrolled.
#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace shardline::ISA {

// kTileRows is the most rows whose 16 sums each fit in registers beside the weights.
#if defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 5;
#else
constexpr int kLanes = 4, kTileRows = 2;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats factor_at(const float* x) { return splat(*x); }

template <class T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// a * b + c
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum += a * b, for a loop that needs every register. Left to choose the destination, GCC moves
// sums from one register to the next and spills some, which costs a third of the speed.
INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__)
  Floats held = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(held) : "x"(a), "x"(b));
  sum = held;
#else
  sum = multiply_add(a, b, sum);
#endif
}

INLINE Floats load_int8(const void* from) {
#if defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#elif defined(__aarch64__)
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
#else
  const auto* codes = static_cast<const int8_t*>(from);
  return __builtin_convertvector(Ints{codes[0], codes[1], codes[2], codes[3]}, Floats);
#endif
}

INLINE Floats load_float16(const void* from) {
#if defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Words half = __builtin_convertvector(load<Halves>(from), Words);
  const Ints magnitude = (Ints)(half & 0x7fff);
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24f;
  return (Floats)((Words)(magnitude < 0x400 ? (Ints)subnormal : normal) | (half & 0x8000) << 16);
#endif
}

// Rounds to the nearest, ties to even.
INLINE uint16_t to_float16(float value) {
#if defined(__AVX2__)
  return _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(value), _MM_FROUND_TO_NEAREST_INT), 0);
#else
  const uint32_t sign = load<uint32_t>(&value) >> 16 & 0x8000;
  const float size = __builtin_fabsf(value);
  if (!(size < 65520.0f)) return sign | (size == size ? 0x7c00 : 0x7e00);
  if (size < 0x1p-14f) return sign | static_cast<uint32_t>(__builtin_rintf(size * 0x1p24f));
  const uint32_t bits = load<uint32_t>(&size) - (112 << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
#endif
}

}  // namespace shardline::ISA
