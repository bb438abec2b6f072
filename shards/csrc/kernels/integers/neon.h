// 16-bit integers on NEON, which widens products but does not add neighbouring ones. So in a strip
// of weights, part 2 * b + c holds input b of outputs 8 * c to 8 * c + 7.
#pragma once

#include "kernels/lookup.h"

#define HAVE_FIXED_POINT

namespace shardline::ISA {

INLINE Ints round_to_ints(Floats x) {
  return vbslq_s32(vcaltq_f32(x, splat(0x1p31f)), vcvtnq_s32_f32(x), vdupq_n_s32(INT32_MIN));
}

INLINE Shorts to_shorts(Ints low, Ints high) { return vqmovn_high_s32(vqmovn_s32(low), high); }

INLINE int16x4_t factor_at(const int16_t* x) { return (int16x4_t)vdup_n_s32(load<int32_t>(x)); }

INLINE StripOf<Ints> strip_of_pairs(const StripOf<Ints>& pairs) {
  const int16x8x2_t low = vuzpq_s16((int16x8_t)pairs.part[0], (int16x8_t)pairs.part[1]);
  const int16x8x2_t high = vuzpq_s16((int16x8_t)pairs.part[2], (int16x8_t)pairs.part[3]);
  return {{(Ints)low.val[0], (Ints)high.val[0], (Ints)low.val[1], (Ints)high.val[1]}};
}

INLINE int16_t weight_of(const StripOf<Ints>& weights, Index output, int input) {
  return ((Shorts)weights.part[2 * input + output / 8])[output % 8];
}

INLINE void add_products(StripOf<Ints>& sums, int16x4_t factor, const StripOf<Ints>& weights) {
  UNROLL for (int c = 0; c < 2; ++c) {
    const auto first = (int16x8_t)weights.part[c], second = (int16x8_t)weights.part[2 + c];
    Ints &low = sums.part[2 * c], &high = sums.part[2 * c + 1];
    low = vmlal_lane_s16(low, vget_low_s16(first), factor, 0);
    high = vmlal_high_lane_s16(high, first, factor, 0);
    low = vmlal_lane_s16(low, vget_low_s16(second), factor, 1);
    high = vmlal_high_lane_s16(high, second, factor, 1);
  }
}

// Of 32 bytes, the 16 at `order`.
INLINE Bytes load_picked(const std::byte* from, Bytes order) {
  return vqtbl2q_u8(vld1q_u8_x2(reinterpret_cast<const uint8_t*>(from)), order);
}

INLINE Bytes half_of(Bytes bytes, int half) { return half ? bytes >> 4 : bytes & 15; }

constexpr bool kTwelveBitsAddOutputs = false;
template <class Use>
INLINE void read_twelve_bits(const std::byte* from, Use use) {
  constexpr int8x16_t kPowers = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0};
  constexpr Bytes kFirstInput = {0, 4, 8, 12, 16, 20, 24, 28, 1, 5, 9, 13, 17, 21, 25, 29};
  const Bytes orders[2] = {kFirstInput, kFirstInput + 2};
  const Bytes codes[2] = {load_picked(from + 64, orders[0]), load_picked(from + 64, orders[1])};
  UNROLL for (int half = 0; half < 2; ++half) {
    StripOf<Ints> strip;
    UNROLL for (int b = 0; b < 2; ++b) {
      const Bytes digits = load_picked(from + 32 * half, orders[b]);
      const int8x16_t powers = vqtbl1q_s8(kPowers, half_of(codes[b], half));
      const auto low = (int16x8_t)vmovl_u8(vget_low_u8(digits));
      const auto high = (int16x8_t)vmovl_high_u8(digits);
      strip.part[2 * b] = (Ints)vmulq_s16(low, vmovl_s8(vget_low_s8(powers)));
      strip.part[2 * b + 1] = (Ints)vmulq_s16(high, vmovl_high_s8(powers));
    }
    use(2 * half, strip);
  }
}

class IntegerCodebook {
 public:
  void set(int code, int16_t value) {
    low_bytes_[code] = value;
    high_bytes_[code] = value >> 8;
  }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    constexpr Bytes kFirstInput = {0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
    const Bytes both[2] = {load_picked(from, kFirstInput), load_picked(from, kFirstInput + 8)};
    UNROLL for (int half = 0; half < 2; ++half) {
      StripOf<Ints> strip;
      UNROLL for (int b = 0; b < 2; ++b) {
        const Bytes codes = half_of(both[b], half);
        const Bytes low = vqtbl1q_u8(low_bytes_, codes), high = vqtbl1q_u8(high_bytes_, codes);
        strip.part[2 * b] = (Ints)vzip1q_u8(low, high);
        strip.part[2 * b + 1] = (Ints)vzip2q_u8(low, high);
      }
      use(2 * half, strip);
    }
  }

 private:
  Bytes low_bytes_{}, high_bytes_{};
};

}  // namespace shardline::ISA
