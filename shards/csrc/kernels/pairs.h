// How a product is divided into tasks, and finished. A task is a band of rows, and one pair of
// panels or a few. Long rows are taken a slice at a time, in order, which changes no sum.
#pragma once

#include <algorithm>

#include "functions.h"
#include "table.h"
#include "tile.h"

namespace shardline::ISA {

constexpr Index kBandBytes = 256 << 10;  // of x, which stays in the L2 cache while weights pass
constexpr Index kFewestBandRows = 24 * kTilePanels, kMostBandRows = 96;
constexpr Index kMostPairs = 8;  // in a task
// Of decoded weights, which stay in the L1 cache.
constexpr Index kCopyBytes = (kTilePanels == 1 ? 20 : 16) << 10;
constexpr Index kPanelCopyBytes = kCopyBytes / kTilePanels;

// Rows of floats often lie a multiple of 4 KiB apart, and an L1 cache may hold only 8 such lines.
template <class Factor>
constexpr int kMostRows = std::is_same_v<Factor, float> ? std::min(kTileRows, 8) : kTileRows;

inline Index outputs_of_pair(const Matrix& matrix) {
  return matrix.gated ? kPanelWidth : kPairWidth;
}

// Another core often holds these lines, and can give them up while the pair is multiplied.
inline void claim_outputs(const Matrix& matrix, Index pair, Index rows, Outputs out) {
  const Index width = outputs_of_pair(matrix);
  for (Index row = 0; row < rows; ++row) {
    for (Index at = pair * width; at < (pair + 1) * width; at += kPanelWidth) {
      __builtin_prefetch(out.data + row * out.stride + at, 1);
    }
  }
}

// Turns a pair's sums into outputs. Each pass is a plain loop, so that neighbouring rows overlap.
inline void finish(const Matrix& matrix, Activation activation, Index pair, float* sums, Index rows,
                   Outputs out) {
  const Index width = outputs_of_pair(matrix), outputs = matrix.outputs;
  const auto update = [&](Index columns, auto change) INLINE_LAMBDA {
    for (float* row = sums; row < sums + rows * kPairWidth; row += kPairWidth) {
      UNROLL for (Index at = 0; at < columns; at += kLanes) {
        store(row + at, change(load<Floats>(row + at), row, at));
      }
    }
  };
  if (const float* scales = matrix.scales) {
    update(kPairWidth, [&](Floats sum, float*, Index at) {
      return sum * load<Floats>(scales + pair * kPairWidth + at);
    });
  }
  if (const float* bias = matrix.bias) {
    update(kPairWidth, [&](Floats sum, float*, Index at) {
      return sum + load<Floats>(bias + pair * kPairWidth + at);
    });
  }
  if (matrix.gated) {
    update(kPanelWidth, [&](Floats sum, float* row, Index at) INLINE_LAMBDA {
      return gate(activation, sum, load<Floats>(row + kPanelWidth + at));
    });
  } else if (activation.function != Activation::none) {
    update(kPairWidth,
           [&](Floats sum, float*, Index) INLINE_LAMBDA { return activate(activation, sum); });
  }

  const Index count = min(width, outputs - pair * width);
  for (Index row = 0; row < rows; ++row) {
    const float* from = sums + row * kPairWidth;
    float* to = out.data + row * out.stride + pair * width;
    Index at = 0;
    for (; at + kPanelWidth <= count; at += kPanelWidth) {
      UNROLL for (Index i = at; i < at + kPanelWidth; i += kLanes)
          store(to + i, load<Floats>(from + i));
    }
    for (; at < count; ++at) to[at] = from[at];
  }
}

// One slice of the inputs of a pair of panels.
struct Piece {
  Index pair, slice;
};

// `add(piece, next piece, first row, rows, sums, scratch)` adds to sums of [rows, 32], and has
// kScratchBytes. `row_bytes` are those of one slice of x.
template <class Factor, Index kScratchBytes, class Add>
void for_each_pair(Pool& pool, const Matrix& matrix, Activation activation, Index slices,
                   Index row_bytes, Outputs out, Index rows, Add add) {
  const Index pairs = ceil_div(matrix.outputs, outputs_of_pair(matrix));
  const Index fitting = kBandBytes / max<Index>(row_bytes, 1);
  const Index bands = ceil_div(rows, max(kFewestBandRows, min(fitting, kMostBandRows)));
  const Index band_rows = ceil_div(ceil_div(rows, bands), kMostRows<Factor>) * kMostRows<Factor>;
  // If a whole band does not stay in the cache, several pairs use each slice while it does.
  const Index most_together = band_rows * slices > fitting && slices > 1 ? kMostPairs : 1;
  const Index together = std::clamp<Index>(pairs * bands / (8 * pool.threads()), 1, most_together);
  const Index groups = ceil_div(pairs, together), pair_floats = band_rows * kPairWidth;
  constexpr Index kScratchFloats = kScratchBytes / sizeof(float);

  const auto body = [&](Index task, float* scratch) {
    const Index begin = task % groups * together, end = min(begin + together, pairs);
    const Index first = task / groups * band_rows, height = min(band_rows, rows - first);
    const Outputs band{out.data + first * out.stride, out.stride};
    for (Index slice = 0; slice < slices; ++slice) {
      const bool is_last = slice + 1 == slices;
      for (Index pair = begin; pair < end; ++pair) {
        float* sums = scratch + kScratchFloats + (pair - begin) * pair_floats;
        if (is_last) claim_outputs(matrix, pair, height, band);
        if (slice == 0) std::memset(sums, 0, height * kPairWidth * sizeof(float));
        const Piece after_all = is_last ? Piece{end, 0} : Piece{begin, slice + 1};
        const Piece next = pair + 1 < end ? Piece{pair + 1, slice} : after_all;
        add(Piece{pair, slice}, next, first, height, sums, reinterpret_cast<std::byte*>(scratch));
        if (is_last) finish(matrix, activation, pair, sums, height, band);
      }
    }
  };
  pool.run(ceil_div(rows, band_rows) * groups, kScratchFloats + together * pair_floats, body);
}

}  // namespace shardline::ISA
