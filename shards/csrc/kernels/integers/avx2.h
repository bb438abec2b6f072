// 16-bit integers on AVX2. In a strip of weights, a lane holds one output's two inputs.
#pragma once

#include "kernels/lookup.h"

#define HAVE_FIXED_POINT

namespace shardline::ISA {

// To the nearest, ties to even. NaN and whatever is too large become INT32_MIN.
INLINE Ints round_to_ints(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

// In order, and saturated.
INLINE Shorts to_shorts(Ints low, Ints high) {
  const __m256i packed = _mm256_packs_epi32((__m256i)low, (__m256i)high);
  return (Shorts)_mm256_permute4x64_epi64(packed, 0b11011000);
}

// Two neighbouring activations.
INLINE Ints factor_at(const int16_t* x) { return load<int32_t>(x) - Ints{}; }

// From lanes that each hold an output's two weights.
INLINE StripOf<Ints> strip_of_pairs(const StripOf<Ints>& pairs) { return pairs; }

// `input` is 0 or 1.
INLINE int16_t weight_of(const StripOf<Ints>& weights, Index output, int input) {
  return weights.part[output / kLanes][output % kLanes] >> 16 * input;
}

// Adds the products of both inputs to each output's sum. All products come first, so that the
// additions seldom take a port that could multiply.
INLINE void add_products(StripOf<Ints>& sums, Ints factor, const StripOf<Ints>& weights) {
  Ints first = sums.part[0], second = sums.part[1], product;
  asm volatile("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
               : "+x"(first), "+x"(second), "+x"(factor), "=&x"(product)
               : "x"(weights.part[0]), "x"(weights.part[1]));
  sums = {{first, second}};
}

// Decodes one step of FixedBFloat16. For the constant, see kAddsOutputs.
constexpr bool kTwelveBitsAddOutputs = true;
template <class Use>
INLINE void read_twelve_bits(const std::byte* from, Use use) {
  const __m256i powers = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0));
  UNROLL for (int half = 0; half < 2; ++half) {
    const auto digits = load<__m256i>(from + 32 * half);
    const auto both = (Words)_mm256_shuffle_epi8(powers, (__m256i)load_codes(from + 64, half));
    const Words even = both & 0x00ff00ff;
    use(2 * half, StripOf<Ints>{{(Ints)_mm256_maddubs_epi16(digits, (__m256i)even),
                                 (Ints)_mm256_maddubs_epi16(digits, (__m256i)both)}});
  }
}

// Sixteen integers, with which `read` decodes one step of FixedFourBit.
class IntegerCodebook {
 public:
  void set(int code, int16_t value) {
    low_bytes_[code] = low_bytes_[code + 16] = value;
    high_bytes_[code] = high_bytes_[code + 16] = value >> 8;
  }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    const __m256i neighbours = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
    const __m256i paired = _mm256_shuffle_epi8(load<__m256i>(from), neighbours);
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto codes = (__m256i)load_codes(reinterpret_cast<const std::byte*>(&paired), half);
      const __m256i low = _mm256_shuffle_epi8((__m256i)low_bytes_, codes);
      const __m256i high = _mm256_shuffle_epi8((__m256i)high_bytes_, codes);
      use(2 * half, StripOf<Ints>{{(Ints)_mm256_unpacklo_epi8(low, high),
                                   (Ints)_mm256_unpackhi_epi8(low, high)}});
    }
  }

 private:
  Bytes low_bytes_{}, high_bytes_{};
};

}  // namespace shardline::ISA
