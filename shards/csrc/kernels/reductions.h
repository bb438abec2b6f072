// Sums and maxima along a row.
//
// The order of a sum decides its bits, so it may not follow the width of a vector. On every
// instruction set, element i goes to partial sum i % 8.
#pragma once

#include "simd.h"

namespace shardline::ISA {

constexpr int kPartialSums = 8;
constexpr int kSumLanes = kLanes < kPartialSums ? kLanes : kPartialSums;

template <class Element, int kCount>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(sizeof(Element) * kCount)));
};
using SumVector = VectorOf<float, kSumLanes>::Type;

// Combines the upper half of the lanes with the lower half, until one is left.
template <int kCount, class Element = float, class Combine>
INLINE Element fold(const void* lanes, Combine combine) {
  if constexpr (kCount == 1) {
    return load<Element>(lanes);
  } else {
    using Half = typename VectorOf<Element, kCount / 2>::Type;
    const auto* from = static_cast<const std::byte*>(lanes);
    const Half half = combine(load<Half>(from), load<Half>(from + sizeof(Half)));
    return fold<kCount / 2, Element>(&half, combine);
  }
}

INLINE float largest_lane(Floats x) {
  return fold<kLanes>(&x, [](auto a, auto b) INLINE_LAMBDA { return max(a, b); });
}

class PartialSums {
 public:
  // The row's next elements, as Floats or as a SumVector.
  template <class Vector>
  INLINE void add(Vector terms) {
    UNROLL for (std::size_t at = 0; at < sizeof terms; at += sizeof(SumVector)) {
      const SumVector sum = sums_[0] + load<SumVector>(reinterpret_cast<std::byte*>(&terms) + at);
      sums_[0] = sums_[kVectors - 1];  // two vectors take turns
      sums_[kVectors - 1] = sum;
    }
  }

  // Two orders in which to total them, after a multiple of 8 elements.
  INLINE float in_order() const {
    float total = 0;
    UNROLL for (int i = 0; i < kPartialSums; ++i) total += sums_[i / kSumLanes][i % kSumLanes];
    return total;
  }
  INLINE float in_a_tree() const {
    return fold<kPartialSums>(sums_, [](auto a, auto b) INLINE_LAMBDA { return a + b; });
  }

 private:
  static constexpr int kVectors = kPartialSums / kSumLanes;
  static_assert(kVectors <= 2);
  SumVector sums_[kVectors]{};
};

// The sum of term(x[i]); `term` takes a float or a vector.
template <class Term>
INLINE float sum_over(const float* x, Index count, Term term) {
  const Index whole = count / kPartialSums * kPartialSums;
  PartialSums sums;
  for (Index i = 0; i < whole; i += kSumLanes) sums.add(term(load<SumVector>(x + i)));
  float total = sums.in_order();
  for (Index i = whole; i < count; ++i) total += term(x[i]);
  return total;
}

template <class Body>
void for_each_row(Pool& pool, Index rows, Index width, Body body) {
  const Index rows_per_task = ceil_div(2048, width);  // less is not worth handing over
  pool.run(ceil_div(rows, rows_per_task), 0, [&](Index task, float*) {
    const Index end = min(rows, (task + 1) * rows_per_task);
    for (Index row = task * rows_per_task; row < end; ++row) body(row);
  });
}

}  // namespace shardline::ISA
