// The inner loop of every product, attention's two included.
//
// Each output has one sum, in one lane, that takes its inputs in order. The shape of a tile only
// decides which sums are in registers together, so it never changes a result.
#pragma once

#include <numeric>
#include <type_traits>
#include <utility>

#include "fixed_point.h"
#include "formats.h"

namespace shardline::ISA {

// A cursor that runs through memory that will be needed later, one step for each step of a tile.
// It takes its two strides in turn, so it can follow two streams, which memory serves faster.
struct Prefetch {
  const std::byte* next;
  Index stride;
  Index other_stride = stride;

  INLINE void step() {
    fetch_ahead(next);
    next += stride;
    std::swap(stride, other_stride);
  }
};

// The weights that a tile reads for each step of its cursor. Several tiles read one copy, and
// together they still take a step for every line that the cursor has to pass.
template <class Layout>
constexpr Index kBytesPerFetch = kIsCopy<Layout> ? 256 : 64;

template <class Layout>
constexpr Index fetches_over(Index inputs) {
  return ceil_div(inputs * Layout::kStepBytes, Layout::kStepInputs * kBytesPerFetch<Layout>);
}

// The sums of kRows rows with kPanels panels.
template <int kRows, int kPanels, class Sum = Floats>
struct Tile {
  StripOf<Sum> sums[kRows][kPanels];

  template <class Visit>
  INLINE void each(Visit visit) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        UNROLL for (int i = 0; i < kParts; ++i) {
          visit(sums[row][panel].part[i], row, panel, i * kLanes);
        }
      }
    }
  }

  INLINE void clear() {
    each([](Sum& sum, int, int, int) INLINE_LAMBDA { sum = Sum{}; });
  }

  INLINE void load_from(const float* from, Index stride) {
    each([&](Floats& sum, int row, int panel, int lane) INLINE_LAMBDA {
      sum = load<Floats>(from + row * stride + panel * kPanelWidth + lane);
    });
  }

  INLINE void store_to(float* to, Index stride) {
    each([&](Floats& sum, int row, int panel, int lane)
             INLINE_LAMBDA { store(to + row * stride + panel * kPanelWidth + lane, sum); });
  }

  // Adds x[row, input] * weight[input] for `inputs` inputs. Panels lie `panel_stride` bytes apart.
  template <class Layout, class Factor>
  INLINE void accumulate(const Layout& layout, const Factor* x, Index x_stride,
                         const std::byte* weights, Index panel_stride, Index inputs,
                         Prefetch& prefetch) {
    Tile spare;
    if constexpr (kSplit) spare.clear();
    const auto step = [&]() INLINE_LAMBDA {
      add_step(layout, x, x_stride, weights, panel_stride, spare);
      x += Layout::kStepInputs;
      weights += Layout::kStepBytes;
    };
    constexpr Index kRoundBytes = std::lcm(kBytesPerFetch<Layout>, kPanels * Layout::kStepBytes);
    constexpr Index kSteps = kRoundBytes / (kPanels * Layout::kStepBytes);
    constexpr Index kLines = kRoundBytes / kBytesPerFetch<Layout>;
    Index steps = inputs / Layout::kStepInputs;
    for (; steps >= kSteps; steps -= kSteps) {
      UNROLL for (int i = 0; i < kLines; ++i) prefetch.step();
      UNROLL for (int i = 0; i < kSteps; ++i) step();
    }
    for (; steps > 0; --steps) step();
    if constexpr (kSplit) {
      each([&](Sum& sum, int row, int panel, int lane)
               INLINE_LAMBDA { sum += spare.sums[row][panel].part[lane / kLanes]; });
    }
  }

 private:
  // Fewer than 8 sums would wait for their own additions. Those of integers are exact, so every
  // other strip can go to a spare set.
  static constexpr bool kSplit =
      (kTilePanels > 1 && kRows * kPanels < 8 && std::is_same_v<Sum, Ints>);

  template <class Layout, class Factor>
  INLINE void add_step(const Layout& layout, const Factor* x, Index x_stride,
                       const std::byte* weights, Index panel_stride, Tile& spare) {
    if constexpr (kTilePanels == 1) {  // registers are scarce: use each strip as it is decoded
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        layout.read(weights + panel * panel_stride, [&](int input, auto strip) INLINE_LAMBDA {
          UNROLL for (int row = 0; row < kRows; ++row) {
            add_products(sums[row][panel], factor_at(x + row * x_stride + input), strip);
          }
        });
      }
    } else {  // loads are scarce: use each factor for all panels
      constexpr int kStripInputs = sizeof(float) / sizeof(Factor);
      StripOf<Sum> strips[Layout::kStepInputs][kPanels];
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        layout.read(weights + panel * panel_stride,
                    [&](int input, auto strip) INLINE_LAMBDA { strips[input][panel] = strip; });
      }
      UNROLL for (int input = 0; input < Layout::kStepInputs; input += kStripInputs) {
        Tile& to = kSplit && input / kStripInputs % 2 ? spare : *this;
        UNROLL for (int row = 0; row < kRows; ++row) {
          const auto factor = factor_at(x + row * x_stride + input);
          UNROLL for (int panel = 0; panel < kPanels; ++panel) {
            add_products(to.sums[row][panel], factor, strips[input][panel]);
          }
        }
      }
    }
  }
};

// Calls `use` with `rows`, which is at most kMost, as a compile-time constant.
template <int kMost = kTileRows, class Use>
INLINE void with_rows(Index rows, Use use) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_rows<kMost - 1>(rows, use);
  }
  use(std::integral_constant<int, kMost>{});
}

// So few rows have too few sums to hide the latency of an addition, and take two panels at once.
constexpr int panels_for(int rows) { return 2 * rows < kTileRows ? 2 : kTilePanels; }

// Where there are four panels to take, a wide tile with half the rows has registers for them all.
constexpr int most_panels_for(int rows) {
  return kTilePanels > 1 && 2 * rows <= kTileRows ? 2 * kTilePanels : panels_for(rows);
}

}  // namespace shardline::ISA
