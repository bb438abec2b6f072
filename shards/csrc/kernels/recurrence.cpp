// Recurrent layers. backends/recurrence.py has the mathematics.
//
// Tokens are taken one at a time, whether they come as a prompt or as decodes, and a state is
// stored as it is carried. So where a sequence is cut changes no bit. A lane is a channel or a
// column of a state, and none is added to another, so the width of a vector changes none either.
#include <stdexcept>

#include "functions.h"
#include "reductions.h"
#include "table.h"

namespace shardline::ISA {
namespace {

constexpr Index kTaskChannels = 512;
// A sum over a key is made in this many parts, which do not wait for each other.
constexpr int kChains = 4;
constexpr float kLengthEps = 1e-6f;

void copy_rows(float* to, Index to_stride, const float* from, Index from_stride, Index rows,
               Index count) {
  for (Index row = 0; row < rows; ++row) {
    std::memcpy(to + row * to_stride, from + row * from_stride, count * sizeof(float));
  }
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for an e up to 1.
INLINE Floats softplus(Floats x) {
  const Floats e = exp(min(x, -x)), ratio = e / (2.0f + e);
  const Floats series = polynomial(ratio * ratio, {2.0f / 15, 2.0f / 13, 2.0f / 11, 2.0f / 9,
                                                   2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f});
  return multiply_add(ratio, series, max(x, Floats{}));
}

INLINE float sum_of_squares(const float* x, Index count) {
  return sum_over(x, count, [](auto v) { return v * v; });
}

// The sum of factors[row] * term(row, part) over the rows of a panel.
template <class Term>
INLINE Strip weigh_rows(const float* factors, Index rows, Term term) {
  Strip sums[kChains]{};
  const auto add = [&](Strip& sum, Index row) INLINE_LAMBDA {
    UNROLL for (int i = 0; i < kParts; ++i) {
      sum.part[i] = multiply_add(splat(factors[row]), term(row, i), sum.part[i]);
    }
  };
  Index row = 0;
  for (; row + kChains <= rows; row += kChains) {
    UNROLL for (int chain = 0; chain < kChains; ++chain) add(sums[chain], row + chain);
  }
  for (; row < rows; ++row) add(sums[0], row);
  UNROLL for (int chain = 1; chain < kChains; ++chain) {
    UNROLL for (int i = 0; i < kParts; ++i) sums[0].part[i] += sums[chain].part[i];
  }
  return sums[0];
}

// Returns the most tokens that a sequence has.
Index check(const Batch& batch, Index tokens, Index blocks) {
  const auto require = [](bool holds, const char* fault) {
    if (!holds) throw std::invalid_argument(fault);
  };
  const auto is_block = [&](Index block) { return -1 <= block && block < blocks; };
  require(batch.table_width == 1, "a sequence must have one state to read");
  require(batch.query_starts[0] == 0 && batch.query_starts[batch.sequences] == tokens,
          "query_starts does not cover the tokens");
  Index longest = 0;
  for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
    const Index length = batch.query_starts[sequence + 1] - batch.query_starts[sequence];
    require(length >= 0, "query_starts is out of order");
    require(is_block(batch.block_tables[sequence]), "a state to read is outside the cache");
    longest = max(longest, length);
  }
  for (Index token = 0; token < tokens; ++token) {
    require(is_block(batch.cache_slots[token]), "a state to write is outside the cache");
  }
  return longest;
}

class Layer {
 public:
  Layer(const Recurrence& layer, const States& states, const Batch& batch, float* x, float* out)
      : layer_(layer), states_(states), batch_(batch), x_(x), out_(out) {}

  void run(Pool& pool, Index longest) const {
    const Index spans = ceil_div(channels_, kTaskChannels);
    pool.run(batch_.sequences * spans, layer_.taps * kTaskChannels, [&](Index task, float* own) {
      convolve(task / spans, task % spans * kTaskChannels, own);
    });
    // Heads come first in a task's number, so that every thread gets a share of a long prompt.
    const Index scratch = panel_size_ + longest * sizeof(Factors) / sizeof(float);
    pool.run(layer_.heads * batch_.sequences, scratch, [&](Index task, float* own) {
      scan(task % batch_.sequences, task / batch_.sequences, own);
    });
  }

 private:
  // Of one token and head. `key` and `query` bring those to the lengths that the rule wants.
  struct Factors {
    float decay, strength, key, query;
  };

  // In place. `window` holds the inputs that a token sees, the oldest first.
  void convolve(Index sequence, Index first, float* window) const {
    const Index count = min(kTaskChannels, channels_ - first), older = layer_.taps - 1;
    const auto tail = [&](Index block) {
      return states_.tails + block * older * channels_ + first;
    };
    std::memset(window, 0, older * kTaskChannels * sizeof(float));
    if (const Index read = batch_.block_tables[sequence]; read >= 0) {
      copy_rows(window, kTaskChannels, tail(read), channels_, older, count);
    }
    for (Index token = begin(sequence); token < begin(sequence + 1); ++token) {
      float* row = x_ + token * inputs_ + width_ + first;
      for (Index at = 0; at < count; at += kLanes) {
        store(window + older * kTaskChannels + at, load_some(row + at, count - at));
        Floats sum = load_some(layer_.filter_bias + first + at, count - at);
        for (Index tap = 0; tap <= older; ++tap) {
          const Floats input = load<Floats>(window + tap * kTaskChannels + at);
          const float* weights = layer_.filter + tap * channels_ + first + at;
          sum = multiply_add(load_some(weights, count - at), input, sum);
          if (tap > 0) store(window + (tap - 1) * kTaskChannels + at, input);
        }
        store_some(row + at, activate(Activation::silu, sum), count - at);
      }
      if (const Index write = batch_.cache_slots[token]; write >= 0) {
        copy_rows(tail(write), channels_, window, kTaskChannels, older, count);
      }
    }
  }

  // A head's state is stored as panels of 16 columns, row by row. A panel stays in the L1 cache
  // while all of a sequence's tokens pass over it.
  void scan(Index sequence, Index head, float* scratch) const {
    auto* factors = reinterpret_cast<Factors*>(scratch + panel_size_);
    const Index start = begin(sequence), end = begin(sequence + 1), rows = layer_.key_size;
    for (Index token = start; token < end; ++token) {
      factors[token - start] = factors_of(token, head);
    }
    const Index read = batch_.block_tables[sequence];
    for (Index first = 0; first < layer_.value_size; first += kPanelWidth) {
      const Index count = min(kPanelWidth, layer_.value_size - first);
      const bool whole = count == kPanelWidth;  // a narrower one is worked on in a padded copy
      const auto panel = [&](Index block) {
        return states_.heads + (block * width_ + head * layer_.value_size + first) * rows;
      };
      const float* from = read >= 0 && whole ? panel(read) : scratch;
      if (from == scratch) std::memset(scratch, 0, panel_size_ * sizeof(float));
      if (read >= 0 && !whole) copy_rows(scratch, kPanelWidth, panel(read), count, rows, count);
      for (Index token = start; token < end; ++token) {
        const Index write = batch_.cache_slots[token];
        float* to = write >= 0 && whole ? panel(write) : scratch;
        advance(token, head, first, count, factors[token - start], from, to);
        if (write >= 0 && !whole) copy_rows(panel(write), count, scratch, kPanelWidth, rows, count);
        from = to;
      }
    }
  }

  Factors factors_of(Index token, Index head) const {
    const float* scalars = x_ + token * inputs_ + width_ + channels_ + head;
    Floats step = softplus(splat(*scalars + layer_.step_bias[head]));
    step = min(splat(layer_.most_step), max(splat(layer_.least_step), step));
    const float decay = exp(layer_.rate[head] * step)[0];
    if (!layer_.delta_rule) return {decay, step[0], 1, 1};
    const float* query = query_of(token, head);
    const Index size = layer_.key_size;
    return {decay, 1.0f / (1.0f + exp(splat(-scalars[layer_.heads]))[0]),
            1.0f / __builtin_sqrtf(sum_of_squares(query + shared_, size) + kLengthEps),
            1.0f / __builtin_sqrtf((sum_of_squares(query, size) + kLengthEps) * size)};
  }

  // One token's change to one panel. `to` may be `from`.
  INLINE void advance(Index token, Index head, Index first, Index count, Factors factors,
                      const float* from, float* to) const {
    const float *query = query_of(token, head), *key = query + shared_;
    const Index column = head * layer_.value_size + first;
    const auto old = [&](Index row, int i) INLINE_LAMBDA {
      return load<Floats>(from + row * kPanelWidth + i * kLanes);
    };
    const float* source = x_ + token * inputs_ + width_ + 2 * shared_ + column;
    const Strip recalled = layer_.delta_rule ? weigh_rows(key, layer_.key_size, old) : Strip{};
    Strip values{}, written;
    UNROLL for (int i = 0; i < kParts; ++i) {
      if (i * kLanes < count) values.part[i] = load_some(source + i * kLanes, count - i * kLanes);
      const Floats error = values.part[i] - recalled.part[i] * (factors.decay * factors.key);
      written.part[i] = error * (factors.strength * factors.key);
    }
    const Floats decay = splat(factors.decay);
    const Strip sums = weigh_rows(query, layer_.key_size, [&](Index row, int i) INLINE_LAMBDA {
      const Floats state = multiply_add(decay, old(row, i), key[row] * written.part[i]);
      store(to + row * kPanelWidth + i * kLanes, state);
      return state;
    });
    UNROLL for (int i = 0; i < kParts; ++i) {
      if (i * kLanes >= count) break;
      const Floats result = sums.part[i] * factors.query + values.part[i] * layer_.skip[head];
      store_some(out_ + token * width_ + column + i * kLanes, result, count - i * kLanes);
    }
  }

  Index begin(Index sequence) const { return batch_.query_starts[sequence]; }

  const float* query_of(Index token, Index head) const {
    return x_ + token * inputs_ + width_ + head / group_heads_ * layer_.key_size;
  }

  const Recurrence layer_;
  const States states_;
  const Batch batch_;
  float* const x_;
  float* const out_;
  const Index group_heads_ = layer_.heads / layer_.groups;
  const Index width_ = layer_.heads * layer_.value_size;
  const Index shared_ = layer_.groups * layer_.key_size;  // of the queries, and of the keys
  const Index channels_ = 2 * shared_ + width_;
  const Index inputs_ = width_ + channels_ + layer_.heads * (layer_.delta_rule ? 2 : 1);
  const Index panel_size_ = layer_.key_size * kPanelWidth;
};

// Writes y * silu(gates), and returns the sum of squares that the norm divides by.
float gate(const GatedNorm& norm, const float* y, const float* gates, Index count, float* out) {
  for (Index at = 0; at < count; at += kLanes) {
    const Floats factors = activate(Activation::silu, load_some(gates + at, count - at));
    store_some(out + at, load_some(y + at, count - at) * factors, count - at);
  }
  return sum_of_squares(norm.gate_first ? out : y, count);
}

}  // namespace

void recur(Pool& pool, const Recurrence& layer, const States& states, const Batch& batch, float* x,
           float* out, Index rows) {
  Layer(layer, states, batch, x, out).run(pool, check(batch, rows, states.blocks));
}

void group_squares(Pool& pool, const GatedNorm& norm, const float* y, const float* x, float* out,
                   Index rows) {
  pool.run(rows, norm.width, [&](Index row, float* gated) {
    float* sums = out + row * norm.groups;
    std::memset(sums, 0, norm.groups * sizeof(float));
    sums[norm.group] = gate(norm, y + row * norm.width, x + row * norm.inputs, norm.width, gated);
  });
}

void gated_norm(Pool& pool, const GatedNorm& norm, const float* y, const float* x,
                const float* squares, float* out, Index rows) {
  const Index own = min(norm.width, norm.group_size);
  pool.run(rows, 0, [&](Index row, float*) {
    for (Index first = 0; first < norm.width; first += own) {
      const Index at = row * norm.width + first;
      float total = gate(norm, y + at, x + row * norm.inputs + first, own, out + at);
      if (squares) total = squares[row * norm.groups + norm.group];
      const float factor = 1.0f / __builtin_sqrtf(total / norm.group_size + norm.eps);
      for (Index i = 0; i < own; ++i) out[at + i] = out[at + i] * factor * norm.weight[first + i];
    }
  });
}

}  // namespace shardline::ISA
