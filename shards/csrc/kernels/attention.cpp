// Paged attention: store every token's key and value, then attend.
//
// A query's scores are all computed before its softmax, and its values are summed in the order of
// their positions. Keys that it cannot see add an exact zero. So its result does not depend on the
// queries that share its tile.
#include <stdexcept>

#include "float8.h"
#include "functions.h"
#include "reductions.h"
#include "table.h"
#include "tile.h"

namespace shardline::ISA {
namespace {

constexpr Index kBlockTokens = kPanelWidth;
constexpr Index kBlocksAhead = 4;  // of the one in use, to fetch
constexpr float kInfinity = __builtin_inff();

// Refuses a batch that would reach outside its buffers. Returns the longest context.
Index check(const Batch& batch, Index tokens, const Cache& cache, const Attention& attention) {
  const Rotary& rotary = attention.rotary;
  const auto require = [](bool holds, const char* fault) {
    if (!holds) throw std::invalid_argument(fault);
  };
  const auto all_below = [](const int32_t* values, Index count, Index limit) {
    uint32_t largest = 0;  // negative values become huge
    for (Index i = 0; i < count; ++i) largest = max<uint32_t>(largest, values[i]);
    return count == 0 || largest < limit;
  };
  require(batch.query_starts[0] == 0 && batch.query_starts[batch.sequences] == tokens,
          "query_starts does not cover the tokens");
  require(all_below(batch.cache_slots, tokens, cache.blocks * kBlockTokens),
          "a cache slot is outside the cache");
  require(rotary.half == 0 || all_below(batch.positions, tokens, rotary.positions),
          "a position is outside the rotary table");
  require(!attention.gains || all_below(batch.positions, tokens, attention.gain_count),
          "a position is outside the table of gains");
  Index longest = 0;
  for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
    const Index queries = batch.query_starts[sequence + 1] - batch.query_starts[sequence];
    const Index context = batch.context_lengths[sequence];
    const Index blocks = ceil_div(context, kBlockTokens);
    require(0 <= queries && queries <= context, "a sequence has more queries than context");
    require(blocks <= batch.table_width, "a context is longer than its block table");
    require(all_below(batch.block_tables + sequence * batch.table_width, blocks, cache.blocks),
            "a block is outside the cache");
    longest = max(longest, context);
  }
  return longest;
}

void normalise_head(float* head, Index size, const Norm& norm) {
  if (norm.weight) normalise(norm, head, head, size);
}

void rotate(float* head, const Rotary& rotary, Index position) {
  const float* cos = rotary.cos + position * rotary.half;
  const float* sin = rotary.sin + position * rotary.half;
  float* __restrict second = head + rotary.half;
  for (Index i = 0; i < rotary.half; ++i) {
    const float a = head[i], b = second[i];
    head[i] = a * cos[i] - b * sin[i];
    second[i] = b * cos[i] + a * sin[i];
  }
}

// A softmax in three passes over scores[0, width). `width` is a multiple of 16, and so is the
// position of scores[0]. The first pass caps the scores, and hides those outside [begin, end).
void mask(float* scores, Index width, Index begin, Index end, const Attention& attention) {
  if (attention.soft_cap != 0) {
    const float scale = attention.scale / attention.soft_cap;
    for (Index i = 0; i < width; i += kLanes) {
      store(scores + i, tanh(load<Floats>(scores + i) * scale));
    }
  }
  for (Index i = 0; i < begin; ++i) scores[i] = -kInfinity;
  for (Index i = end; i < width; ++i) scores[i] = -kInfinity;
}

float peak_of(const float* scores, Index width) {
  Floats highest = splat(-kInfinity);
  for (Index i = 0; i < width; i += kBlockTokens) {
    Floats block = load<Floats>(scores + i);
    UNROLL for (int lane = kLanes; lane < kBlockTokens; lane += kLanes) {
      block = max(block, load<Floats>(scores + i + lane));
    }
    highest = max(highest, block);
  }
  return largest_lane(highest);
}

// Replaces the scores with weights, and returns their sum, with that of the head's sink.
float soften(float* scores, Index width, float peak, const Attention& attention, Index head) {
  const float scale = attention.soft_cap != 0 ? attention.soft_cap : attention.scale;
  PartialSums sums;
  for (Index i = 0; i < width; i += kLanes) {
    const Floats weights = exp((load<Floats>(scores + i) - peak) * scale);
    store(scores + i, weights);
    sums.add(weights);
  }
  if (!attention.sinks) return sums.in_order();
  return sums.in_order() + exp(splat(attention.sinks[head] - peak * scale))[0];
}

template <class Layout>
class Layer {
 public:
  Layer(const Attention& attention, const Cache& cache, const Batch& batch, float* qkv, float* out)
      : attention_(attention), cache_(cache), batch_(batch), qkv_(qkv), out_(out) {}

  void run(Pool& pool, Index tokens, Index longest_context) const {
    const Index runs = attention_.stores ? ceil_div(tokens, kBlockTokens) : 0;
    pool.run(runs * cache_.kv_heads, 0, [&](Index task, float*) {
      const Index first = task % runs * kBlockTokens;
      for (Index token = first; token < min(first + kBlockTokens, tokens); ++token) {
        store_token(token, task / runs);
      }
    });
    if (attention_.heads == 0) return;
    const Index tiles = first_tile(batch_.sequences);
    const Index row_floats = padded_size_ + longest_context + 2 * kBlockTokens;
    pool.run(tiles * cache_.kv_heads, (kTileRows + (latent_ ? kPanelWidth : 0)) * row_floats,
             [&](Index task, float* scratch) { attend_tile(task % tiles, task / tiles, scratch); });
  }

 private:
  // The queries of one sequence and KV head, token by token and head by head, are cut into tiles.
  struct Queries {
    const int32_t* blocks;
    Index kv_head;
    bool is_first;  // later tiles find the keys in the processor's caches
    Index tokens[kTileRows], heads[kTileRows], places[kTileRows];
    Index begins[kTileRows], ends[kTileRows];  // of the keys that each sees
  };

  std::byte* keys(Index block, Index kv_head) const {
    return cache_.data + (block * cache_.kv_heads + kv_head) * (key_bytes_ + value_bytes_);
  }

  float* head_of(Index token, Index head) const {
    return qkv_ + (token * (attention_.heads + stored_heads_) + head) * size_;
  }

  void store_token(Index token, Index kv_head) const {
    const Index slot = batch_.cache_slots[token], offset = slot % kBlockTokens;
    float* key = head_of(token, attention_.heads + kv_head);
    normalise_head(key + size_ - value_size_, value_size_, attention_.key_norm);
    rotate(key, attention_.rotary, batch_.positions[token]);
    std::byte* to = keys(slot / kBlockTokens, kv_head);
    for (Index i = 0; i < size_; ++i) Layout::write(to + i * Layout::kStepBytes, offset, key[i]);
    if (latent_) return;
    float* value = key + cache_.kv_heads * size_;
    normalise_head(value, size_, attention_.value_norm);
    to += key_bytes_ + offset * Layout::kStepBytes;
    for (Index first = 0; first < size_; first += kPanelWidth, to += kValuePanelBytes) {
      const Index count = min(kPanelWidth, size_ - first);
      for (Index i = 0; i < count; ++i) Layout::write(to, i, value[first + i]);
    }
  }

  // Numbers tiles without a table, at the price of one spare number for some sequences.
  Index first_tile(Index sequence) const {
    return batch_.query_starts[sequence] * group_ / kTileRows + sequence;
  }

  void attend_tile(Index tile, Index kv_head, float* scratch) const {
    Index sequence = 0;
    for (Index past = batch_.sequences; past - sequence > 1;) {
      const Index middle = (sequence + past) / 2;
      (first_tile(middle) <= tile ? sequence : past) = middle;
    }
    const Index start = batch_.query_starts[sequence], end = batch_.query_starts[sequence + 1];
    const Index first = (tile - first_tile(sequence)) * kTileRows;
    const Index rows = min<Index>(kTileRows, (end - start) * group_ - first);
    if (rows <= 0) return;
    const int32_t* blocks = batch_.block_tables + sequence * batch_.table_width;
    Queries queries{blocks, kv_head, first == 0, {}, {}, {}, {}, {}};
    for (Index row = 0; row < rows; ++row) {
      queries.tokens[row] = start + (first + row) / group_;
      queries.heads[row] = kv_head * group_ + (first + row) % group_;
      queries.places[row] = batch_.context_lengths[sequence] - end + queries.tokens[row];
      find_visible(queries, row, batch_.context_lengths[sequence]);
    }
    with_rows(rows, [&](auto n) { attend_rows<n()>(queries, scratch); });
  }

  Index first_visible(Index position) const {
    if (attention_.chunked) return position - position % attention_.window;
    return attention_.window ? max<Index>(0, position + 1 - attention_.window) : 0;
  }

  // Every query sees at least one key, and none past its context, whatever its span says.
  void find_visible(Queries& queries, Index row, Index context) const {
    const Index place = queries.places[row];
    Index begin = first_visible(place), end = place + 1;
    if (attention_.sees != Attention::past) {
      const Index given = batch_.span_ends[queries.tokens[row]];
      const Index span_end = max<Index>(0, min(given, context));
      if (attention_.sees == Attention::span) end = max(end, span_end);
      if (attention_.sees == Attention::after_span) begin = min(span_end, place);
      if (attention_.sees == Attention::only_span) begin = 0, end = max<Index>(span_end, 1);
    }
    queries.begins[row] = begin;
    queries.ends[row] = end;
  }

  // `place` is the query's, counted as the scores are.
  void add_bias(float* scores, Index begin, Index end, Index place, Index head) const {
    const Index farthest = attention_.farthest;
    const float* bias = attention_.distance_bias + head * (2 * farthest + 1) + farthest;
    for (Index i = begin; i < end; ++i) {
      scores[i] += bias[max(-farthest, min(i - place, farthest))] / attention_.scale;
    }
  }

  template <int kRows>
  void attend_rows(const Queries& queries, float* scratch) const {
    // Positions from here on are counted from the start of the first visible block.
    Index begin = queries.begins[0], end = queries.ends[0];
    for (int row = 1; row < kRows; ++row) {
      begin = min(begin, queries.begins[row]);
      end = max(end, queries.ends[row]);
    }
    const Index origin = begin / kBlockTokens * kBlockTokens;
    begin -= origin;
    end -= origin;
    const Index width = ceil_div(end, kBlockTokens) * kBlockTokens;
    const int32_t* blocks = queries.blocks + origin / kBlockTokens;
    float* heads = scratch;  // [kRows, padded_size_]: the queries, and later the results
    float* scores = scratch + kRows * padded_size_;  // [kRows, width]

    if (kTilePanels > 1 && queries.is_first) {
      fetch_first_keys(blocks, width / kBlockTokens, queries.kv_head);
    }
    for (int row = 0; row < kRows; ++row) {
      float* query = heads + row * padded_size_;
      std::memcpy(query, head_of(queries.tokens[row], queries.heads[row]), size_ * sizeof(float));
      const Index position = batch_.positions[queries.tokens[row]];
      normalise_head(query, size_, attention_.query_norm);
      rotate(query, attention_.rotary, position);
      for (Index i = 0; attention_.gains && i < size_; ++i) query[i] *= attention_.gains[position];
    }
    score<kRows>(heads, blocks, queries.kv_head, scores, width);
    // Each pass takes all rows, so that one row's work overlaps the wait for another's result.
    float peaks[kRows], totals[kRows];
    for (int row = 0; row < kRows; ++row) {
      float* own = scores + row * width;
      const Index first = queries.begins[row] - origin, past = queries.ends[row] - origin;
      if (attention_.distance_bias) {
        add_bias(own, first, past, queries.places[row] - origin, queries.heads[row]);
      }
      mask(own, width, first, past, attention_);
    }
    for (int row = 0; row < kRows; ++row) peaks[row] = peak_of(scores + row * width, width);
    for (int row = 0; row < kRows; ++row) {
      totals[row] = soften(scores + row * width, width, peaks[row], attention_, queries.heads[row]);
    }
    if (latent_) {
      mix_latents(scores, kRows, width, begin, end, blocks, scores + kRows * width, heads);
    } else {
      mix<kRows, most_panels_for(kRows)>(scores, width, begin, end, blocks, queries.kv_head, 0,
                                         heads);
    }
    for (int row = 0; row < kRows; ++row) {
      const Index head = queries.tokens[row] * attention_.heads + queries.heads[row];
      float* to = out_ + head * value_size_;
      const float factor = 1.0f / totals[row];
      for (Index i = 0; i < value_size_; ++i) to[i] = heads[row * padded_size_ + i] * factor;
    }
  }

  // What to fetch while scoring `block`. Wide tiles outrun memory, and take two blocks at once.
  // They look further ahead, and past the last keys they go on to the first values.
  INLINE Prefetch ahead_of(Index block, Index last, const int32_t* blocks, Index kv_head) const {
    if constexpr (kTilePanels == 1) return {keys(blocks[min(block + 2, last)], kv_head), 64};
    const auto at = [&](Index i) {
      if (i <= last) return keys(blocks[i], kv_head);
      return keys(blocks[min(i - last - 1, last)], kv_head) + key_bytes_;
    };
    const std::byte *one = at(block + kBlocksAhead), *other = at(block + kBlocksAhead + 1);
    return {one, other - one, one - other + 64};
  }

  // The keys that no earlier block's turn will fetch.
  INLINE void fetch_first_keys(const int32_t* blocks, Index count, Index kv_head) const {
    for (Index at = 0; at < key_bytes_; at += 64) {
      for (Index i = 0; i < min(count, kBlocksAhead); ++i) {
        fetch_ahead(keys(blocks[i], kv_head) + at);
      }
    }
  }

  template <int kRows>
  __attribute__((noinline)) void score(const float* queries, const int32_t* blocks, Index kv_head,
                                       float* scores, Index width) const {
    constexpr int kPanels = panels_for(kRows);
    const Index last = width / kBlockTokens - 1;
    for (Index block = 0; block <= last; block += kPanels) {
      // A pair at an odd end starts one block early, or takes its only block twice.
      const Index first = max<Index>(0, min(block, last + 1 - kPanels));
      const std::byte* panel = keys(blocks[first], kv_head);
      const Index next = keys(blocks[min(first + 1, last)], kv_head) - panel;
      Prefetch prefetch = ahead_of(block, last, blocks, kv_head);
      Tile<kRows, kPanels> tile;
      tile.clear();
      tile.accumulate(Layout{}, queries, padded_size_, panel, next, size_, prefetch);
      tile.each([&](Floats& sum, int row, int second, int lane) INLINE_LAMBDA {
        store(scores + row * width + min(first + second, last) * kBlockTokens + lane, sum);
      });
    }
  }

  // Sums the values' elements from `first` on, over positions [begin, end), kPanels panels at a
  // time while so many are left.
  template <int kRows, int kPanels>
  void mix(const float* weights, Index width, Index begin, Index end, const int32_t* blocks,
           Index kv_head, Index first, float* results) const {
    for (; first + kPanels * kPanelWidth <= padded_size_; first += kPanels * kPanelWidth) {
      mix_tile<kRows, kPanels>(weights, width, begin, end, blocks, kv_head, first, results);
    }
    if constexpr (kPanels > 1) {
      mix<kRows, kPanels / 2>(weights, width, begin, end, blocks, kv_head, first, results);
    }
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void mix_tile(const float* weights, Index width, Index begin, Index end,
                                          const int32_t* blocks, Index kv_head, Index first,
                                          float* results) const {
    const Index offset = key_bytes_ + first / kPanelWidth * kValuePanelBytes;
    const Index last = (end - 1) / kBlockTokens;
    Tile<kRows, kPanels> tile;
    tile.clear();
    for (Index position = begin, block = 0; position < end; ++block) {
      const Index count = min((block + 1) * kBlockTokens, end) - position;
      const std::byte* panel = keys(blocks[block], kv_head) + offset;
      Prefetch prefetch{keys(blocks[min(block + kBlocksAhead, last)], kv_head) + offset, 64};
      tile.accumulate(Layout{}, weights + position, width,
                      panel + position % kBlockTokens * Layout::kStepBytes, kValuePanelBytes, count,
                      prefetch);
      position += count;
    }
    tile.store_to(results + first, padded_size_);
  }

  // A latent is read from the panel of keys, where a lane is a token. So here a lane is a row,
  // and `by_token` is scratch for the weights in that order. Each sum still goes by position.
  __attribute__((noinline)) void mix_latents(const float* weights, int rows, Index width,
                                             Index begin, Index end, const int32_t* blocks,
                                             float* by_token, float* results) const {
    static_assert(kTileRows <= kPanelWidth);
    constexpr int kValues = 8 / kParts;
    for (Index token = begin; token < end; ++token) {
      for (int row = 0; row < kPanelWidth; ++row) {
        by_token[token * kPanelWidth + row] = row < rows ? weights[row * width + token] : 0.0f;
      }
    }
    for (Index first = 0; first < latent_; first += kValues) {
      Strip sums[kValues]{};
      for (Index token = begin, block = 0; token < end; ++block) {
        float values[kValues][kBlockTokens];
        const std::byte* from = keys(blocks[block], 0) + (size_ - latent_ + first) * kStepBytes;
        UNROLL for (int i = 0; i < kValues; ++i) {
          Layout{}.read(from + i * kStepBytes, [&](int, Strip strip) INLINE_LAMBDA {
            std::memcpy(values[i], &strip, sizeof(strip));
          });
        }
        for (; token < min((block + 1) * kBlockTokens, end); ++token) {
          Strip own;
          std::memcpy(&own, by_token + token * kPanelWidth, sizeof(own));
          UNROLL for (int i = 0; i < kValues; ++i) {
            add_products(sums[i], splat(values[i][token % kBlockTokens]), own);
          }
        }
      }
      for (int row = 0; row < rows; ++row) {
        for (int i = 0; i < kValues; ++i) {
          results[row * padded_size_ + first + i] = sums[i].part[row / kLanes][row % kLanes];
        }
      }
    }
  }

  static constexpr Index kStepBytes = Layout::kStepBytes;
  static constexpr Index kValuePanelBytes = kBlockTokens * Layout::kStepBytes;

  const Attention attention_;
  const Cache cache_;
  const Batch batch_;
  float* const qkv_;
  float* const out_;
  const Index size_ = cache_.head_size;
  const Index padded_size_ = ceil_div(size_, kPanelWidth) * kPanelWidth;
  const Index group_ = attention_.heads / cache_.kv_heads;
  const Index key_bytes_ = size_ * Layout::kStepBytes;
  const Index latent_ = attention_.latent;
  const Index value_size_ = latent_ ? latent_ : size_;
  const Index value_bytes_ = latent_ ? 0 : padded_size_ * Layout::kStepBytes;
  const Index stored_heads_ = attention_.stores * cache_.kv_heads * (latent_ ? 1 : 2);
};

}  // namespace

void attend(Pool& pool, const Attention& attention, const Cache& cache, const Batch& batch,
            float* qkv, float* out, Index rows) {
  const Index longest_context = check(batch, rows, cache, attention);
  with_cache_format(cache.format, [&](auto layout) {
    Layer<decltype(layout)>(attention, cache, batch, qkv, out).run(pool, rows, longest_context);
  });
}

}  // namespace shardline::ISA
