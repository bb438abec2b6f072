// Adds each row's adapter to a product, and then applies the activation.
#include <vector>

#include "formats.h"
#include "functions.h"
#include "table.h"
#include "tile.h"

namespace shardline::ISA {
namespace {

constexpr int kMostLoraRows = kTileRows / 2;  // a row has two sums
constexpr Index kFetchDistance = 2048;        // bytes

// Neighbouring rows that have one adapter.
struct Rows {
  Index first;
  Index count;
  Index slot;
};

std::vector<Rows> tiles_of(const int32_t* slots, Index slot_count, Index rows) {
  std::vector<Rows> tiles;
  for (Index row = 0; row < rows; ++row) {
    if (slots[row] < 0 || slots[row] >= slot_count) continue;
    if (row > 0 && slots[row] == slots[row - 1] && tiles.back().count < kMostLoraRows) {
      ++tiles.back().count;
    } else {
      tiles.push_back({row, 1, slots[row]});
    }
  }
  return tiles;
}

// Hands each row's product with a panel to `use`. Even and odd inputs are summed apart, so that
// one row is enough to keep the processor busy.
template <int kRows, class Layout, class Use>
INLINE void multiply(const Layout& layout, const std::byte* panel, const float* x, Index inputs,
                     Index stride, Use use) {
  Strip sums[2][kRows]{};
  const auto add = [&](int half, Index input) INLINE_LAMBDA {
    layout.read(panel + input * Layout::kStepBytes, [&](int, Strip weights) INLINE_LAMBDA {
      UNROLL for (int row = 0; row < kRows; ++row) {
        add_products(sums[half][row], splat(x[row * stride + input]), weights);
      }
    });
  };
  for (Index input = 0; input + 1 < inputs; input += 2) {
    fetch_ahead(panel + input * Layout::kStepBytes + kFetchDistance);
    add(0, input);
    add(1, input + 1);
  }
  if (inputs % 2) add(0, inputs - 1);
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int i = 0; i < kParts; ++i) {
      use(row, i * kLanes, sums[0][row].part[i] + sums[1][row].part[i]);
    }
  }
}

// y += scale * x @ a.T @ b.T, for some rows and one piece. `shrunk` is scratch.
template <int kRows, class Layout>
void add_piece(const Layout& layout, const Lora& lora, Index slot, Index piece, const float* x,
               float* y, Index width, float* shrunk) {
  const Index entry = slot * lora.piece_count + piece, rank = lora.ranks[entry];
  const Index inputs = lora.inputs, outputs = lora.pieces[piece].outputs, stride = lora.most_rank;
  const float scale = lora.scales[entry];
  const std::byte* panel = lora.data + slot * lora.slot_bytes + lora.pieces[piece].offset;
  for (Index at = 0; at < rank; at += kPanelWidth, panel += bytes_of<Layout>(inputs)) {
    const auto keep = [&](int row, int lane, Floats sum) INLINE_LAMBDA {
      store(shrunk + row * stride + at + lane, sum * scale);
    };
    multiply<kRows>(layout, panel, x, inputs, inputs, keep);
  }
  y += lora.pieces[piece].first;
  for (Index at = 0; at < outputs; at += kPanelWidth, panel += bytes_of<Layout>(rank)) {
    const auto add = [&](int row, int lane, Floats sum) INLINE_LAMBDA {
      const Index left = outputs - at - lane;
      if (left <= 0) return;
      float* to = y + row * width + at + lane;
      store_some(to, load_some(to, left) + sum, left);
    };
    multiply<kRows>(layout, panel, shrunk, rank, stride, add);
  }
}

void activate_row(Activation activation, bool gated, const float* y, Index width, float* out) {
  for (Index at = 0; at < width; at += kLanes) {
    Floats values = load_some(y + at, width - at);
    values = gated ? gate(activation, values, load_some(y + width + at, width - at))
                   : activate(activation, values);
    store_some(out + at, values, width - at);
  }
}

}  // namespace

void add_lora(Pool& pool, const Lora& lora, Activation activation, const int32_t* slots,
              const float* x, float* y, float* out, Index rows) {
  const Index pieces = lora.piece_count;
  const Index width = lora.pieces[pieces - 1].first + lora.pieces[pieces - 1].outputs;
  const std::vector<Rows> tiles = tiles_of(slots, lora.slots, rows);
  if (!tiles.empty()) {
    with_float_format(lora.format, [&](auto layout) {
      const auto add = [&](Index task, float* shrunk) {
        const Rows tile = tiles[task / pieces];
        if (lora.ranks[tile.slot * pieces + task % pieces] == 0) return;
        with_rows<kMostLoraRows>(tile.count, [&](auto n) {
          add_piece<n()>(layout, lora, tile.slot, task % pieces, x + tile.first * lora.inputs,
                         y + tile.first * width, width, shrunk);
        });
      };
      pool.run(tiles.size() * pieces, kMostLoraRows * lora.most_rank, add);
    });
  }
  if (rows == 0 || (!lora.gated && activation.function == Activation::none)) return;
  const Index outputs = lora.gated ? width / 2 : width;
  pool.run(rows, 0, [&](Index row, float*) {
    activate_row(activation, lora.gated, y + row * width, outputs, out + row * outputs);
  });
}

}  // namespace shardline::ISA
