// Formats that are multiplied as 16-bit integers, which AVX2 does at twice the rate of floats.
//
// Weights and activations each have a scale for every block of 64 inputs. A lane holds two
// neighbouring inputs. A block's sum is exact, so only the rounding to integers costs accuracy.
#pragma once

#include <memory>

#include "formats.h"

namespace shardline::ISA {

// One row's activations for one block.
struct FixedBlock {
  int16_t values[kScaleBlock];
  float scale;
};

std::unique_ptr<FixedBlock[]> to_fixed_point(Pool&, const float* x, Index count);

// Whether `read` gives output a + 8 with output a added to it, which saves it an instruction.
template <class Layout>
constexpr bool kAddsOutputs = false;

// Makes each lane of a strip that Layout has read, or of sums over such strips, one output's own.
template <class Layout, class Lanes, class Vector>
INLINE void separate(StripOf<Vector>& strip) {
  if constexpr (kAddsOutputs<Layout>) {  // a sum of both may have wrapped round, which this undoes
    strip.part[1] = (Vector)((Lanes)strip.part[1] - (Lanes)strip.part[0]);
  }
}

#if defined(__AVX2__)

constexpr int kLargestShift = 6, kLargestWeight = 255 << kLargestShift;

INLINE Ints factor_at(const int16_t* x) { return load<int32_t>(x) - Ints{}; }

// sum += factor.low * weight.low + factor.high * weight.high, in each lane. Both products come
// first, so that the additions seldom take a port that could multiply.
INLINE void add_products(StripOf<Ints>& sums, Ints factor, const StripOf<Ints>& weights) {
  Ints first = sums.part[0], second = sums.part[1], product;
  asm volatile("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
               : "+x"(first), "+x"(second), "+x"(factor), "=&x"(product)
               : "x"(weights.part[0]), "x"(weights.part[1]));
  sums = {{first, second}};
}

// Only ever a copy of one of the formats below.
struct Int16 {
  using Sum = Ints;
  static constexpr Index kStepInputs = 2, kStepBytes = sizeof(StripOf<Ints>), kScaleBytes = 0;

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    use(0, StripOf<Ints>{{load<Ints>(from), load<Ints>(from + sizeof(Ints))}});
  }
};

// A bfloat16 in 12 bits: its 8-bit significand, and a 4-bit code for its sign and a shift of up to
// 6 places. So a weight of at least 1/64 of its block's largest is exact, and the others are
// rounded to within 2^-14 of that largest.
//
// A step is 32 significands for inputs 0 and 1, 32 for inputs 2 and 3, and 32 bytes with the codes
// of both. Byte 4 * a + 2 * b + c of each belongs to the b-th input of output 8 * c + a.
struct FixedBFloat16 {
  using Sum = Ints;
  using Plain = Int16;
  using Scales = BFloat16;
  static constexpr Index kStepInputs = 4, kStepBytes = 96, kScaleBytes = Scales::kStepBytes;

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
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
};

template <>
inline constexpr bool kAddsOutputs<FixedBFloat16> = true;

// FourBit's bytes, with the codebook rounded to integers. Its values must lie between -1 and 1.
struct FixedFourBit {
  using Sum = Ints;
  using Plain = Int16;
  static constexpr Index kStepInputs = FourBit::kStepInputs, kStepBytes = FourBit::kStepBytes;
  static constexpr Index kScaleBytes = FourBit::kScaleBytes;

  struct Scales {
    template <class Use>
    INLINE void read(const std::byte* from, Use use) const {
      FourBit::Scales{}.read(from, [&](int, Strip strip) INLINE_LAMBDA {
        use(0, Strip{{strip.part[0] * kUnit, strip.part[1] * kUnit}});
      });
    }
    static constexpr float kUnit = 1.0f / kLargestWeight;
  };

  explicit FixedFourBit(const float* codebook) {
    for (std::size_t i = 0; i < sizeof(Bytes); ++i) {
      const int value = __builtin_rintf(codebook[i % 16] * kLargestWeight);
      low_bytes[i] = value;
      high_bytes[i] = value >> 8;
    }
  }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    const __m256i neighbours = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
    const __m256i paired = _mm256_shuffle_epi8(load<__m256i>(from), neighbours);
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto codes = (__m256i)load_codes(reinterpret_cast<const std::byte*>(&paired), half);
      const __m256i low = _mm256_shuffle_epi8((__m256i)low_bytes, codes);
      const __m256i high = _mm256_shuffle_epi8((__m256i)high_bytes, codes);
      use(2 * half, StripOf<Ints>{{(Ints)_mm256_unpacklo_epi8(low, high),
                                   (Ints)_mm256_unpackhi_epi8(low, high)}});
    }
  }

  Bytes low_bytes, high_bytes;
};

#endif

}  // namespace shardline::ISA
