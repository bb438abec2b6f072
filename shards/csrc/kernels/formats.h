// How a panel is stored. A panel has 16 outputs; a strip is their 16 weights for one input.
//
// A format reads kStepInputs strips from kStepBytes bytes, and hands each to `use(input, strip)`.
// backends/cpu/packing.py writes these layouts.
#pragma once

#include <type_traits>

#include "lookup.h"

namespace shardline::ISA {

constexpr Index kPairWidth = 2 * kPanelWidth;
constexpr int kParts = kPanelWidth / kLanes;

struct Strip {
  Floats part[kParts];
};

// What is common to the formats that hold one float in each Element.
template <class Self, class Element>
struct Unquantised {
  static constexpr Index kStepInputs = 1, kStepBytes = kPanelWidth * sizeof(Element);
  static constexpr Index place(Index output) { return output; }

  static INLINE void write(std::byte* strip, Index output, float value) {
    store<Element>(strip + Self::place(output) * sizeof(Element), Self::narrow(value));
  }
};

template <Floats (*kLoad)(const void*), Index kStepBytes>
INLINE Strip load_in_order(const std::byte* from) {
  Strip strip;
  UNROLL for (int i = 0; i < kParts; ++i) strip.part[i] = kLoad(from + i * kStepBytes / kParts);
  return strip;
}

struct Float32 : Unquantised<Float32, float> {
  static INLINE float narrow(float value) { return value; }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    use(0, load_in_order<load<Floats>, kStepBytes>(from));
  }
};

struct Float16 : Unquantised<Float16, uint16_t> {
  static INLINE uint16_t narrow(float value) { return to_float16(value); }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    use(0, load_in_order<load_float16, kStepBytes>(from));
  }
};

// Outputs i and i + 8 share a 32-bit word, so a shift widens one and a mask the other.
struct BFloat16 : Unquantised<BFloat16, uint16_t> {
  static constexpr Index place(Index output) { return output % 8 * 2 + output / 8; }

  static INLINE uint16_t narrow(float value) {
    const auto bits = load<uint32_t>(&value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    Strip strip;
    UNROLL for (int i = 0; i < kParts / 2; ++i) {
      const auto words = load<Words>(from + i * sizeof(Words));
      strip.part[i] = (Floats)(words << 16);
      strip.part[i + kParts / 2] = (Floats)(words & 0xffff0000);
    }
    use(0, strip);
  }
};

// The same values in 12 bits each. The high byte of a bfloat16, its sign and most of its exponent,
// takes few values in one matrix, so it is stored as a 4-bit code; Matrix::outliers has the rest.
// A step is 32 low bytes for inputs 0 and 1, 32 for inputs 2 and 3, and 32 bytes with the codes of
// both. Byte 16 * a + 8 * b + c of each belongs to place 8 * a + c in the strip of its b-th input.
struct CompactBFloat16 {
  static constexpr Index kStepInputs = 4, kStepBytes = 96;

  // Calls `use(input, bytes)` with each strip as BFloat16 stores it.
  template <class Use>
  INLINE void expand(const std::byte* from, Use use) const {
    constexpr int kLoads = 32 / sizeof(Bytes);
    UNROLL for (int half = 0; half < 2; ++half) {
      Words strips[2][kLoads];
      UNROLL for (int a = 0; a < kLoads; ++a) {
        const std::byte* at = from + a * sizeof(Bytes);
        high_bytes.join(load_codes(at + 64, half), load<Bytes>(at + 32 * half), strips[0][a],
                        strips[1][a]);
      }
      UNROLL for (int b = 0; b < 2; ++b) use(2 * half + b, reinterpret_cast<std::byte*>(strips[b]));
    }
  }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    expand(from, [&](int input, const std::byte* bytes) INLINE_LAMBDA {
      BFloat16{}.read(bytes, [&](int, Strip strip) INLINE_LAMBDA { use(input, strip); });
    });
  }

  HighBytes high_bytes;
};

// The scale of each output is applied to the finished sum.
struct Int8 {
  static constexpr Index kStepInputs = 1, kStepBytes = kPanelWidth;

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    use(0, load_in_order<load_int8, kStepBytes>(from));
  }
};

// 64 inputs' codes, then a float32 strip of scales, which is applied to the sum over those inputs.
// In a step, byte 16 * a + 8 * b + 4 * c + d belongs to output 8 * c + 4 * a + d: its low half to
// input b and its high half to input 2 + b. That is the order that Codebook::look_up undoes.
struct FourBit {
  static constexpr Index kStepInputs = 4, kStepBytes = 32;
  static constexpr Index kCodeBytes = kScaleBlock / kStepInputs * kStepBytes;
  static constexpr Index kBlockBytes = kCodeBytes + sizeof(Strip);

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    constexpr int kLoads = kStepBytes / sizeof(Bytes);
    UNROLL for (int half = 0; half < 2; ++half) {
      Strip strips[2];
      UNROLL for (int a = 0; a < kLoads; ++a) {
        Floats values[4];
        codebook.look_up(load_codes(from + a * sizeof(Bytes), half), values);
        UNROLL for (int j = 0; j < 4; ++j) strips[j / 2].part[j % 2 * kLoads + a] = values[j];
      }
      use(2 * half, strips[0]);
      use(2 * half + 1, strips[1]);
    }
  }

  Codebook codebook;
};

// Reads as `layout` does, and leaves a copy of each strip in a format that is cheaper to read.
template <class Layout>
struct Copying {
  static constexpr Index kStepInputs = Layout::kStepInputs, kStepBytes = Layout::kStepBytes;
  static constexpr bool kCompact = std::is_same_v<Layout, CompactBFloat16>;
  using Plain = std::conditional_t<kCompact, BFloat16, Float32>;

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    const auto keep = [&](int input, const std::byte* plain) INLINE_LAMBDA {
      UNROLL for (Index at = 0; at < Plain::kStepBytes; at += sizeof(Words)) {
        store(copy + input * Plain::kStepBytes + at, load<Words>(plain + at));
      }
      Plain{}.read(plain, [&](int, Strip strip) INLINE_LAMBDA { use(input, strip); });
    };
    if constexpr (kCompact) {
      layout.expand(from, keep);
    } else {
      layout.read(from, [&](int input, Strip strip) INLINE_LAMBDA {
        keep(input, reinterpret_cast<const std::byte*>(&strip));
      });
    }
    copy += kStepInputs * Plain::kStepBytes;
  }

  Layout layout;
  mutable std::byte* copy;
};

template <class Use>
void with_float_format(Format format, Use use) {
  if (format == Format::bfloat16) return use(BFloat16{});
  if (format == Format::float16) return use(Float16{});
  return use(Float32{});
}

template <class Use>
void with_format_of(const Matrix& matrix, Use use) {
  switch (matrix.format) {
    case Format::compact_bfloat16:
      return use(CompactBFloat16{HighBytes(static_cast<const uint8_t*>(matrix.codebook))});
    case Format::four_bit:
      return use(FourBit{Codebook(static_cast<const float*>(matrix.codebook))});
    case Format::int8:
      return use(Int8{});
    default:
      return with_float_format(matrix.format, use);
  }
}

// The length of a panel, or of its first `inputs` inputs.
template <class Layout>
constexpr Index bytes_of(Index inputs) {
  if (std::is_same_v<Layout, FourBit> || std::is_same_v<Layout, Copying<FourBit>>)
    return inputs / kScaleBlock * FourBit::kBlockBytes;
  return inputs / Layout::kStepInputs * Layout::kStepBytes;
}

// Calls `use(input, output within the pair, weight)`.
template <class Use>
INLINE void for_outliers(const Matrix& matrix, Index pair, Use use) {
  if (!matrix.outlier_starts) return;
  for (Index i = matrix.outlier_starts[pair]; i < matrix.outlier_starts[pair + 1]; ++i) {
    const auto [place, weight] = matrix.outliers[i];
    use(place / kPairWidth, place % kPairWidth, weight);
  }
}

}  // namespace shardline::ISA
