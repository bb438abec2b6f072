// Turns activations and bfloat16 weights into fixed point.
#include "fixed_point.h"

#include "table.h"

#if defined(__AVX2__)
namespace shardline::ISA {
namespace {

// Combines all lanes, in a tree.
template <class Combine>
INLINE float across(Floats x, Combine combine) {
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0b01001110));
  return combine(x, _mm256_permute_ps(x, 0b10110001))[0];
}

INLINE void round_block(const float* x, FixedBlock& block) {
  // If a block's sizes add up to no more than this before they are rounded, no sum overflows.
  constexpr int kBudget = INT32_MAX / kLargestWeight - kScaleBlock;
  Floats totals{}, peaks{};
  UNROLL for (Index i = 0; i < kScaleBlock; i += kLanes) {
    const auto sizes = (Floats)(load<Words>(x + i) & 0x7fffffff);
    totals += sizes;
    peaks = max(peaks, sizes);
  }
  const float total = across(totals, [](Floats a, Floats b) { return a + b; });
  const float peak = across(peaks, [](Floats a, Floats b) { return max(a, b); });
  // A NaN reaches the scale through `total`. The last term keeps the inverse finite.
  const float scale = max(peak * (1.0f / INT16_MAX), total * (1.0f / kBudget)) + 0x1p-100f;
  const float inverse = 1.0f / scale;
  UNROLL for (Index i = 0; i < kScaleBlock; i += 2 * kLanes) {
    const __m256i low = _mm256_cvtps_epi32(load<Floats>(x + i) * inverse);
    const __m256i high = _mm256_cvtps_epi32(load<Floats>(x + i + kLanes) * inverse);
    store(block.values + i, _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0b11011000));
  }
  block.scale = total == 0 ? 0 : scale;
}

constexpr int kPairs = kScaleBlock / 2;

// Eight outputs' weights for a block. A lane of pairs[i] holds those of inputs 2 * i and 2 * i + 1.
struct HalfBlock {
  HalfBlock(const uint16_t* rows, Index inputs) {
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
      digits |= ((Words)_mm256_cvtps_epi32(size) >> shift & 255) << place;
      codes |= ((Words)shift | bits >> 31 << 3) << place;
    }
  }

  Words pairs[kPairs];
  Words scale;  // as bfloat16
  Floats inverse;
};

void write_block(const uint16_t* rows, Index inputs, std::byte* to) {
  const HalfBlock first(rows, inputs), second(rows + kLanes * inputs, inputs);
  for (int pair = 0; pair < kPairs; pair += 2, to += FixedBFloat16::kStepBytes) {
    Words step_codes{};
    UNROLL for (int half = 0; half < 2; ++half) {
      Words digits[2], codes[2];
      first.encode(pair + half, digits[0], codes[0]);
      second.encode(pair + half, digits[1], codes[1]);
      store(to + 32 * half, digits[0] | digits[1] << 8);
      step_codes |= (codes[0] | codes[1] << 8) << 4 * half;
    }
    store(to + 64, step_codes);
  }
  store(to, first.scale | second.scale << 16);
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
