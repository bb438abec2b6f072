// Turns activations and bfloat16 weights into fixed point.
#include "fixed_point.h"

#include "reductions.h"
#include "table.h"

#ifdef HAVE_FIXED_POINT
namespace shardline::ISA {
namespace {

INLINE void round_block(const float* x, FixedBlock& block) {
  // If a block's sizes add up to no more than this before they are rounded, no sum overflows.
  constexpr int kBudget = INT32_MAX / kLargestWeight - kScaleBlock;
  PartialSums totals;
  Floats peaks{};
  UNROLL for (Index i = 0; i < kScaleBlock; i += kLanes) {
    const auto sizes = (Floats)(load<Words>(x + i) & 0x7fffffff);
    totals.add(sizes);
    peaks = max(peaks, sizes);
  }
  const float total = totals.in_a_tree(), peak = largest_lane(peaks);
  // A NaN reaches the scale through `total`. The last term keeps the inverse finite.
  const float scale = max(peak * (1.0f / INT16_MAX), total * (1.0f / kBudget)) + 0x1p-100f;
  const float inverse = 1.0f / scale;
  UNROLL for (Index i = 0; i < kScaleBlock; i += 2 * kLanes) {
    const Ints low = round_to_ints(load<Floats>(x + i) * inverse);
    const Ints high = round_to_ints(load<Floats>(x + i + kLanes) * inverse);
    store(block.values + i, to_shorts(low, high));
  }
  block.scale = total == 0 ? 0 : scale;
}

constexpr int kPairs = kScaleBlock / 2;

// kLanes outputs' weights for a block. A lane of pairs[i] has those of inputs 2 * i and 2 * i + 1.
struct BlockPart {
  void gather(const uint16_t* rows, Index inputs) {
    Ints largest{};
    for (int i = 0; i < kPairs; ++i) {
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        pairs[i][lane] = load<uint32_t>(rows + lane * inputs + 2 * i);
      }
      largest = max(largest, max((Ints)(pairs[i] >> 7 & 255), (Ints)(pairs[i] >> 23 & 255)));
    }
    // The unit is the last digit of the largest weight, kLargestShift places further on.
    const Ints exponent = max(largest - (7 + kLargestShift), 1 - Ints{});
    inverse = (Floats)((254 - exponent) << 23);
    scale = (Words)((largest == 255 ? largest : exponent) << 7);  // nothing finite comes of a NaN
  }

  // The significands and the codes of pairs[i], in the low byte of each 16 bits.
  INLINE void encode(int i, Words& digits, Words& codes) const {
    digits = codes = Words{};
    UNROLL for (int place = 0; place < 32; place += 16) {
      const Words bits = pairs[i] >> place << 16;
      const Floats size = (Floats)(bits & 0x7fffffff) * inverse;
      const Ints shift = min(max(((Ints)size >> 23) - (127 + 7), Ints{}), kLargestShift - Ints{});
      digits |= ((Words)round_to_ints(size) >> shift & 255) << place;
      codes |= ((Words)shift | bits >> 31 << 3) << place;
    }
  }

  Words pairs[kPairs];
  Words scale;  // as bfloat16
  Floats inverse;
};

// Stores eight words, each with output a in its low bits and output a + 8 from bit `shift` on.
INLINE void store_merged(std::byte* to, const StripOf<Words>& strip, int shift) {
  using Half = VectorOf<uint32_t, kSumLanes>::Type;
  const auto* from = reinterpret_cast<const std::byte*>(&strip);
  UNROLL for (std::size_t at = 0; at < 32; at += sizeof(Half)) {
    store(to + at, load<Half>(from + at) | load<Half>(from + 32 + at) << shift);
  }
}

void write_block(const uint16_t* rows, Index inputs, std::byte* to) {
  BlockPart parts[kParts];
  StripOf<Words> scales;
  UNROLL for (int i = 0; i < kParts; ++i) {
    parts[i].gather(rows + i * kLanes * inputs, inputs);
    scales.part[i] = parts[i].scale;
  }
  for (int pair = 0; pair < kPairs; pair += 2, to += FixedBFloat16::kStepBytes) {
    StripOf<Words> step_codes{};
    UNROLL for (int half = 0; half < 2; ++half) {
      StripOf<Words> digits;
      UNROLL for (int i = 0; i < kParts; ++i) {
        Words codes;
        parts[i].encode(pair + half, digits.part[i], codes);
        step_codes.part[i] |= codes << 4 * half;
      }
      store_merged(to + 32 * half, digits, 8);
    }
    store_merged(to + 64, step_codes, 8);
  }
  store_merged(to, scales, 16);
}

}  // namespace

std::unique_ptr<FixedBlock[]> to_fixed_point(Pool& pool, const float* x, Index count) {
  constexpr Index kTaskBlocks = 256;  // fewer are not worth handing over
  const Index total = count / kScaleBlock;
  std::unique_ptr<FixedBlock[]> blocks(new FixedBlock[total + 1]);
  pool.run(ceil_div(total, kTaskBlocks), 0, [&](Index task, float*) {
    const Index end = min(total, (task + 1) * kTaskBlocks);
    for (Index i = task * kTaskBlocks; i < end; ++i) round_block(x + i * kScaleBlock, blocks[i]);
  });
  return blocks;
}

void pack_fixed_bfloat16(const uint16_t* rows, Index panels, Index inputs, std::byte* out) {
  for (Index panel = 0; panel < panels; ++panel, rows += kPanelWidth * inputs) {
    for (Index input = 0; input < inputs; input += kScaleBlock) {
      write_block(rows + input, inputs, out);
      out += bytes_of<FixedBFloat16>(kScaleBlock);
    }
  }
}

}  // namespace shardline::ISA
#endif
