// Vectors, and the few operations on them that differ between instruction sets.
// Apart from lookup.h and integers/, the rest of this folder is written once, in the compiler's
// generic vector arithmetic.
#pragma once

#include <cstring>

#include "operations.h"

#if defined(__AVX2__)
// GCC 12.2 takes the deliberately undefined operands in its own AVX-512 header for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Sums stay in registers only if the code around them is inlined and its small loops unrolled.
#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace shardline::ISA {

// The sums of kTileRows rows with kTilePanels panels fit in registers beside the weights, and those
// of kDecodingRows rows leave room to decode and copy the weights too.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTilePanels = 2, kTileRows = 12, kDecodingRows = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTilePanels = 1, kTileRows = 6, kDecodingRows = 4;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTilePanels = 1, kTileRows = 5, kDecodingRows = 4;
#else
constexpr int kLanes = 4, kTilePanels = 1, kTileRows = 2, kDecodingRows = 2;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// A strip has a value for each of a panel's 16 outputs.
constexpr int kParts = kPanelWidth / kLanes;
template <class Vector>
struct StripOf {
  Vector part[kParts];
};
using Strip = StripOf<Floats>;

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

// The first `count` lanes, or all if there are no more. The others are 0.
INLINE Floats load_some(const float* from, Index count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats value{};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

INLINE void store_some(float* to, Floats value, Index count) {
  if (count >= kLanes) return store(to, value);
  std::memcpy(to, &value, count * sizeof(float));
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

// Asks for a line that will be read much later. The L2 cache is the place for it, but with AVX-512
// a Zen 5 reads weights 5 to 15% faster if it is asked for the L1 cache.
INLINE void fetch_ahead(const void* line) {
#if defined(__AVX512F__)
  if (__builtin_cpu_is("amd")) return __builtin_prefetch(line, 0, 3);
#endif
  __builtin_prefetch(line, 0, 2);
}

// a * b + c, rounded once. x86-64 without FMA rounds twice, and so has results of its own.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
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
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
  sum = held;
#else
  sum = multiply_add(a, b, sum);
#endif
}

INLINE Ints widen_int8(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
#elif defined(__aarch64__)
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
#else
  const auto* codes = static_cast<const int8_t*>(from);
  return Ints{codes[0], codes[1], codes[2], codes[3]};
#endif
}

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats load_int8(const void* from) { return to_floats(widen_int8(from)); }

INLINE Floats load_float16(const void* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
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

#if defined(__AVX512F__)
// The same 32 bytes in both halves of a vector, which costs no more than loading them.
INLINE __m512i load_twice(const void* from) {
  return _mm512_broadcast_i64x4(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
#endif

// Eight words, with outputs 0 to 7 in their low halves and 8 to 15 in their high halves.
INLINE Strip load_bfloat16(const std::byte* from) {
  Strip strip;
#if defined(__AVX512F__)
  // The byte 0x80 picks a zero.
  constexpr Words kOrder = {0x01008080, 0x05048080, 0x09088080, 0x0d0c8080, 0x01008080, 0x05048080,
                            0x09088080, 0x0d0c8080, 0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080,
                            0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080};
  strip.part[0] = (Floats)_mm512_shuffle_epi8(load_twice(from), (__m512i)kOrder);
#else
  UNROLL for (int i = 0; i < kParts / 2; ++i) {
    const auto words = load<Words>(from + i * sizeof(Words));
    strip.part[i] = (Floats)(words << 16);
    strip.part[i + kParts / 2] = (Floats)(words & 0xffff0000);
  }
#endif
  return strip;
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
