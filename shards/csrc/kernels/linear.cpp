// Products with the formats that have one scale for every 64 inputs, or none.
#include "matrix.h"
#include "pairs.h"

namespace shardline::ISA {
namespace {

// Of a longer slice, the weights that are fetched ahead would push x and each other out of the L2.
constexpr Index kMostSliceInputs = 1024 * kTilePanels;

// Weights that are slow to decode are decoded by the first tile, and copied for the others.
template <class Layout, class = void>
constexpr bool kDecodedOnce = false;
template <class Layout>
constexpr bool kDecodedOnce<Layout, std::void_t<typename Layout::Plain>> = true;

// The Factors that hold this many inputs of a row of x.
template <class Factor>
constexpr Index factors_for(Index inputs) {
  if (std::is_same_v<Factor, float>) return inputs;
  return inputs / kScaleBlock * (sizeof(FixedBlock) / sizeof(Factor));
}

// Some rows of x, and some inputs of one or two panels.
template <class Factor>
struct Operands {
  const Factor* x;
  Index x_stride;
  float* sums;  // [rows, 32]
  Index inputs;
  const std::byte* weights;
  const std::byte* stored;  // the same weights as the matrix holds them, if those are a copy
  Index panel_stride;       // in the matrix
};

// `Stored` is the matrix's layout, and `Read` that of operands.weights.
template <int kRows, int kPanels, class Stored, class Read, class Factor>
__attribute__((noinline)) void multiply_tile(const Read& read, const Operands<Factor>& operands,
                                             Prefetch& cursor) {
  const Read layout = read;
  const Operands<Factor> own = operands;
  Prefetch prefetch = cursor;
  const Index stride = kIsCopy<Read> ? kPanelCopyBytes : own.panel_stride;
  Tile<kRows, kPanels, typename Read::Sum> tile;
  if constexpr (Stored::kScaleBytes > 0) {
    for (Index input = 0; input < own.inputs; input += kScaleBlock) {
      const Factor* x = own.x + factors_for<Factor>(input);
      tile.clear();
      tile.accumulate(layout, x, own.x_stride, own.weights + bytes_of<Read>(input), stride,
                      kScaleBlock, prefetch);
      Strip scales[kPanels];
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        UNROLL for (int row = 0; row < kRows; ++row) separate<Stored, Words>(tile.sums[row][panel]);
        scales[panel] = scales_of<Stored>(own.stored + panel * own.panel_stride, input);
      }
      float* sums = own.sums;
      // Totals that do not fit in registers too are read afresh, or GCC copies them to the stack.
      if constexpr (kRows > kDecodingRows && kPanels == 2) asm volatile("" : "+r"(sums));
      tile.each([&](auto& sum, int row, int panel, int lane) INLINE_LAMBDA {
        Floats value = __builtin_convertvector(sum, Floats);
        if constexpr (!std::is_same_v<Factor, float>) {
          value *= load<float>(x + row * own.x_stride + kScaleBlock);
        }
        float* total = sums + row * kPairWidth + panel * kPanelWidth + lane;
        store(total, multiply_add(value, scales[panel].part[lane / kLanes], load<Floats>(total)));
      });
    }
  } else {
    tile.load_from(own.sums, kPairWidth);
    tile.accumulate(layout, own.x, own.x_stride, own.weights, stride, own.inputs, prefetch);
    tile.store_to(own.sums, kPairWidth);
  }
  cursor = prefetch;
}

// kTilePanels panels with all rows, in tiles of nearly equal height.
template <class Stored, class Read, class Factor>
void multiply_panels(const Read& read, Operands<Factor> operands, Index rows, Prefetch& prefetch) {
  for (Index tiles = ceil_div(rows, kMostRows<Factor>); tiles > 0; --tiles) {
    const Index height = ceil_div(rows, tiles);
    with_rows<kMostRows<Factor>>(
        height, [&](auto n) { multiply_tile<n(), kTilePanels, Stored>(read, operands, prefetch); });
    operands.x += height * operands.x_stride;
    operands.sums += height * kPairWidth;
    rows -= height;
  }
}

template <class Layout, class Factor>
void decode_and_multiply_panels(const Layout& layout, Operands<Factor> first, Index rows,
                                std::byte* copy, Prefetch& prefetch) {
  using Plain = typename Layout::Plain;
  constexpr Index kCopyInputs = kPanelCopyBytes / Plain::kStepBytes * Plain::kStepInputs;
  static_assert(kCopyInputs % kScaleBlock == 0);
  for (Index left = first.inputs; left > 0; left -= kCopyInputs) {
    first.inputs = min(kCopyInputs, left);
    const Copying<Layout> copying{layout, copy, copy + kPanelCopyBytes};
    multiply_tile<kDecodingRows, kTilePanels, Layout>(copying, first, prefetch);
    auto rest = first;
    rest.x += kDecodingRows * first.x_stride;
    rest.sums += kDecodingRows * kPairWidth;
    rest.weights = copy;
    multiply_panels<Layout>(Copied<Plain>{}, rest, rows - kDecodingRows, prefetch);
    first.x += factors_for<Factor>(kCopyInputs);
    first.stored = first.weights += bytes_of<Layout>(kCopyInputs);
  }
}

// Adds the products with a pair of panels to pair.sums, and meanwhile fetches `next`.
template <class Layout, class Factor>
void multiply_pair(const Layout& layout, const Operands<Factor>& pair, Index rows,
                   const std::byte* next, std::byte* copy) {
  if (pair.inputs == 0) return;
  const bool copied = kDecodedOnce<Layout> && rows > kMostRows<Factor>;
  // Spread the fetches evenly over the steps that the tiles will take.
  Index steps = ceil_div(rows, kMostRows<Factor>) * fetches_over<Layout>(pair.inputs);
  if constexpr (kDecodedOnce<Layout>) {
    const Index over_copy = fetches_over<Copied<typename Layout::Plain>>(pair.inputs);
    const Index copy_tiles = ceil_div(rows - kDecodingRows, kMostRows<Factor>);
    if (copied) steps = fetches_over<Layout>(pair.inputs) + copy_tiles * over_copy;
  }
  const Index advance = ceil_div(bytes_of<Layout>(pair.inputs), steps);
  Prefetch prefetch{next, pair.panel_stride, advance - pair.panel_stride};

  if (panels_for(rows) > kTilePanels) {
    return with_rows<2>(rows,
                        [&](auto n) { multiply_tile<n(), 2, Layout>(layout, pair, prefetch); });
  }
  for (Index panel = 0; panel < 2; panel += kTilePanels) {
    auto one = pair;
    one.sums += panel * kPanelWidth;
    one.stored = one.weights += panel * pair.panel_stride;
    if (!copied) {
      multiply_panels<Layout>(layout, one, rows, prefetch);
    } else if constexpr (kDecodedOnce<Layout>) {
      decode_and_multiply_panels(layout, one, rows, copy, prefetch);
    }
  }
}

template <class Layout, class Factor>
void multiply(Pool& pool, const Layout& layout, const Matrix& matrix, Activation activation,
              const Factor* x, Outputs out, Index rows) {
  const Index inputs = matrix.inputs, panel_bytes = bytes_of<Layout>(inputs);
  const Index x_stride = factors_for<Factor>(inputs);
  const Index slices = max<Index>(ceil_div(inputs, kMostSliceInputs), 1);
  const Index width = ceil_div(inputs, slices * kScaleBlock) * kScaleBlock;
  const auto weights_of = [&](Piece piece) {
    return matrix.panels + 2 * piece.pair * panel_bytes + bytes_of<Layout>(piece.slice * width);
  };
  const auto add = [&](Piece piece, Piece next, Index first, Index height, float* sums,
                       std::byte* copy) {
    const Index start = piece.slice * width;
    const Factor* own = x + first * x_stride + factors_for<Factor>(start);
    const std::byte* weights = weights_of(piece);
    const Operands<Factor> operands{own,     x_stride, sums,       min(width, inputs - start),
                                    weights, weights,  panel_bytes};
    multiply_pair(layout, operands, height, weights_of(next), copy);
  };
  for_each_pair<Factor, kCopyBytes>(pool, matrix, activation, slices,
                                    x_stride * sizeof(Factor) / slices, out, rows, add);
}

}  // namespace

void multiply_uniform(Pool& pool, const Matrix& matrix, Activation activation, const float* x,
                      Outputs out, Index rows) {
  with_format_of(matrix, [&](auto layout) {
    if constexpr (std::is_same_v<typename decltype(layout)::Sum, Floats>) {
      multiply(pool, layout, matrix, activation, x, out, rows);
    } else {
      const auto blocks = to_fixed_point(pool, x, rows * matrix.inputs);
      multiply(pool, layout, matrix, activation, blocks[0].values, out, rows);
    }
  });
}

}  // namespace shardline::ISA
