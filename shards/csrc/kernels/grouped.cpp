// Products with a grouped matrix.
//
// Each run's codes are multiplied as they are, and the group's factors are applied to the sum. A
// few rows decode in registers. For more, a chunk of runs is first decoded into the L1 cache.
#include <memory>

#include "activations.h"
#include "factors.h"
#include "pairs.h"

namespace shardline::ISA {
namespace {

template <class Sum>
constexpr int kStripInputs = sizeof(float) / sizeof(FactorOf<Sum>);

// Floats take twice the strips, which are not worth unrolling.
template <class Sum, class Use>
INLINE void for_each_strip(Use use) {
  if constexpr (std::is_same_v<Sum, Floats>) {
    _Pragma("GCC unroll 1") for (int quad = 0; quad < kQuads; ++quad) {
      UNROLL for (int input = 0; input < 4; ++input) use(quad, input);
    }
  } else {
    UNROLL for (int input = 0; input < kGroupStep; input += 2) use(input / 4, input % 4);
  }
}

// Reads steps that have been decoded, which lie in the order of their runs.
template <class SumType>
struct Decoded {
  using Sum = SumType;
  static constexpr Index kStepBytes = kGroupStep / kStripInputs<Sum> * sizeof(StripOf<Sum>);

  INLINE StripOf<Sum> strip(const std::byte* step, int quad, int input) const {
    StripOf<Sum> values;
    step += (4 * quad + input) * (sizeof values / kStripInputs<Sum>);
    UNROLL for (int i = 0; i < kParts; ++i) values.part[i] = load<Sum>(step + i * sizeof(Sum));
    return values;
  }
};

template <class Reader>
constexpr bool kIsDecoded = std::is_same_v<Reader, Decoded<typename Reader::Sum>>;

// The tallest tile. One that decodes in registers is compiled for each kind of code, so only the
// commonest have tall ones.
template <class Reader>
constexpr int tallest_tile() {
  using Sum = typename Reader::Sum;
  if (kIsDecoded<Reader>) return kMostRows<FactorOf<Sum>>;
  if constexpr (kReadsBytes<Reader>) return Reader::kTallestTile;
  if (std::is_same_v<Sum, Floats>) return Reader::kStepBytes == step_bytes_of(8) ? 2 : 1;
  return Reader::kStepBytes == step_bytes_of(4) ? kDecodingRows : 4;
}
template <class Reader>
constexpr int kHeight = tallest_tile<Reader>();

// Up to so many rows, each tile decodes for itself. Wide tiles of integers need no copy.
template <class Reader>
constexpr Index direct_rows() {
  if (std::is_same_v<typename Reader::Sum, Floats>) return kHeight<Reader>;
  return kTilePanels == 1 && !kReadsBytes<Reader> ? 8 : PTRDIFF_MAX;
}
template <class Reader>
constexpr Index kDirectRows = direct_rows<Reader>();

// The lines of each of the next two panels that a tile asks for in a step: at least its share.
template <class Reader>
constexpr int fetches_of(int panels) {
  if (kIsDecoded<Reader>) return std::is_same_v<typename Reader::Sum, Floats> ? 2 * panels : 1;
  return ceil_div(panels * Reader::kStepBytes, 2 * 64);
}

// Runs through the codes of the next pair of panels.
struct Cursor {
  const std::byte* next;
  Index panel_stride;
  Index advance;
};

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

template <int kRows, int kPanels, class Sum, class Reader>
INLINE void add_step(Tile<kRows, kPanels, Sum>& tile, const Reader& reader, const std::byte* step,
                     Index panel_stride, const std::byte* x, Index x_stride) {
  if constexpr (kReadsBytes<Reader>) {
    UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      UNROLL for (int i = 0; i < kParts; ++i) {
        Words quads[kQuads];
        UNROLL for (int quad = 0; quad < kQuads; ++quad) {
          quads[quad] = reader.codes.quad_part(step + panel * panel_stride, quad, i);
        }
        UNROLL for (int row = 0; row < kRows; ++row) {
          Sum& sum = tile.sums[row][panel].part[i];
          sum = add_byte_products(sum, quads, reader.codes.kLargest, x + row * x_stride);
        }
      }
    }
  } else {
    for_each_strip<Sum>([&](int quad, int input) INLINE_LAMBDA {
      StripOf<Sum> strips[kPanels];
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        strips[panel] = reader.strip(step + panel * panel_stride, quad, input);
      }
      UNROLL for (int row = 0; row < kRows; ++row) {
        const auto factor = factor_at(reinterpret_cast<const FactorOf<Sum>*>(x + row * x_stride) +
                                      4 * quad + input);
        UNROLL for (int panel = 0; panel < kPanels; ++panel) {
          add_products(tile.sums[row][panel], factor, strips[panel]);
        }
      }
    });
  }
}

// Returns the bytes of each row of x that it has read.
template <int kRows, int kPanels, class Reader>
__attribute__((noinline)) Index multiply_tile(const Reader& original, const Chunk& chunk,
                                              Cursor& cursor) {
  using Sum = typename Reader::Sum;
  constexpr int kFetches = fetches_of<Reader>(kPanels);
  const Reader reader = original;
  const Chunk own = chunk;
  Cursor ahead = cursor;
  const std::byte *x = own.x, *step = own.codes;
  const RunFactors* factors = own.factors;
  Tile<kRows, kPanels> totals;
  totals.load_from(own.sums, kPairWidth);
  for (const Run* run = own.runs; run < own.runs + own.count; ++run, factors += 2) {
    const auto header = [&own, first = x](int row) INLINE_LAMBDA {
      return reinterpret_cast<const RunHeader*>(first + row * own.x_stride);
    };
    Tile<kRows, kPanels, Sum> tile;
    tile.each([&](Sum& sum, int row, int, int)
                  INLINE_LAMBDA { sum = (Sum)(header(row)->first - Words{}); });
    x += sizeof(RunHeader);
    if constexpr (!kIsDecoded<Reader>) step = own.codes + run->first_step * Reader::kStepBytes;
    int steps = run->steps;
    do {
      UNROLL for (int i = 0; i < kFetches; ++i) {
        fetch_ahead(ahead.next + 64 * i);
        fetch_ahead(ahead.next + ahead.panel_stride + 64 * i);
      }
      ahead.next += ahead.advance;
      add_step(tile, reader, step, own.panel_stride, x, own.x_stride);
      x += kGroupStep * sizeof(FactorOf<Sum>);
      step += Reader::kStepBytes;
    } while (--steps);

    totals.each([&](Floats& total, int row, int panel, int lane) INLINE_LAMBDA {
      const Floats sum = __builtin_convertvector(tile.sums[row][panel].part[lane / kLanes], Floats);
      total =
          multiply_add(sum * header(row)->scale, factors[panel].scale.part[lane / kLanes], total);
    });
    if (!own.has_offsets) continue;
    totals.each([&](Floats& total, int row, int panel, int lane) INLINE_LAMBDA {
      total =
          multiply_add(splat(header(row)->total), factors[panel].offset.part[lane / kLanes], total);
    });
  }
  totals.store_to(own.sums, kPairWidth);
  cursor.next = ahead.next;
  return x - own.x;
}

template <class Reader>
__attribute__((noinline)) void decode(const Reader& original, const Chunk& chunk,
                                      const std::byte* __restrict codes, std::byte* __restrict to) {
  using Sum = typename Reader::Sum;
  const Reader reader = original;
  for (const Run *run = chunk.runs, *end = run + chunk.count; run < end; ++run) {
    const std::byte* step = codes + run->first_step * Reader::kStepBytes;
    for (int steps = run->steps; steps > 0; --steps, step += Reader::kStepBytes) {
      for_each_strip<Sum>([&](int quad, int input) INLINE_LAMBDA {
        const StripOf<Sum> strip = reader.strip(step, quad, input);
        UNROLL for (int i = 0; i < kParts; ++i, to += sizeof(Sum)) store(to, strip.part[i]);
      });
    }
  }
}

// A single row has too few sums to hide the latency of an addition, and takes two panels at once.
template <class Reader>
constexpr int panels_of(Index height) {
  return height == 1 && !kIsDecoded<Reader> ? 2 : kTilePanels;
}

// `panels` panels with all rows, in tiles of nearly equal height. Returns what they do.
template <class Reader>
Index multiply_rows(const Reader& reader, Chunk chunk, int panels, Index rows, Cursor& cursor) {
  Index read = 0;
  for (Index tiles = ceil_div(rows, kHeight<Reader>); tiles > 0; --tiles) {
    const Index height = ceil_div(rows, tiles);
    with_rows<kHeight<Reader>>(height, [&](auto n) {
      constexpr int kPanels = panels_of<Reader>(n());
      for (Chunk some = chunk; some.factors < chunk.factors + panels; some.factors += kPanels) {
        read = multiply_tile<n(), kPanels>(reader, some, cursor);
        some.codes += kPanels * chunk.panel_stride;
        some.sums += kPanels * kPanelWidth;
      }
    });
    chunk.x += height * chunk.x_stride;
    chunk.sums += height * kPairWidth;
    rows -= height;
  }
  return read;
}

template <class Reader>
Index decode_and_multiply(const Reader& reader, const Chunk& chunk, Index rows, std::byte* copy,
                          Cursor& cursor) {
  Index read = 0;
  Chunk decoded = chunk;
  decoded.codes = copy;
  decoded.panel_stride = kPanelCopyBytes;
  for (int first = 0; first < 2; first += kTilePanels) {
    for (int i = 0; i < kTilePanels; ++i) {
      decode(reader, chunk, chunk.codes + (first + i) * chunk.panel_stride,
             copy + i * kPanelCopyBytes);
    }
    read = multiply_rows(Decoded<typename Reader::Sum>{}, decoded, kTilePanels, rows, cursor);
    decoded.factors += kTilePanels;
    decoded.sums += kTilePanels * kPanelWidth;
  }
  return read;
}

// How many of the first `count` runs fit in so many steps.
Index runs_within(const Run* runs, Index count, Index steps) {
  Index fitting = 0;
  while (fitting < count && (steps -= runs[fitting].steps) >= 0) ++fitting;
  return fitting;
}

// `chunk` starts as all runs of a pair. Meanwhile the next pair is fetched.
template <class Reader>
void multiply_pair(const Reader& reader, const Grouping& grouping, Chunk chunk, Index rows,
                   bool direct, std::byte* scratch) {
  using Copy = Decoded<typename Reader::Sum>;
  const Index tiles = ceil_div(rows, direct ? kHeight<Reader> : kHeight<Copy>);
  const Index passes = tiles * 2 / (direct ? panels_of<Reader>(rows) : kTilePanels);
  const Index stride = chunk.panel_stride;
  Cursor cursor{chunk.codes + 2 * stride, stride,
                ceil_div(grouping.scales, passes * grouping.steps)};

  auto* factors = reinterpret_cast<RunFactors*>(scratch);
  chunk.factors = factors;
  for (Index left = grouping.run_count; left > 0; left -= chunk.count, chunk.runs += chunk.count) {
    chunk.count = min(left, kChunkRuns);
    if (!direct)
      chunk.count = runs_within(chunk.runs, chunk.count, kPanelCopyBytes / Copy::kStepBytes);
    decode_factors(grouping, chunk.codes, chunk.runs, chunk.count, factors);
    if (direct) {
      chunk.x += multiply_rows(reader, chunk, 2, rows, cursor);
    } else if constexpr (kDirectRows<Reader> < PTRDIFF_MAX) {
      chunk.x += decode_and_multiply(reader, chunk, rows, scratch + kFactorBytes, cursor);
    }
  }
}

}  // namespace

void multiply_grouped(Pool& pool, const Matrix& matrix, Activation activation, const float* x,
                      Outputs out, Index rows) {
#ifdef HAVE_FIXED_POINT
  const bool rounds = matrix.format == Format::grouped_a8;
  if (rounds && multiply_int8(pool, matrix, activation, x, out, rows)) return;
#endif
  const Grouping& grouping = *matrix.grouping;
  with_reader(
      matrix, matrix.format != Format::grouped, rows, [&](auto reader, Meaning meaning) {
        using Factor = FactorOf<typename decltype(reader)::Sum>;
        const bool direct = rows <= kDirectRows<decltype(reader)>;
        const bool as_bytes = kReadsBytes<decltype(reader)>;
        const Index stride = bytes_of_runs<Factor>(grouping.run_count, grouping.steps);
        const std::unique_ptr<std::byte[]> written(new std::byte[rows * stride]);
        const Index task_rows =
            ceil_div(8192, matrix.inputs + 1);  // fewer are not worth handing over
        pool.run(ceil_div(rows, task_rows), 0, [&](Index task, float*) {
          for (Index row = task * task_rows; row < min(rows, (task + 1) * task_rows); ++row) {
            write_row<Factor>(matrix, meaning, as_bytes, x + row * matrix.inputs,
                              &written[row * stride]);
          }
        });
        const auto add = [&](Piece piece, Piece, Index first, Index height, float* sums,
                             std::byte* scratch) {
          if (grouping.run_count == 0) return;
          const Chunk all{grouping.runs,
                          grouping.run_count,
                          &written[first * stride],
                          stride,
                          matrix.panels + 2 * piece.pair * grouping.panel_bytes,
                          grouping.panel_bytes,
                          nullptr,
                          has_offsets(grouping),
                          sums};
          multiply_pair(reader, grouping, all, height, direct, scratch);
        };
        for_each_pair<Factor, kFactorBytes + kCopyBytes>(pool, matrix, activation, 1, stride, out,
                                                         rows, add);
      });
}

}  // namespace shardline::ISA
