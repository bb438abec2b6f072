// Writes the codes of a grouped matrix, and reads back one output's weights.
#include "codes.h"

#include <memory>

#include "factors.h"
#include "table.h"

namespace shardline::ISA {
namespace {

// Adds a row of one plane of a Packed to `codes`, which has a byte for each input.
template <int kBits>
void unpack(const uint8_t* __restrict plane, Index row, Index inputs, int place,
            uint8_t* __restrict codes) {
  constexpr int kEach = 8 / kBits;
  const Index bytes = ceil_div(inputs, kEach);
  plane += row * bytes;
  for (Index at = 0; at < bytes; ++at) {
    UNROLL for (int i = 0; i < kEach; ++i) {
      codes[at * kEach + i] |= (plane[at] >> i * kBits & ((1 << kBits) - 1)) << place;
    }
  }
}

void unpack(int bits, const uint8_t* plane, Index row, Index inputs, int place, uint8_t* codes) {
  if (bits == 1) unpack<1>(plane, row, inputs, place, codes);
  if (bits == 2) unpack<2>(plane, row, inputs, place, codes);
  if (bits == 4) unpack<4>(plane, row, inputs, place, codes);
  if (bits == 8) unpack<8>(plane, row, inputs, place, codes);
}

// The reverse of load_plane, into zeros.
void store_plane(int bits, int place, const Quad& codes, int quad, std::byte* to) {
  const uint32_t mask = 0x01010101u * ((1 << bits) - 1);
  to += quad * bits / 8 * sizeof(Quad);
  UNROLL for (int i = 0; i < kParts; ++i) {
    const Words words = (codes.part[i] >> place & mask) << quad * bits % 8;
    if (bits > 1) {
      store(to + i * sizeof(Words), load<Words>(to + i * sizeof(Words)) | words);
      continue;
    }
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const int output = i * kLanes + lane;
      store<uint32_t>(to + output % 8 * 4,
                      load<uint32_t>(to + output % 8 * 4) | words[lane] << output / 8 * 4);
    }
  }
}

// `rows` has a byte for each code of the step, in rows that lie `stride` apart.
void write_step(const Grouping& grouping, const uint8_t* rows, Index stride, std::byte* to) {
  const int low = low_bits_of(grouping.bits), high = grouping.bits - low;
  if (grouping.values == Values::float8_e4m3fn || grouping.values == Values::float8_e5m2) {
    for (int output = 0; output < kPanelWidth; ++output) {
      UNROLL for (int input = 0; input < kGroupStep; ++input) {
        to[input * kPanelWidth + output] = std::byte{rows[output * stride + input]};
      }
    }
    return;
  }
  for (int quad = 0; quad < kQuads; ++quad) {
    Quad codes;
    UNROLL for (int i = 0; i < kParts; ++i) {
      Words words{};
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        words[lane] = load<uint32_t>(rows + (i * kLanes + lane) * stride + 4 * quad);
      }
      codes.part[i] =
          (words & 0xff0000ff) | (words >> 8 & 0xff00) | (words & 0xff00) << 8;  // byte_of
    }
    store_plane(low, 0, codes, quad, to);
    if (high) store_plane(high, low, codes, quad, to + step_bytes_of(low));
  }
}

}  // namespace

void pack_codes(const Grouping& grouping, const uint8_t* codes, const uint8_t* high_codes,
                const int64_t* rows, Index inputs, const int32_t* order, std::byte* out) {
  const Index steps = ceil_div(inputs, kGroupStep), step_bytes = step_bytes_of(grouping.bits);
  const Index stride = steps * kGroupStep + 64;  // so that rows seldom share a set of the cache
  const auto unpacked = std::make_unique<uint8_t[]>((kPanelWidth + 1) * stride);
  const int low = low_bits_of(grouping.bits);
  for (int output = 0; output < kPanelWidth; ++output) {
    uint8_t* row = &unpacked[output * stride];
    uint8_t* unsorted = order ? &unpacked[kPanelWidth * stride] : row;
    std::memset(unsorted, 0, stride);
    unpack(low, codes, rows[output], inputs, 0, unsorted);
    unpack(grouping.bits - low, high_codes, rows[output], inputs, low, unsorted);
    if (order) {
      for (Index i = 0; i < inputs; ++i) row[i] = unsorted[order[i]];
    }
  }
  std::memset(out, 0, steps * step_bytes);
  for (Index step = 0; step < steps; ++step) {
    write_step(grouping, &unpacked[step * kGroupStep], stride, out + step * step_bytes);
  }
}

// With the roundings that shardline_checkpoint/packing.py prescribes.
void read_grouped(const Matrix& matrix, Index output, float* out) {
  const Grouping& grouping = *matrix.grouping;
  const std::byte* panel = matrix.panels + output / kPanelWidth * grouping.panel_bytes;
  const Index part = output % kPanelWidth / kLanes, lane = output % kLanes;
  const auto factor = [&](const Run& run, bool minimums, Index start, Index supers) {
    const float inner =
        load_factors(grouping.scale_type, minimums, panel + start, run.group).part[part][lane];
    if (!supers) return inner;
    const float outer =
        load_factors(grouping.super_type, false, panel + supers, run.super_group).part[part][lane];
    return grouping.super_divides && !minimums ? inner / outer : inner * outer;
  };
  Index place = 0;
  for (const Run* run = grouping.runs; run < grouping.runs + grouping.run_count; ++run) {
    float values[kScaleBlock];
    with_reader(matrix, false, 1, [&](auto reader, Meaning meaning) {
      if constexpr (std::is_same_v<typename decltype(reader)::Sum, Floats>) {
        for (int i = 0; i < run->steps * kGroupStep; ++i) {
          const std::byte* step = panel + (run->first_step + i / kGroupStep) * reader.kStepBytes;
          values[i] = (reader.strip(step, i / 4 % kQuads, i % 4).part[part][lane] - meaning.zero) *
                      meaning.unit;
        }
      }
    });
    const float zero = grouping.zeros ? load_zeros(grouping, panel, run->group, part)[lane] : 0;
    const float scale = factor(*run, false, grouping.scales, grouping.super_scales);
    const float minimum =
        grouping.minimums ? factor(*run, true, grouping.minimums, grouping.super_minimums) : 0;
    for (int i = 0; i < run->steps * kGroupStep; ++i, ++place) {
      const Index input = grouping.order ? grouping.order[place] : place;
      if (0 <= input && input < matrix.inputs) out[input] = (values[i] - zero) * scale + minimum;
    }
  }
}

}  // namespace shardline::ISA
