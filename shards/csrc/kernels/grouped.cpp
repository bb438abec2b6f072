// Products with a grouped matrix.
//
// Each run's codes are multiplied as they are, and the group's factors are applied to the sum. A few
// rows decode in registers. For more, a chunk of runs is first decoded into the L1 cache.
#include <array>
#include <memory>

#include "activations.h"
#include "factors.h"
#include "pairs.h"

namespace shardline::ISA {
namespace {

constexpr Index kChunkRuns = 32;
constexpr Index kFactorBytes = kChunkRuns * 2 * sizeof(RunFactors);

template <class Sum>
constexpr int kStripInputs = sizeof(float) / sizeof(FactorOf<Sum>);

// Reads steps that have been decoded, which lie in the order of their runs.
template <class SumType>
struct Decoded {
  using Sum = SumType;
  static constexpr Index kStepBytes = kGroupStep / kStripInputs<Sum> * sizeof(StripOf<Sum>);

  INLINE StripOf<Sum> strip(const std::byte* step, int input) const {
    StripOf<Sum> values;
    step += input / kStripInputs<Sum> * sizeof values;
    UNROLL for (int i = 0; i < kParts; ++i) values.part[i] = load<Sum>(step + i * sizeof(Sum));
    return values;
  }
};

template <class Reader>
constexpr bool kIsDecoded = std::is_same_v<Reader, Decoded<typename Reader::Sum>>;

// The lines that a tile asks for in each step.
template <class Reader>
constexpr int fetches_of(int panels) {
  return kIsDecoded<Reader> ? 2 : panels * ceil_div(Reader::kStepBytes + 24, 64);
}

// Some runs of one or two panels, and some rows.
struct Chunk {
  const Run* runs;
  Index count;
  const std::byte* x;
  Index x_stride;
  const std::byte* codes;
  Index panel_stride;
  const RunFactors* factors;  // [count, 2]
  bool has_offsets;
  float* sums;  // [rows, 32]
};

template <int kRows, int kPanels, class Reader>
__attribute__((noinline)) void multiply_tile(const Reader& original, const Chunk& chunk, Prefetch& cursor) {
  using Sum = typename Reader::Sum;
  using Factor = FactorOf<Sum>;
  constexpr int kFetches = fetches_of<Reader>(kPanels);
  const Reader reader = original;
  const Chunk own = chunk;
  Prefetch prefetch = cursor;
  const std::byte *x = own.x, *step = own.codes;
  const RunFactors* factors = own.factors;
  for (const Run* run = own.runs; run < own.runs + own.count; ++run, factors += 2) {
    const std::byte* header = x;
    const auto field = [&](int row, std::size_t offset) INLINE_LAMBDA { return header + row * own.x_stride + offset; };
    Tile<kRows, kPanels, Sum> tile;
    tile.each([&](Sum& sum, int row, int, int) INLINE_LAMBDA {
      sum = (Sum)(load<uint32_t>(field(row, offsetof(RunHeader, first))) - Words{});
    });
    x += sizeof(RunHeader);
    if constexpr (!kIsDecoded<Reader>) step = own.codes + run->first_step * Reader::kStepBytes;
    int steps = run->steps;
    do {
      UNROLL for (int i = 0; i < kFetches; ++i) prefetch.step();
      UNROLL for (int input = 0; input < kGroupStep; input += kStripInputs<Sum>) {
        StripOf<Sum> strips[kPanels];
        UNROLL for (int panel = 0; panel < kPanels; ++panel) {
          strips[panel] = reader.strip(step + panel * own.panel_stride, input);
        }
        UNROLL for (int row = 0; row < kRows; ++row) {
          const auto factor = factor_at(reinterpret_cast<const Factor*>(x + row * own.x_stride) + input);
          UNROLL for (int panel = 0; panel < kPanels; ++panel) {
            add_products(tile.sums[row][panel], factor, strips[panel]);
          }
        }
      }
      x += kGroupStep * sizeof(Factor);
      step += Reader::kStepBytes;
    } while (--steps);

    const auto add = [&](auto with_offsets) INLINE_LAMBDA {
      tile.each([&](Sum& sum, int row, int panel, int lane) INLINE_LAMBDA {
        float* to = own.sums + row * kPairWidth + panel * kPanelWidth + lane;
        const Floats value = __builtin_convertvector(sum, Floats) * load<float>(field(row, offsetof(RunHeader, scale)));
        Floats total = multiply_add(value, factors[panel].scale.part[lane / kLanes], load<Floats>(to));
        if constexpr (with_offsets) {
          const Floats inputs = splat(load<float>(field(row, offsetof(RunHeader, total))));
          total = multiply_add(inputs, factors[panel].offset.part[lane / kLanes], total);
        }
        store(to, total);
      });
    };
    own.has_offsets ? add(std::true_type{}) : add(std::false_type{});
  }
  cursor = prefetch;
}

template <class Reader>
__attribute__((noinline)) void decode(const Reader& original, const Chunk& chunk, std::byte* to) {
  using Sum = typename Reader::Sum;
  const Reader reader = original;
  for (const Run *run = chunk.runs, *end = run + chunk.count; run < end; ++run) {
    const std::byte* step = chunk.codes + run->first_step * Reader::kStepBytes;
    for (int steps = run->steps; steps > 0; --steps, step += Reader::kStepBytes) {
      const auto held = load<std::array<std::byte, Reader::kStepBytes>>(step);  // `to` may alias
      UNROLL for (int input = 0; input < kGroupStep; input += kStripInputs<Sum>) {
        const StripOf<Sum> strip = reader.strip(held.data(), input);
        UNROLL for (int i = 0; i < kParts; ++i, to += sizeof(Sum)) store(to, strip.part[i]);
      }
    }
  }
}

// kTilePanels decoded panels with all rows, in tiles of nearly equal height.
template <class Sum>
void multiply_decoded(Chunk chunk, Index rows, Prefetch& prefetch) {
  constexpr int kMost = kMostRows<FactorOf<Sum>>;
  for (Index tiles = ceil_div(rows, kMost); tiles > 0; --tiles) {
    const Index height = ceil_div(rows, tiles);
    with_rows<kMost>(height, [&](auto n) { multiply_tile<n(), kTilePanels>(Decoded<Sum>{}, chunk, prefetch); });
    chunk.x += height * chunk.x_stride;
    chunk.sums += height * kPairWidth;
    rows -= height;
  }
}

// `chunk` starts as all runs of a pair. Meanwhile the next pair is fetched.
template <class Reader>
void multiply_pair(const Reader& reader, const Grouping& grouping, Chunk chunk, Index rows, std::byte* scratch) {
  using Sum = typename Reader::Sum;
  const bool direct = rows == 1;
  const Index tiles = ceil_div(rows, kMostRows<FactorOf<Sum>>) * 2 / kTilePanels;
  const Index fetches = direct ? fetches_of<Reader>(2) : tiles * fetches_of<Decoded<Sum>>(kTilePanels);
  const Index stride = chunk.panel_stride, advance = ceil_div(2 * stride, fetches * grouping.steps);
  Prefetch prefetch{chunk.codes + 2 * stride, stride, advance - stride};

  auto* factors = reinterpret_cast<RunFactors*>(scratch);
  std::byte* copy = scratch + kFactorBytes;
  const Index most_steps = direct ? grouping.steps : kPanelCopyBytes / Decoded<Sum>::kStepBytes;
  for (Index left = grouping.run_count; left > 0; left -= chunk.count) {
    Index steps = 0;
    for (chunk.count = 0; chunk.count < min(left, kChunkRuns); ++chunk.count) {
      if (steps + chunk.runs[chunk.count].steps > most_steps) break;
      steps += chunk.runs[chunk.count].steps;
    }
    for (int panel = 0; panel < 2; ++panel) {
      decode_factors(grouping, chunk.codes + panel * stride, chunk.runs, chunk.count, factors + panel);
    }
    chunk.factors = factors;
    if (direct) multiply_tile<1, 2>(reader, chunk, prefetch);
    for (int first = 0; !direct && first < 2; first += kTilePanels) {
      Chunk some = chunk;
      for (int panel = 0; panel < kTilePanels; ++panel) {
        some.codes = chunk.codes + (first + panel) * stride;
        decode(reader, some, copy + panel * kPanelCopyBytes);
      }
      some.codes = copy;
      some.panel_stride = kPanelCopyBytes;
      some.factors += first;
      some.sums += first * kPanelWidth;
      multiply_decoded<Sum>(some, rows, prefetch);
    }
    chunk.runs += chunk.count;
    chunk.x += bytes_of_runs<FactorOf<Sum>>(chunk.count, steps);
  }
}

}  // namespace

void multiply_grouped(Pool& pool, const Matrix& matrix, Activation activation, const float* x, Outputs out, Index rows) {
  const Grouping& grouping = *matrix.grouping;
  with_reader(matrix, matrix.format == Format::fixed_grouped, [&](auto reader, Meaning meaning) {
    using Factor = FactorOf<typename decltype(reader)::Sum>;
    const Index stride = bytes_of_runs<Factor>(grouping.run_count, grouping.steps);
    const std::unique_ptr<std::byte[]> written(new std::byte[rows * stride]);
    const Index task_rows = ceil_div(8192, matrix.inputs + 1);  // fewer are not worth handing over
    pool.run(ceil_div(rows, task_rows), 0, [&](Index task, float*) {
      for (Index row = task * task_rows; row < min(rows, (task + 1) * task_rows); ++row) {
        write_row<Factor>(matrix, meaning, x + row * matrix.inputs, &written[row * stride]);
      }
    });
    const auto add = [&](Index pair, Index first, Index height, float* sums, std::byte* scratch) {
      if (grouping.run_count == 0) return;
      const Chunk all{grouping.runs, grouping.run_count, &written[first * stride], stride, matrix.panels + 2 * pair * grouping.panel_bytes, grouping.panel_bytes, nullptr, has_offsets(grouping), sums};
      multiply_pair(reader, grouping, all, height, scratch);
    };
    for_each_pair<Factor, kFactorBytes + kCopyBytes>(pool, matrix, activation, stride, out, rows, add);
  });
}

}  // namespace shardline::ISA
