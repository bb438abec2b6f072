// Products of codes below 64 with activations of one signed byte. Every sum is exact.
//
// `add_quad` adds the products of one quad of a run, whose activations are at `x`. A QuadSum has
// room for quads_together(the largest code) of them, and `widen` gives each output's sum.
#pragma once

#include "kernels/lookup.h"

#if defined(__AVX2__)
#include "bytes.h"
#endif

namespace shardline::ISA {

constexpr int kLargestInt8 = 127;

#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
using QuadSum = Ints;
constexpr int quads_together(int) { return INT16_MAX; }
INLINE Ints widen(QuadSum sum) { return sum; }
#else
using QuadSum = Shorts;  // each has two products of a quad
constexpr int quads_together(int largest) { return INT16_MAX / (2 * largest * kLargestInt8); }
#if defined(__AVX2__)
INLINE Ints widen(QuadSum sum) { return multiply_pairs(sum, Shorts{} + 1); }
#else
INLINE Ints widen(QuadSum sum) { return vpaddlq_s16(sum); }
#endif
#endif

INLINE void add_quad(QuadSum& sum, Words codes, const int8_t* x, int quad) {
#if defined(__ARM_FEATURE_DOTPROD)
  const auto weights = (int8x16_t)codes, step = load<int8x16_t>(x + quad / 4 * 16);
  if (quad % 4 == 0) sum = vdotq_laneq_s32(sum, weights, step, 0);
  if (quad % 4 == 1) sum = vdotq_laneq_s32(sum, weights, step, 1);
  if (quad % 4 == 2) sum = vdotq_laneq_s32(sum, weights, step, 2);
  if (quad % 4 == 3) sum = vdotq_laneq_s32(sum, weights, step, 3);
#else
  const Ints factor = load<int32_t>(x + 4 * quad) - Ints{};
#if defined(__AVX512VNNI__)
  sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)factor);
#elif defined(__AVX2__)
  Shorts held = sum + multiply_pairs((Bytes)codes, factor);
  asm volatile("" : "+v"(held));  // or GCC takes one row at a time, and each waits for itself
  sum = held;
#else
  const auto a = (int8x16_t)codes, b = (int8x16_t)factor;
  sum += vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
#endif
#endif
}

}  // namespace shardline::ISA
