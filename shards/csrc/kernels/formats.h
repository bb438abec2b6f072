// How a panel is stored. A panel has 16 outputs; a strip is their 16 weights for one input.
//
// A format reads kStepInputs strips from kStepBytes bytes, and hands each to `use(input, strip)`.
// If it has `Scales`, every 64 inputs are followed by a strip of those, for the sum over them. If
// it is slow to decode, it names a `Plain` format to copy to. backends/cpu/packing.py writes these.
#pragma once

#include <utility>

#include "lookup.h"

namespace shardline::ISA {

constexpr Index kPairWidth = 2 * kPanelWidth;

INLINE void add_products(Strip& sums, Floats factor, const Strip& weights) {
  UNROLL for (int i = 0; i < kParts; ++i) add_product(sums.part[i], factor, weights.part[i]);
}

// The length of a panel, or of its first `inputs` inputs.
template <class Layout>
constexpr Index bytes_of(Index inputs) {
  return inputs / Layout::kStepInputs * Layout::kStepBytes +
         inputs / kScaleBlock * Layout::kScaleBytes;
}

// Those of the block that starts at input `first`.
template <class Layout>
INLINE Strip scales_of(const std::byte* panel, Index first) {
  Strip scales;
  const std::byte* from = panel + bytes_of<Layout>(first + kScaleBlock) - Layout::kScaleBytes;
  typename Layout::Scales{}.read(from, [&](int, Strip strip) INLINE_LAMBDA { scales = strip; });
  return scales;
}

// What is common to the formats that hold one float in each Element.
template <class Self, class Element>
struct Unquantised {
  using Sum = Floats;
  static constexpr Index kStepInputs = 1, kStepBytes = kPanelWidth * sizeof(Element);
  static constexpr Index kScaleBytes = 0;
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
    use(0, load_bfloat16(from));
  }
};

// The scale of each output is applied to the finished sum.
struct Int8 {
  using Sum = Floats;
  using Plain = Float32;
  static constexpr Index kStepInputs = 1, kStepBytes = kPanelWidth, kScaleBytes = 0;

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    use(0, load_in_order<load_int8, kStepBytes>(from));
  }
};

// In a step, byte 16 * a + 8 * b + 4 * c + d belongs to output 8 * c + 4 * a + d: its low half to
// input b and its high half to input 2 + b. That is the order that byte shuffles undo.
struct FourBit {
  using Sum = Floats;
  using Plain = Float32;
  using Scales = Float32;
  static constexpr Index kStepInputs = 4, kStepBytes = 32, kScaleBytes = Scales::kStepBytes;

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    codebook.read(from, use);
  }

  Codebook codebook;
};

// Reads as `layout` does, and leaves a copy of each strip in a format that is cheaper to read.
// A tile of two panels reads them in turn, and each has its own copy.
template <class Layout>
struct Copying {
  using Sum = typename Layout::Sum;
  using Plain = typename Layout::Plain;
  static constexpr Index kStepInputs = Layout::kStepInputs, kStepBytes = Layout::kStepBytes;
  static constexpr Index kScaleBytes = Layout::kScaleBytes;

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    layout.read(from, [&](int input, StripOf<Sum> strip) INLINE_LAMBDA {
      UNROLL for (int i = 0; i < kParts; ++i) {
        store(copy + bytes_of<Plain>(input) + i * sizeof(Sum), strip.part[i]);
      }
      use(input, strip);
    });
    copy += bytes_of<Plain>(kStepInputs);
    if constexpr (kTilePanels == 2) std::swap(copy, other_copy);
  }

  Layout layout;
  mutable std::byte* copy;
  mutable std::byte* other_copy;
};

// Reads what Copying left.
template <class Plain>
struct Copied : Plain {};

template <class Layout>
constexpr bool kIsCopy = false;
template <class Plain>
constexpr bool kIsCopy<Copied<Plain>> = true;

template <class Use>
void with_float_format(Format format, Use use) {
  if (format == Format::bfloat16) return use(BFloat16{});
  if (format == Format::float16) return use(Float16{});
  return use(Float32{});
}

}  // namespace shardline::ISA
