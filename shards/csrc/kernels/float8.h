// 8-bit floats, for caches, weights and scales. They are widened by way of float16.
#pragma once

#include "formats.h"

namespace shardline::ISA {

using Halves = uint16_t __attribute__((vector_size(2 * kPanelWidth)));

// What `to_half` makes of each of 16 bytes, which it gets with their signs extended.
template <class ToHalf>
INLINE Strip load_by_way_of_float16(const std::byte* from, ToHalf to_half) {
#if defined(__AVX2__)
  Halves halves = (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  using Codes = int8_t __attribute__((vector_size(kPanelWidth)));
  Halves halves = __builtin_convertvector(load<Codes>(from), Halves);
#endif
  to_half(halves);
  return load_in_order<load_float16, sizeof halves>(reinterpret_cast<const std::byte*>(&halves));
}

// Rounds to the nearest, ties to even, and saturates.
template <int kMantissaBits, int kBias>
INLINE uint8_t to_float8(float value, float largest) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr float kSmallestNormal = 1.0f / (1 << (kBias - 1));
  // Floats of this size are one subnormal apart.
  constexpr float kRounder = kSmallestNormal * (1 << kDropped);
  const uint32_t sign = load<uint32_t>(&value) >> 24 & 0x80;
  const float size = min(__builtin_fabsf(value), largest), rounded = size + kRounder;
  const uint32_t bits = load<uint32_t>(&size) - ((127 - kBias) << 23);
  const uint32_t normal = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const uint32_t code = size < kSmallestNormal ? load<uint32_t>(&rounded) : normal;
  return value == value ? sign | code : 0x7f;
}

struct Float8E4M3 : Unquantised<Float8E4M3, uint8_t> {
  static constexpr float kUnit = 256;  // float16's exponent has a bias that is 8 larger
  static INLINE uint8_t narrow(float value) { return to_float8<3, 7>(value, 448); }

  static INLINE Strip in_units(const std::byte* from) {
    return load_by_way_of_float16(from, [](Halves& halves) INLINE_LAMBDA {
      halves <<= 7;
      // Clears the sign's copy in the exponent. Only a NaN carries into that bit, and sets it.
      halves ^= (halves + 0x80) & 0x4000;
    });
  }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    Strip strip = in_units(from);
    UNROLL for (int i = 0; i < kParts; ++i) strip.part[i] *= kUnit;
    use(0, strip);
  }
};

struct Float8E5M2 : Unquantised<Float8E5M2, uint8_t> {
  static constexpr float kUnit = 1;
  static INLINE uint8_t narrow(float value) { return to_float8<2, 15>(value, 57344); }

  static INLINE Strip in_units(const std::byte* from) {
    return load_by_way_of_float16(from, [](Halves& halves) INLINE_LAMBDA { halves <<= 8; });
  }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    use(0, in_units(from));
  }
};

template <class Use>
void with_cache_format(Format format, Use use) {
  if (format == Format::float8_e4m3fn) return use(Float8E4M3{});
  if (format == Format::float8_e5m2) return use(Float8E5M2{});
  return with_float_format(format, use);
}

}  // namespace shardline::ISA
