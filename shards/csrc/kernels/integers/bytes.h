// Products of byte codes with 16-bit activations, on x86-64. The codes need no widening, which
// suits few rows. Each activation is split into two signed bytes, and the sum is still exact.
#pragma once

#include "kernels/lookup.h"

#define HAVE_BYTE_PRODUCTS

namespace shardline::ISA {

#if defined(__AVX512VNNI__)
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

}  // namespace shardline::ISA
