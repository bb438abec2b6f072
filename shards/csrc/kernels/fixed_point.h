// Formats that are multiplied as 16-bit integers, which x86-64 does at twice the rate of floats.
//
// Weights and activations each have a scale for every block of 64 inputs. A strip holds two
// neighbouring inputs. A block's sum is exact, so only the rounding to integers costs accuracy, and
// an instruction set may add a block's products in any order.
//
// In integers/, each instruction set's file has the same few functions, which avx2.h describes.
#pragma once

#include <memory>

#include "formats.h"

#if defined(__AVX512F__)
#include "integers/avx512.h"
#elif defined(__AVX2__)
#include "integers/avx2.h"
#elif defined(__aarch64__)
#include "integers/neon.h"
#endif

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

#ifdef HAVE_FIXED_POINT

constexpr int kLargestShift = 6, kLargestWeight = 255 << kLargestShift;

// Only ever a copy of one of the formats below.
struct Int16 {
  using Sum = Ints;
  static constexpr Index kStepInputs = 2, kStepBytes = sizeof(StripOf<Ints>), kScaleBytes = 0;

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    StripOf<Ints> strip;
    UNROLL for (int i = 0; i < kParts; ++i) strip.part[i] = load<Ints>(from + i * sizeof(Ints));
    use(0, strip);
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
    read_twelve_bits(from, use);
  }
};

template <>
inline constexpr bool kAddsOutputs<FixedBFloat16> = kTwelveBitsAddOutputs;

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
        UNROLL for (int i = 0; i < kParts; ++i) strip.part[i] *= kUnit;
        use(0, strip);
      });
    }
    static constexpr float kUnit = 1.0f / kLargestWeight;
  };

  explicit FixedFourBit(const float* values) {
    for (int code = 0; code < 16; ++code) {
      codebook.set(code, __builtin_rintf(values[code] * kLargestWeight));
    }
  }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    codebook.read(from, use);
  }

  IntegerCodebook codebook;
};

#endif

}  // namespace shardline::ISA
