// Activations as the products with a grouped matrix read them: each run's header, then its values.
#pragma once

#include "codes.h"
#include "reductions.h"

namespace shardline::ISA {

// A run adds (first + its products with what the reader gives) * scale * the group's scale,
// and total * the group's offset.
struct RunHeader {
  float scale;
  float total;
  uint32_t first;  // as a lane of a Sum. It takes away the zero that all groups share.
  uint32_t unused;
};

template <class Sum>
using FactorOf = std::conditional_t<std::is_same_v<Sum, Floats>, float, int16_t>;

template <class Factor>
constexpr Index bytes_of_runs(Index runs, Index steps) {
  return runs * sizeof(RunHeader) + steps * kGroupStep * sizeof(Factor);
}

INLINE RunHeader write_run(const float* x, Index count, Meaning meaning, bool, float* to) {
  PartialSums sums;
  for (Index i = 0; i < count; i += kLanes) {
    store(to + i, load<Floats>(x + i));
    sums.add(load<Floats>(x + i));
  }
  const float total = sums.in_a_tree(), first = meaning.zero ? -meaning.zero * total : 0;
  return {meaning.unit, total, load<uint32_t>(&first), 0};
}

#ifdef HAVE_FIXED_POINT
constexpr int kLargestActivation = 127 * 256 + 127;  // two signed bytes hold it too

// The scale at which none of those activations exceeds `largest`. Its inverse is finite.
INLINE float scale_of(const float* x, Index count, int largest) {
  Ints peaks{};  // as integers, NaNs are the largest
  for (Index i = 0; i < count; i += kLanes) peaks = max(peaks, load<Ints>(x + i) & 0x7fffffff);
  const int32_t bits =
      fold<kLanes, int32_t>(&peaks, [](auto a, auto b) INLINE_LAMBDA { return max(a, b); });
  return load<float>(&bits) * (1.0f / largest) + 0x1p-100f;
}

INLINE uint32_t total_of(Words lanes) {
  return fold<kLanes, uint32_t>(&lanes, [](auto a, auto b) INLINE_LAMBDA { return a + b; });
}

INLINE RunHeader write_run(const float* x, Index count, Meaning meaning,
                           [[maybe_unused]] bool as_bytes, int16_t* to) {
  using Narrow = VectorOf<int16_t, kLanes>::Type;
  const float scale = scale_of(x, count, kLargestActivation), inverse = 1.0f / scale;
  Words sums{};
  for (Index i = 0; i < count; i += kLanes) {
    const Ints rounded = round_to_ints(load<Floats>(x + i) * inverse);
    Shorts narrowed = to_shorts(rounded, rounded);
#ifdef HAVE_BYTE_PRODUCTS
    if (as_bytes) narrowed = split_into_bytes(narrowed);
#endif
    store(to + i, load<Narrow>(&narrowed));
    sums += (Words)max(rounded, INT16_MIN - Ints{});  // as it is stored
  }
  const uint32_t sum = total_of(sums);
  return {scale * meaning.unit, static_cast<int32_t>(sum) * scale, -meaning.zero * sum, 0};
}
#endif

// Calls `use(values, steps)` with the activations of each run of a row.
template <class Use>
INLINE void for_each_run(const Matrix& matrix, const float* x, Use use) {
  const Grouping& grouping = *matrix.grouping;
  Index place = 0;
  for (const Run* run = grouping.runs; run < grouping.runs + grouping.run_count; ++run) {
    const Index count = run->steps * kGroupStep;
    float gathered[kScaleBlock];
    const bool in_place = !grouping.order && place + count <= matrix.inputs;
    for (Index i = 0; !in_place && i < count; ++i) {
      const Index input = grouping.order ? grouping.order[place + i] : place + i;
      gathered[i] = 0 <= input && input < matrix.inputs ? x[input] : 0;
    }
    use(in_place ? x + place : gathered, run->steps);
    place += count;
  }
}

template <class Factor>
void write_row(const Matrix& matrix, Meaning meaning, bool as_bytes, const float* x,
               std::byte* to) {
  for_each_run(matrix, x, [&](const float* run, Index steps) INLINE_LAMBDA {
    auto* values = reinterpret_cast<Factor*>(to + sizeof(RunHeader));
    store(to, write_run(run, steps * kGroupStep, meaning, as_bytes, values));
    to += bytes_of_runs<Factor>(1, steps);
  });
}

}  // namespace shardline::ISA
