// The scales, zeros and minimums of a grouped matrix.
#pragma once

#include "float8.h"

namespace shardline::ISA {

// Calls `use(read)`, where read(index) is that strip of those at `from`.
template <class Use>
INLINE void with_strips(Scale type, bool minimums, const std::byte* from, Use use) {
  const auto use_format = [&](auto format) INLINE_LAMBDA {
    use([=](Index index) INLINE_LAMBDA {
      Strip strip;
      format.read(from + index * format.kStepBytes, [&](int, Strip read) INLINE_LAMBDA { strip = read; });
      return strip;
    });
  };
  const auto use_bytes = [&](auto widen) INLINE_LAMBDA {
    use([=](Index index) INLINE_LAMBDA {
      Strip strip;
      UNROLL for (int i = 0; i < kParts; ++i) {
        strip.part[i] = widen(widen_int8(from + index * kPanelWidth + i * kLanes));
      }
      return strip;
    });
  };
  switch (type) {
    case Scale::float32:
      return use_format(Float32{});
    case Scale::float16:
      return use_format(Float16{});
    case Scale::bfloat16:
      return use_format(BFloat16{});
    case Scale::float8_e4m3fn:
      return use_format(Float8E4M3{});
    case Scale::int8:
      return use_format(Int8{});
    case Scale::float8_e8m0fnu:  // 0 is 2^-127. Its NaN becomes an infinity.
      return use_bytes([](Ints bytes) INLINE_LAMBDA { return (Floats)max((bytes & 255) << 23, (1 << 22) - Ints{}); });
    case Scale::uint4:
      return use_bytes([=](Ints bytes) INLINE_LAMBDA { return to_floats(bytes >> 4 * minimums & 15); });
  }
}

inline Strip load_factors(Scale type, bool minimums, const std::byte* from, Index index) {
  Strip strip{};
  with_strips(type, minimums, from, [&](auto read) INLINE_LAMBDA { strip = read(index); });
  return strip;
}

INLINE Floats load_zeros(const Grouping& grouping, const std::byte* panel, Index group, int part) {
  return to_floats(widen_int8(panel + grouping.zeros + group * kPanelWidth + part * kLanes) & 255);
}

// For one run and panel, weight = value * scale + offset.
struct RunFactors {
  Strip scale;
  Strip offset;
};

inline bool has_offsets(const Grouping& grouping) { return grouping.zeros || grouping.minimums; }

// Fills out[2 * i] for each of the runs, so that a pair's panels can take turns.
inline void decode_factors(const Grouping& grouping, const std::byte* panel, const Run* runs,
                           Index count, RunFactors* out) {
  for (const bool minimums : {false, true}) {
    const Index start = minimums ? grouping.minimums : grouping.scales;
    const Index supers = minimums ? grouping.super_minimums : grouping.super_scales;
    if (!start) break;
    with_strips(grouping.scale_type, minimums, panel + start, [&](auto read) INLINE_LAMBDA {
      for (Index run = 0; run < count;) {
        const int32_t super_group = runs[run].super_group;
        Strip outer;
        if (supers) outer = load_factors(grouping.super_type, false, panel + supers, super_group);
        UNROLL for (int i = 0; i < kParts; ++i) {
          if (!supers) outer.part[i] = splat(1);
          if (grouping.super_divides && !minimums) outer.part[i] = 1 / outer.part[i];
        }
        do {
          const Strip inner = read(runs[run].group);
          Strip& to = minimums ? out[2 * run].offset : out[2 * run].scale;
          UNROLL for (int i = 0; i < kParts; ++i) to.part[i] = inner.part[i] * outer.part[i];
        } while (++run < count && runs[run].super_group == super_group);
      }
    });
  }
  if (!grouping.zeros) return;
  for (Index run = 0; run < count; ++run) {
    RunFactors& to = out[2 * run];
    UNROLL for (int i = 0; i < kParts; ++i) {
      const Floats minimum = grouping.minimums ? to.offset.part[i] : Floats{};
      to.offset.part[i] = minimum - load_zeros(grouping, panel, runs[run].group, i) * to.scale.part[i];
    }
  }
}

}  // namespace shardline::ISA
