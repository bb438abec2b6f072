// The codes of a grouped matrix. A step holds 16 inputs of a panel, as four quads of four inputs.
//
// Decoded, a quad has a byte for each code, and a 32-bit lane for each output. Stored, the quads of
// a step share bytes: a plane of b bits has 8 / b quads in each 64 bytes, the first lowest. A plane
// of one bit is 32 bytes, with outputs 8 to 15 in their high halves. The low plane comes first.
//
// 8-bit floats are stored as in a cache instead: input by input.
#pragma once

#include "fixed_point.h"
#include "float8.h"

#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
#include "integers/bytes.h"
#endif

namespace shardline::ISA {

constexpr int kQuads = kGroupStep / 4;
using Quad = StripOf<Words>;

// The byte of a lane that holds a quad's input. A mask then gives inputs 0 and 1, a shift 2 and 3.
constexpr int byte_of(int input) { return input % 2 * 2 + input / 2; }

constexpr int low_bits_of(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
constexpr Index step_bytes_of(int bits) { return kGroupStep * kPanelWidth * bits / 8; }

// Part `i` of a quad's bits in one plane, moved to bit kPlace of each byte.
template <int kBits, int kPlace>
INLINE Words load_plane(const std::byte* from, int quad, int i) {
  int shift = quad * kBits % 8 - kPlace;
  Words words;
  if constexpr (kBits > 1) {
    words = load<Words>(from + quad * kBits / 8 * sizeof(Quad) + i * sizeof(Words));
  } else {
#if defined(__AVX512F__)
    words = (Words)load_twice(from) >> Words{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4};
#else
    words = load<Words>(from + i % (kParts / 2) * sizeof(Words));
    shift += i / (kParts / 2) * 4;
#endif
  }
  return (shift < 0 ? words << -shift : words >> shift) & 0x01010101u * ((1 << kBits) - 1)
                                                              << kPlace;
}

// Codes that are, or stand for, integers from 0 to kLargest.
template <int kBits>
struct IntegerCodes {
  static constexpr Index kStepBytes = step_bytes_of(kBits);
  static constexpr int kLargest = (1 << kBits) - 1;

  INLINE Words quad_part(const std::byte* step, int quad, int i) const {
    constexpr int kLow = low_bits_of(kBits);
    Words codes = load_plane<kLow, 0>(step, quad, i);
    if constexpr (kBits > kLow) {
      codes |= load_plane<kBits - kLow, kLow>(step + step_bytes_of(kLow), quad, i);
    }
    return codes;
  }
};

// A codebook of small multiples of 1 / kDivisor turns codes into other integers.
template <int kBits, int kDivisor>
struct SmallCodebook {
  static constexpr Index kStepBytes = step_bytes_of(4);
  static constexpr int kLargest = (1 << kBits) - 1, kZero = kLargest / 2;
  static constexpr float kUnit = 1.0f / kDivisor;

  static bool holds(const float* values) {
    for (int code = 0; code < 16; ++code) {
      const float entry = values[code] / kUnit;
      if (!(-kZero <= entry && entry <= kZero + 1) || entry != static_cast<int>(entry)) return false;
    }
    return true;
  }

  explicit SmallCodebook(const float* values) {
    uint8_t entries[16];
    for (int code = 0; code < 16; ++code) entries[code] = values[code] / kUnit + kZero;
    for (std::size_t i = 0; i < sizeof table; ++i) table[i] = entries[i % 16];
  }

  INLINE Words quad_part(const std::byte* step, int quad, int i) const {
    return (Words)look_up_bytes(table, (Bytes)load_plane<4, 0>(step, quad, i));
  }

  Bytes table{};
};

using Fp4Codebook = SmallCodebook<5, 2>;  // FP4's
using Int4Codebook = SmallCodebook<6, 32>;  // that of --quantize int4

// A reader gives the strip of each input of a step's quads.
template <class Codes>
struct AsFloats {
  using Sum = Floats;
  static constexpr Index kStepBytes = Codes::kStepBytes;

  INLINE Strip strip(const std::byte* step, int quad, int input) const {
    Strip values;
    UNROLL for (int i = 0; i < kParts; ++i) {
      const Words bytes = codes.quad_part(step, quad, i);
      values.part[i] = to_floats((Ints)(bytes >> 8 * byte_of(input) & 255));
    }
    return values;
  }

  Codes codes;
};

struct AnyCodebook {
  using Sum = Floats;
  static constexpr Index kStepBytes = step_bytes_of(4);

  INLINE Strip strip(const std::byte* step, int quad, int input) const {
    Strip values;
    UNROLL for (int i = 0; i < kParts; ++i) {
      const auto words = load<Words>(step + quad / 2 * sizeof(Quad) + i * sizeof(Words));
      values.part[i] = look_up_floats(table, words >> (8 * byte_of(input) + quad % 2 * 4));
    }
    return values;
  }

  const float* table;
};

template <class Float8>
struct Float8Codes {
  using Sum = Floats;
  static constexpr Index kStepBytes = step_bytes_of(8);

  INLINE Strip strip(const std::byte* step, int quad, int input) const {
    return Float8::in_units(step + (4 * quad + input) * kPanelWidth);
  }
};

#ifdef HAVE_FIXED_POINT
// `input` is even, and a strip holds the next one too.
template <class Codes>
struct AsShorts {
  using Sum = Ints;
  static constexpr Index kStepBytes = Codes::kStepBytes;

  INLINE StripOf<Ints> strip(const std::byte* step, int quad, int input) const {
    using Pairs = uint16_t __attribute__((vector_size(sizeof(Words))));
    StripOf<Ints> pairs;
    UNROLL for (int i = 0; i < kParts; ++i) {
      const auto bytes = (Pairs)codes.quad_part(step, quad, i);
      pairs.part[i] = (Ints)(input ? bytes >> 8 : bytes & 255);
    }
    return strip_of_pairs(pairs);
  }

  Codes codes;
};
#endif

template <class Reader>
constexpr bool kReadsBytes = false;

#ifdef HAVE_BYTE_PRODUCTS
// Has no strips: its codes are multiplied as bytes (integers/bytes.h).
template <class Codes>
struct AsBytes {
  using Sum = Ints;
  static constexpr Index kStepBytes = Codes::kStepBytes;
  static constexpr int kTallestTile = kByteTileRows;
  Codes codes;
};

template <class Codes>
constexpr bool kReadsBytes<AsBytes<Codes>> = true;
#endif

// A code's value is (what its reader gives - zero) * unit.
struct Meaning {
  int zero;
  float unit;
};

// Calls `use(codes, meaning)`, if the matrix's codes stand for integers. Returns whether they do.
template <class Use>
bool with_integer_codes(const Matrix& matrix, Use use) {
  const Grouping& grouping = *matrix.grouping;
  const auto use_small = [&](auto codes) {
    use(codes, Meaning{codes.kZero, codes.kUnit});
    return true;
  };
  if (grouping.values == Values::codebook) {
    if (Fp4Codebook::holds(matrix.codebook)) return use_small(Fp4Codebook(matrix.codebook));
    return Int4Codebook::holds(matrix.codebook) && use_small(Int4Codebook(matrix.codebook));
  }
  if (grouping.values != Values::integer) return false;
  const Meaning meaning{grouping.zero, 1};
  if (grouping.bits == 2) use(IntegerCodes<2>{}, meaning);
  if (grouping.bits == 3) use(IntegerCodes<3>{}, meaning);
  if (grouping.bits == 4) use(IntegerCodes<4>{}, meaning);
  if (grouping.bits == 5) use(IntegerCodes<5>{}, meaning);
  if (grouping.bits == 6) use(IntegerCodes<6>{}, meaning);
  if (grouping.bits == 8) use(IntegerCodes<8>{}, meaning);
  return true;
}

// Calls `use(reader, meaning)`. Only codes that are integers can be read in fixed point.
template <class Use>
void with_reader(const Matrix& matrix, [[maybe_unused]] bool fixed, [[maybe_unused]] Index rows,
                 Use use) {
  const auto use_integers = [&](auto codes, Meaning meaning) {
#ifdef HAVE_BYTE_PRODUCTS
    if constexpr (decltype(codes)::kLargest <= kLargestByteCode) {
      const Meaning of_bytes{meaning.zero - byte_offset(codes.kLargest), meaning.unit};
      if (fixed && rows <= kMostByteRows) return use(AsBytes<decltype(codes)>{codes}, of_bytes);
    }
#endif
#ifdef HAVE_FIXED_POINT
    if (fixed) return use(AsShorts<decltype(codes)>{codes}, meaning);
#endif
    use(AsFloats<decltype(codes)>{codes}, meaning);
  };
  if (with_integer_codes(matrix, use_integers)) return;
  switch (matrix.grouping->values) {
    case Values::float8_e4m3fn:
      return use(Float8Codes<Float8E4M3>{}, Meaning{0, Float8E4M3::kUnit});
    case Values::float8_e5m2:
      return use(Float8Codes<Float8E5M2>{}, Meaning{0, Float8E5M2::kUnit});
    default:
      return use(AnyCodebook{matrix.codebook}, Meaning{0, 1});
  }
}

}  // namespace shardline::ISA
