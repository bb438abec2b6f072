// The scales, zeros and minimums of a grouped matrix.
#pragma once

#include "float8.h"

namespace shardline::ISA {

// Calls `use(read)`, where read(from, index) is that strip of those at `from`. It also fetches what
// lies `ahead` bytes further on.
template <class Use>
INLINE void with_strips(Scale type, bool minimums, Index ahead, Use use) {
  const auto use_format = [&](auto format) INLINE_LAMBDA {
    use([=](const std::byte* from, Index index) INLINE_LAMBDA {
      Strip strip;
      fetch_ahead(from + index * format.kStepBytes + ahead);
      format.read(from + index * format.kStepBytes,
                  [&](int, Strip read) INLINE_LAMBDA { strip = read; });
      return strip;
    });
  };
  const auto use_bytes = [&](auto widen) INLINE_LAMBDA {
    use([=](const std::byte* from, Index index) INLINE_LAMBDA {
      fetch_ahead(from + index * kPanelWidth + ahead);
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
      return use_bytes([](Ints bytes) INLINE_LAMBDA {
        return (Floats)max((bytes & 255) << 23, (1 << 22) - Ints{});
      });
    case Scale::uint4:
      return use_bytes([=](Ints bytes)
                           INLINE_LAMBDA { return to_floats(bytes >> 4 * minimums & 15); });
  }
}

INLINE Strip load_factors(Scale type, bool minimums, const std::byte* from, Index index,
                          Index ahead = 0) {
  Strip strip{};
  with_strips(type, minimums, ahead, [&](auto read) INLINE_LAMBDA { strip = read(from, index); });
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

// The runs whose factors are decoded together, and the room that those take for a pair of panels.
constexpr Index kChunkRuns = 32;
constexpr Index kFactorBytes = kChunkRuns * 2 * sizeof(RunFactors);

inline bool has_offsets(const Grouping& grouping) { return grouping.zeros || grouping.minimums; }

// Fills [count, 2] for those runs of a pair of panels, and fetches the next pair's factors.
__attribute__((noinline)) inline void decode_factors(const Grouping& shared, const std::byte* pair,
                                                     const Run* runs, Index count,
                                                     RunFactors* __restrict out) {
  const Grouping grouping = shared;
  const std::byte* panels[] = {pair, pair + grouping.panel_bytes};
  const Index ahead = 2 * grouping.panel_bytes;
  for (const bool minimums : {false, true}) {
    const Index start = minimums ? grouping.minimums : grouping.scales;
    const Index supers = minimums ? grouping.super_minimums : grouping.super_scales;
    if (!start) break;
    const Run *run = runs, *end = runs + count;
    RunFactors* to = out;
    while (run < end) {
      const int32_t super_group = run->super_group;
      Strip outer[2];
      UNROLL for (int panel = 0; panel < 2; ++panel) {
        if (supers)
          outer[panel] =
              load_factors(grouping.super_type, false, panels[panel] + supers, super_group, ahead);
        UNROLL for (int i = 0; i < kParts; ++i) {
          if (!supers) outer[panel].part[i] = splat(1);
          if (grouping.super_divides && !minimums) outer[panel].part[i] = 1 / outer[panel].part[i];
        }
      }
      with_strips(grouping.scale_type, minimums, ahead, [&](auto read) INLINE_LAMBDA {
        do {
          UNROLL for (int panel = 0; panel < 2; ++panel, ++to) {
            const Strip inner = read(panels[panel] + start, run->group);
            Strip& factor = minimums ? to->offset : to->scale;
            UNROLL for (int i = 0; i < kParts; ++i) factor.part[i] =
                inner.part[i] * outer[panel].part[i];
          }
        } while (++run < end && run->super_group == super_group);
      });
    }
  }
  if (!grouping.zeros) return;
  for (const Run* run = runs; run < runs + count; ++run) {
    UNROLL for (int panel = 0; panel < 2; ++panel, ++out) {
      fetch_ahead(panels[panel] + grouping.zeros + run->group * kPanelWidth + ahead);
      UNROLL for (int i = 0; i < kParts; ++i) {
        const Floats minimum = grouping.minimums ? out->offset.part[i] : Floats{};
        out->offset.part[i] =
            minimum - load_zeros(grouping, panels[panel], run->group, i) * out->scale.part[i];
      }
    }
  }
}

}  // namespace shardline::ISA
