// How a panel is stored. A panel has 16 outputs; a strip is their 16 weights for one input.
//
// A format reads kStepInputs strips from kStepBytes bytes, and hands each to `use(input, strip)`.
// backends/cpu/packing.py writes these layouts.
#pragma once

#include "simd.h"

namespace shardline::ISA {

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
        codebook.look_up((Bytes)(load<Words>(from + a * sizeof(Bytes)) >> 4 * half) & 15, values);
        UNROLL for (int j = 0; j < 4; ++j) strips[j / 2].part[j % 2 * kLoads + a] = values[j];
      }
      use(2 * half, strips[0]);
      use(2 * half + 1, strips[1]);
    }
  }

  Codebook codebook;
};

template <class Use>
void with_float_format(Format format, Use use) {
  if (format == Format::bfloat16) return use(BFloat16{});
  if (format == Format::float16) return use(Float16{});
  return use(Float32{});
}

}  // namespace shardline::ISA
