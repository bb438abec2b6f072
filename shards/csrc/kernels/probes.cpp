// The fastest that this machine reads memory and multiplies, for benchmarks to compare with.
#include "table.h"
#include "tile.h"

namespace shardline::ISA {

void read_memory(Pool& pool, const std::byte* data, Index bytes) {
  constexpr Index kTaskBytes = 1 << 20, kStreams = 4, kStreamBytes = kTaskBytes / kStreams;
  pool.run(bytes / kTaskBytes, kLanes, [&](Index task, float* sink) {
    Words seen{};
    for (Index offset = 0; offset < kStreamBytes; offset += 64) {
      UNROLL for (Index stream = 0; stream < kStreams; ++stream) {
        const std::byte* line = data + task * kTaskBytes + stream * kStreamBytes + offset;
        __builtin_prefetch(line + 2048);
        seen ^= load<Words>(line);  // one load brings in the whole line
      }
    }
    store(sink, seen);
  });
}

void do_arithmetic(Pool& pool, Index operations) {
  constexpr Index kSteps = 1 << 15, kSums = kTileRows * kPanelWidth;
  pool.run(ceil_div(operations, 2 * kSteps * kSums), kSums, [&](Index, float* scratch) {
    Tile<kTileRows, 1> tile;
    const volatile float unknown = 0;  // or the compiler would work the sums out by itself
    tile.each([&](Floats& sum, int, int, int) INLINE_LAMBDA { sum = splat(unknown); });
    const Floats factor = splat(unknown);
    for (Index step = 0; step < kSteps; ++step) {
      tile.each([&](Floats& sum, int, int, int) INLINE_LAMBDA { add_product(sum, factor, sum); });
    }
    tile.store_to(scratch, kPanelWidth);
  });
}

}  // namespace shardline::ISA
