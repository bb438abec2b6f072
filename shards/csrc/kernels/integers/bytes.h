// Products of byte codes with 16-bit activations. The codes need no widening. Each activation is
// split into two signed bytes, and the sum is still exact.
#pragma once

#include "kernels/lookup.h"

#define HAVE_BYTE_PRODUCTS

namespace shardline::ISA {

#if defined(__aarch64__)
// A dot product does four times the work of a widening one, at twice the rate. So it suits any
// number of rows. Both its operands are signed.
constexpr Index kMostByteRows = PTRDIFF_MAX;
constexpr int kByteTileRows = 4;
constexpr int byte_offset(int largest) { return largest > 127 ? 128 : 0; }
#else
constexpr Index kMostByteRows = 2;  // more rows share the widening to 16 bits
constexpr int kByteTileRows = 2;
constexpr int byte_offset(int) { return 0; }
#endif

#if defined(__AVX512VNNI__) || defined(__aarch64__)
constexpr int kLargestByteCode = 255;
#else
constexpr int kLargestByteCode = 63;  // sums of larger ones would not fit in 16 bits
#endif

// Four activations become their low bytes and then their high bytes, in the order of a quad's.
INLINE Shorts split_into_bytes(Shorts values) {
  constexpr uint8_t kOrder[16] = {0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15};
  Bytes order{};
  UNROLL for (int i = 0; i < 4 * kLanes; i += 16)
      std::memcpy(reinterpret_cast<uint8_t*>(&order) + i, kOrder, 16);
  return (Shorts)look_up_bytes((Bytes)((values + 128) ^ 128), order);
}

#if defined(__aarch64__)
// Adds the products of four quads, less byte_offset(largest), with 16 split activations.
INLINE Ints add_byte_products(Ints sum, const Words (&quads)[4], int largest, const std::byte* x) {
  Ints high{};
  UNROLL for (int quad = 0; quad < 4; quad += 2) {
    const auto factors = load<int8x16_t>(x + 8 * quad);
    const auto first = (int8x16_t)(quads[quad] ^ 0x01010101u * byte_offset(largest));
    const auto second = (int8x16_t)(quads[quad + 1] ^ 0x01010101u * byte_offset(largest));
    sum = vdotq_laneq_s32(vdotq_laneq_s32(sum, first, factors, 0), second, factors, 2);
    high = vdotq_laneq_s32(vdotq_laneq_s32(high, first, factors, 1), second, factors, 3);
  }
  return (Ints)((Words)sum + ((Words)high << 8));
}
#else
// Sums of two neighbouring products. Of the bytes, `a`'s are unsigned and `b`'s signed.
#if defined(__AVX512F__)
INLINE Shorts multiply_pairs(Bytes a, Ints b) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
INLINE Ints multiply_pairs(Shorts a, Shorts b) {
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
#else
INLINE Shorts multiply_pairs(Bytes a, Ints b) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
INLINE Ints multiply_pairs(Shorts a, Shorts b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
#endif

// Adds the products of four quads, whose codes are at most `largest`, with 16 split activations.
INLINE Ints add_byte_products(Ints sum, const Words (&quads)[4], [[maybe_unused]] int largest,
                              const std::byte* x) {
  const auto factor = [&](int quad, int high)
                          INLINE_LAMBDA { return load<int32_t>(x + 8 * quad + 4 * high) - Ints{}; };
#if defined(__AVX512VNNI__)
  __m512i low = (__m512i)sum, high{};
  UNROLL for (int quad = 0; quad < 4; ++quad) {
    low = _mm512_dpbusd_epi32(low, (__m512i)quads[quad], (__m512i)factor(quad, 0));
    high = _mm512_dpbusd_epi32(high, (__m512i)quads[quad], (__m512i)factor(quad, 1));
  }
  return (Ints)((Words)low + ((Words)high << 8));
#else
  const int together = largest < 32 ? 4 : 2;
  UNROLL for (int first = 0; first < 4; first += together) {
    UNROLL for (int high = 0; high < 2; ++high) {
      Shorts pairs{};
      const Shorts weight = high ? Shorts{} + 256 : Shorts{} + 1;
      UNROLL for (int quad = first; quad < first + together; ++quad) {
        pairs += multiply_pairs((Bytes)quads[quad], factor(quad, high));
      }
      sum += multiply_pairs(pairs, weight);
    }
  }
  return sum;
#endif
}
#endif

}  // namespace shardline::ISA
