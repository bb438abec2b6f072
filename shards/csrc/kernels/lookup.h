// Tables of 16 entries that are held in registers, and read with shuffles.
// Codebook::read decodes one step of FourBit (formats.h).
#pragma once

#include "simd.h"

namespace shardline::ISA {

// One half of each byte: the low one if `half` is 0.
INLINE Bytes load_codes(const std::byte* from, int half) {
  return (Bytes)(load<Words>(from) >> 4 * half) & 15;
}

// `table` repeats its 16 entries, and the codes are below 16.
INLINE Bytes look_up_bytes(Bytes table, Bytes codes) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(__AVX2__)
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif defined(__aarch64__)
  return vqtbl1q_u8(table, codes);
#else
  for (int i = 0; i < 16; ++i) codes[i] = table[codes[i]];
  return codes;
#endif
}

// By the low 4 bits of each lane.
INLINE Floats look_up_floats(const float* table, Words codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)codes, load<Floats>(table));
#elif defined(__AVX2__)
  const Floats low = _mm256_permutevar8x32_ps(load<Floats>(table), (__m256i)codes);
  const Floats high = _mm256_permutevar8x32_ps(load<Floats>(table + 8), (__m256i)codes);
  return _mm256_blendv_ps(low, high, (Floats)(codes << 28));
#else
  codes &= 15;
  return Floats{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
#endif
}

#if defined(__AVX512F__)

// A step's codes, with an output's in each lane: those of inputs 0 to 3 at bits 0, 16, 4 and 20.
INLINE Words load_codes_by_output(const std::byte* from) {
  constexpr Words kOrder = {0x080000, 0x090001, 0x0a0002, 0x0b0003, 0x080000, 0x090001,
                            0x0a0002, 0x0b0003, 0x0c0004, 0x0d0005, 0x0e0006, 0x0f0007,
                            0x0c0004, 0x0d0005, 0x0e0006, 0x0f0007};
  return (Words)_mm512_shuffle_epi8(load_twice(from), (__m512i)kOrder);
}

// Sixteen floats are one vector, and a permutation reads only the low 4 bits of each index.
class Codebook {
 public:
  explicit Codebook(const float* values) : values_(load<Floats>(values)) {}

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    const Words codes = load_codes_by_output(from);
    UNROLL for (int input = 0; input < 4; ++input) {
      const Words index = codes >> (input % 2 * 16 + input / 2 * 4);
      use(input, Strip{{_mm512_permutexvar_ps((__m512i)index, values_)}});
    }
  }

 private:
  Floats values_;
};

#else

// Sixteen floats, looked up exactly. A byte shuffle reads a table of 16 bytes, so there is a table
// for each byte of a float, and the four results are interleaved.
class Codebook {
 public:
  explicit Codebook(const float* values) : values_(values) {
    for (int byte = 0; byte < 4; ++byte) {
      for (std::size_t i = 0; i < sizeof(Bytes); ++i) {
        planes_[byte][i] = reinterpret_cast<const uint8_t*>(values + i % 16)[byte];
      }
    }
  }

  template <class Use>
  INLINE void read(const std::byte* from, Use use) const {
    constexpr int kLoads = kParts / 2;
    UNROLL for (int half = 0; half < 2; ++half) {
      Strip strips[2];
      UNROLL for (int a = 0; a < kLoads; ++a) {
        Floats values[4];
        look_up(load_codes(from + a * sizeof(Bytes), half), values);
        UNROLL for (int j = 0; j < 4; ++j) strips[j / 2].part[j % 2 * kLoads + a] = values[j];
      }
      use(2 * half, strips[0]);
      use(2 * half + 1, strips[1]);
    }
  }

 private:
  // Within each 128 bits, out[j] gets the values of codes 4 * j to 4 * j + 3.
  INLINE void look_up(Bytes codes, Floats (&out)[4]) const {
#if defined(__AVX2__)
    __m256i b[4];
    UNROLL for (int i = 0; i < 4; ++i) b[i] =
        _mm256_shuffle_epi8((__m256i)planes_[i], (__m256i)codes);
    const __m256i low[2] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
    const __m256i high[2] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
    UNROLL for (int i = 0; i < 2; ++i) {
      out[2 * i] = (Floats)_mm256_unpacklo_epi16(low[i], high[i]);
      out[2 * i + 1] = (Floats)_mm256_unpackhi_epi16(low[i], high[i]);
    }
#elif defined(__aarch64__)
    uint8x16_t b[4];
    UNROLL for (int i = 0; i < 4; ++i) b[i] = vqtbl1q_u8(planes_[i], codes);
    const uint8x16x2_t low = vzipq_u8(b[0], b[1]), high = vzipq_u8(b[2], b[3]);
    UNROLL for (int i = 0; i < 2; ++i) {
      out[2 * i] = (Floats)vzip1q_u16((uint16x8_t)low.val[i], (uint16x8_t)high.val[i]);
      out[2 * i + 1] = (Floats)vzip2q_u16((uint16x8_t)low.val[i], (uint16x8_t)high.val[i]);
    }
#else
    UNROLL for (int j = 0; j < 4; ++j) {
      out[j] = Floats{values_[codes[4 * j]], values_[codes[4 * j + 1]], values_[codes[4 * j + 2]],
                      values_[codes[4 * j + 3]]};
    }
#endif
  }

  Bytes planes_[4];
  const float* values_ __attribute__((unused));  // read where there is no byte shuffle
};

#endif

}  // namespace shardline::ISA
