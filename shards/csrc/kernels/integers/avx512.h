// 16-bit integers on AVX-512. A strip of weights is one vector, with an output's two inputs a lane.
#pragma once

#include "kernels/lookup.h"

#define HAVE_FIXED_POINT

namespace shardline::ISA {

INLINE Ints round_to_ints(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }

INLINE Shorts to_shorts(Ints low, Ints high) {
  const __m512i packed = _mm512_packs_epi32((__m512i)low, (__m512i)high);
  return (Shorts)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed);
}

INLINE Ints factor_at(const int16_t* x) { return load<int32_t>(x) - Ints{}; }

INLINE StripOf<Ints> strip_of_pairs(const StripOf<Ints>& pairs) { return pairs; }

INLINE int16_t weight_of(const StripOf<Ints>& weights, Index output, int input) {
  return weights.part[0][output] >> 16 * input;
}

INLINE void add_products(StripOf<Ints>& sums, Ints factor, const StripOf<Ints>& weights) {
  Ints sum = sums.part[0];
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(factor), "v"(weights.part[0]));
#else
  Ints product;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(product)
               : "v"(factor), "v"(weights.part[0]));
#endif
  sums.part[0] = sum;
}

constexpr bool kTwelveBitsAddOutputs = false;
template <class Use>
INLINE void read_twelve_bits(const std::byte* from, Use use) {
  const __m512i powers = _mm512_broadcast_i32x4(
      _mm_setr_epi8(1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0));
  // The lower half of the vector takes the even bytes, and the upper half the odd ones.
  constexpr __mmask64 kOwnBytes = 0xaaaaaaaa55555555;
  const auto both = (Words)load_twice(from + 64);
  UNROLL for (int half = 0; half < 2; ++half) {
    const Words codes = both >> 4 * half & 0x0f0f0f0f;
    const __m512i factors = _mm512_maskz_shuffle_epi8(kOwnBytes, powers, (__m512i)codes);
    const __m512i digits = load_twice(from + 32 * half);
    use(2 * half, StripOf<Ints>{{(Ints)_mm512_maddubs_epi16(digits, factors)}});
  }
}

// A permutation of 16-bit values reads 5 bits of each index, so the table is held twice.
class IntegerCodebook {
 public:
  void set(int code, int16_t value) { values_[code] = values_[code + 16] = value; }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    const Words codes = load_codes_by_output(from);
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto index = (__m512i)(codes >> 4 * half);
      use(2 * half, StripOf<Ints>{{(Ints)_mm512_permutexvar_epi16(index, (__m512i)values_)}});
    }
  }

 private:
  Shorts values_{};
};

}  // namespace shardline::ISA
