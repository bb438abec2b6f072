// From a Matrix to the format that reads it.
#pragma once

#include "fixed_point.h"
#include "formats.h"

namespace shardline::ISA {

template <class Use>
void with_format_of(const Matrix& matrix, Use use) {
  switch (matrix.format) {
#ifdef HAVE_FIXED_POINT
    case Format::fixed_bfloat16:
      return use(FixedBFloat16{});
    case Format::fixed_four_bit:
      return use(FixedFourBit(matrix.codebook));
#endif
    case Format::four_bit:
      return use(FourBit{Codebook(matrix.codebook)});
    case Format::int8:
      return use(Int8{});
    default:
      return with_float_format(matrix.format, use);
  }
}

}  // namespace shardline::ISA
