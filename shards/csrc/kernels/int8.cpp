// Products of a grouped matrix with activations that are rounded to 8 bits.
//
// The loop takes one run of a panel at a time. A few rows decode it in registers. For more, it is
// decoded once, and the whole band passes it.
#include <memory>

#include "activations.h"
#include "factors.h"
#include "pairs.h"

#ifdef HAVE_FIXED_POINT
#include "integers/int8.h"

namespace shardline::ISA {
namespace {

// One row's activations for one run. The rows of a run lie side by side.
struct RoundedRun {
  int8_t values[2 * kGroupStep];  // in the order of a quad's bytes
  float scale;
  float total;  // of values * scale
};

INLINE void round_run(const float* x, Index count, RoundedRun& to) {
  constexpr uint32_t kLowBytes = 0x0c040800;  // of lanes 0, 2, 1 and 3, as byte_of has them
  const float scale = scale_of(x, count, kLargestInt8), inverse = 1.0f / scale;
  Words sums{};
  for (Index i = 0; i < count; i += kLanes) {
    // A NaN would round to INT32_MIN. Then the scale is not finite either.
    const Ints rounded = max(round_to_ints(load<Floats>(x + i) * inverse), -kLargestInt8 - Ints{});
    const auto quads = (Words)look_up_bytes((Bytes)rounded, (Bytes)(kLowBytes - Words{}));
    UNROLL for (int lane = 0; lane < kLanes; lane += 4) store(to.values + i + lane, +quads[lane]);
    sums += (Words)rounded;
  }
  to.scale = scale;
  to.total = static_cast<int32_t>(total_of(sums)) * scale;
}

// Adds one run of a panel to some rows' totals. `codes_of(quad, i)` is part i of a quad.
template <int kRows, int kSteps, int kLargest, class CodesOf>
INLINE void add_rows(CodesOf codes_of, const RunFactors& factors, const RoundedRun* x,
                     float* totals) {
  constexpr int kCount = kSteps * kQuads, kTogether = std::min(kCount, quads_together(kLargest));
  Tile<kRows, 1, Ints> tile;
  tile.clear();
  UNROLL for (int first = 0; first < kCount; first += kTogether) {
    QuadSum sums[kRows][kParts]{};
    UNROLL for (int quad = first; quad < first + kTogether; ++quad) {
      Quad codes;
      UNROLL for (int i = 0; i < kParts; ++i) codes.part[i] = codes_of(quad, i);
      UNROLL for (int row = 0; row < kRows; ++row) {
        UNROLL for (int i = 0; i < kParts; ++i) {
          add_quad(sums[row][i], codes.part[i], x[row].values, quad);
        }
      }
    }
    tile.each([&](Ints& sum, int row, int, int lane)
                  INLINE_LAMBDA { sum += widen(sums[row][lane / kLanes]); });
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    const Floats scale = splat(x[row].scale), total = splat(x[row].total);
    UNROLL for (int i = 0; i < kParts; ++i) {
      float* to = totals + row * kPairWidth + i * kLanes;
      const Floats shifted = multiply_add(total, factors.offset.part[i], load<Floats>(to));
      const Floats sum = to_floats(tile.sums[row][0].part[i]);
      store(to, multiply_add(sum, scale * factors.scale.part[i], shifted));
    }
  }
}

// A pair of panels, and a band of rows.
struct Operands {
  const std::byte* panels;
  Index panel_stride;
  bool has_offsets;
  Meaning meaning;
  const RoundedRun* x;
  Index x_stride;  // from run to run
  Index rows;
  float* sums;  // [rows, 32]
};

// From the factors of a code's value to those of what is read.
INLINE RunFactors of_codes(const RunFactors& of_values, const Operands& own) {
  RunFactors factors;
  UNROLL for (int i = 0; i < kParts; ++i) {
    const Floats scale = of_values.scale.part[i] * own.meaning.unit;
    const Floats offset = own.has_offsets ? of_values.offset.part[i] : Floats{};
    factors.scale.part[i] = scale;
    factors.offset.part[i] = multiply_add(scale, splat(-own.meaning.zero), offset);
  }
  return factors;
}

// Meanwhile the same run of the next pair is fetched, evenly and from its two panels in turn.
// Memory serves bursts a tenth slower.
template <int kRows, int kSteps, class Codes>
INLINE void add_run(const Codes& codes, const Operands& own, Run run, const RunFactors* pair) {
  constexpr int kCount = kSteps * kQuads, kLines = ceil_div(kSteps * Codes::kStepBytes, 64);
  const std::byte* step = own.panels + run.first_step * Codes::kStepBytes;
  Prefetch prefetch{step + 2 * own.panel_stride, own.panel_stride, 64 - own.panel_stride};
  for (int panel = 0; panel < 2; ++panel, step += own.panel_stride) {
    const RunFactors factors = of_codes(pair[panel], own);
    float* sums = own.sums + panel * kPanelWidth;
    const auto decode = [&](int quad, int i) INLINE_LAMBDA {
      // True for kLines of the kCount quads, evenly spaced.
      if (i == 0 && quad * kLines % kCount < kLines) prefetch.step();
      return codes.quad_part(step + quad / kQuads * Codes::kStepBytes, quad % kQuads, i);
    };
    if constexpr (kRows <= kDecodingRows) {
      add_rows<kRows, kSteps, Codes::kLargest>(decode, factors, own.x, sums);
    } else {
      Quad quads[kCount];
      UNROLL for (int i = 0; i < kParts; ++i) {
        UNROLL for (int quad = 0; quad < kCount; ++quad) quads[quad].part[i] = decode(quad, i);
      }
      const auto decoded = [&](int quad, int i) INLINE_LAMBDA { return quads[quad].part[i]; };
      Index row = 0;
      for (; row + kDecodingRows <= own.rows; row += kDecodingRows) {
        asm volatile("" : "+m"(quads));  // or GCC keeps them in registers, and spills the sums
        add_rows<kDecodingRows, kSteps, Codes::kLargest>(decoded, factors, own.x + row,
                                                         sums + row * kPairWidth);
      }
      for (; row < own.rows; ++row) {
        add_rows<1, kSteps, Codes::kLargest>(decoded, factors, own.x + row,
                                             sums + row * kPairWidth);
      }
    }
  }
}

// A kRows beyond kDecodingRows stands for any number.
template <int kRows, class Codes>
__attribute__((noinline)) void multiply_pair(const Codes& original, const Grouping& grouping,
                                             const Operands& operands, RunFactors* factors) {
  const Codes codes = original;
  Operands own = operands;
  for (Index first = 0; first < grouping.run_count; first += kChunkRuns) {
    const Run* runs = grouping.runs + first;
    const Index count = min(kChunkRuns, grouping.run_count - first);
    decode_factors(grouping, own.panels, runs, count, factors);
    for (Index i = 0; i < count; ++i, own.x += own.x_stride) {
      if (runs[i].steps == 1) {
        add_run<kRows, 1>(codes, own, runs[i], factors + 2 * i);
      } else {
        add_run<kRows, 2>(codes, own, runs[i], factors + 2 * i);
      }
    }
  }
}

// [runs, rows].
std::unique_ptr<RoundedRun[]> round_rows(Pool& pool, const Matrix& matrix, const float* x,
                                         Index rows) {
  constexpr Index kTaskRows = 8;  // so that threads seldom write to one cache line
  std::unique_ptr<RoundedRun[]> rounded(new RoundedRun[matrix.grouping->run_count * rows]);
  pool.run(ceil_div(rows, kTaskRows), 0, [&](Index task, float*) {
    for (Index row = task * kTaskRows; row < min(rows, (task + 1) * kTaskRows); ++row) {
      Index at = row;
      for_each_run(matrix, x + row * matrix.inputs, [&](const float* run, Index steps) {
        round_run(run, steps * kGroupStep, rounded[at]);
        at += rows;
      });
    }
  });
  return rounded;
}

}  // namespace

bool multiply_int8(Pool& pool, const Matrix& matrix, Activation activation, const float* x,
                   Outputs out, Index rows) {
  const Grouping& grouping = *matrix.grouping;
  bool is_done = false;
  with_integer_codes(matrix, [&](auto codes, Meaning meaning) {
    if constexpr (decltype(codes)::kLargest < 64) {
      const auto rounded = round_rows(pool, matrix, x, rows);
      const auto add = [&](Piece piece, Piece, Index first, Index height, float* sums,
                           std::byte* scratch) {
        const Operands operands{matrix.panels + 2 * piece.pair * grouping.panel_bytes,
                                grouping.panel_bytes,
                                has_offsets(grouping),
                                meaning,
                                rounded.get() + first,
                                rows,
                                height,
                                sums};
        with_rows<kDecodingRows + 1>(height, [&](auto n) {
          multiply_pair<n()>(codes, grouping, operands, reinterpret_cast<RunFactors*>(scratch));
        });
      };
      // Each byte of x serves 32 products, so x need not stay in the cache, and bands are tall.
      for_each_pair<int8_t, kFactorBytes>(pool, matrix, activation, 1, 0, out, rows, add);
      is_done = true;
    }
  });
  return is_done;
}

}  // namespace shardline::ISA
#endif
