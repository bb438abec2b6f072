// What the kernels are given. Activations are contiguous float32 [rows, width].
//
// The rule that every kernel keeps: an output element is computed by one thread, by the same
// sequence of roundings, whatever the other rows are and however the work is divided.
#pragma once

#include <cstddef>
#include <cstdint>

#include "pool.h"

namespace shardline {

using Index = std::ptrdiff_t;

constexpr Index kPanelWidth = 16;  // outputs in a panel, and tokens in a cache block
constexpr Index kScaleBlock = 64;  // inputs that share a scale
constexpr Index kGroupStep = 16;   // inputs whose codes are read together, in a grouped matrix

enum class Format {
  float32,
  bfloat16,
  float16,
  int8,
  four_bit,
  fixed_bfloat16,
  fixed_four_bit,
  float8_e4m3fn,  // these two are for caches
  float8_e5m2,
  grouped,
  fixed_grouped,
  grouped_a8,  // with 8-bit activations, where codes allow. A run has at most two steps.
};

// shardline_checkpoint/activations.py says what these mean.
struct Activation {
  enum Function { none, silu, gelu, gelu_tanh, relu2, clamped_swiglu, sigmoid, relu };
  Activation(Function own, float own_alpha = 0, float own_limit = 0)
      : function(own), alpha(own_alpha), limit(own_limit) {}

  Function function;
  float alpha, limit;
};

// shardline_checkpoint/packing.py says what these mean.
enum class Values { integer, codebook, float8_e4m3fn, float8_e5m2 };
enum class Scale { float32, float16, bfloat16, float8_e4m3fn, float8_e8m0fnu, int8, uint4 };

// Up to 64 inputs of one group. A step that holds inputs of two groups is in a run of each.
struct Run {
  int32_t first_step;
  int32_t steps;
  int32_t group;
  int32_t super_group;
};

// Any PackedLayout. A panel has its codes (kernels/codes.h), and then a strip for each group or
// super-group of each kind of factor.
struct Grouping {
  Values values;
  int bits;
  int zero;
  Scale scale_type;
  Scale super_type;
  bool super_divides;
  Index panel_bytes;
  // Where each kind starts in a panel, or 0 if there is none.
  Index scales, zeros, minimums, super_scales, super_minimums;
  Index run_count;
  Index steps;  // of all runs
  const Run* runs;
  // The input at each place of each run, or -1 for none. Null if the inputs are in order.
  const int32_t* order;
};

// A weight matrix cut into panels of 16 outputs, each stored input by input (kernels/formats.h).
// Panels come in pairs: 32 neighbouring outputs, or in a gated matrix 16 gates and their `up`s.
struct Matrix {
  Format format;
  Index outputs;  // of the product, so after gating
  Index inputs;
  bool gated;
  const std::byte* panels;
  const float* bias;      // null, or in the order of the panels
  const float* scales;    // int8: a factor for each output, in the same order
  const float* codebook;  // 4-bit formats: 16 values
  const Grouping* grouping = nullptr;
};

// The outputs of matrices, side by side. If `gated`, no part is, and the first half are gates.
struct Stack {
  const Matrix* parts;
  Index count;
  bool gated;
};

struct Norm {
  const float* weight;  // null for no norm
  const float* bias;    // may be null
  float eps;
  bool centered;
};

// For each block and head, a panel of keys whose outputs are the 16 tokens, then
// ceil(head_size / 16) panels of values whose inputs are the 16 tokens. Latents have no values.
struct Cache {
  Format format;
  Index blocks;
  Index kv_heads;
  Index head_size;
  std::byte* data;
};

struct Rotary {
  const float* cos;  // [positions, half]
  const float* sin;
  Index positions;
  Index half;  // 0 for no rotation
};

struct Attention {
  enum Sight { past, span, after_span, only_span };
  Index heads;
  float scale;
  Index window;    // 0 for none
  float soft_cap;  // 0 for none
  Rotary rotary;
  Norm query_norm;
  Norm key_norm;
  // backends/base.py says what the rest mean.
  Norm value_norm{};
  bool chunked = false;
  bool stores = true;
  Index latent = 0;
  const float* sinks = nullptr;
  const float* gains = nullptr;
  Index gain_count = 0;
  Sight sees = past;
  const float* distance_bias = nullptr;
  Index farthest = 0;
};

// backends/recurrence.py says what these mean.
struct Recurrence {
  bool delta_rule;
  Index heads, groups, key_size, value_size, taps;
  const float *filter, *filter_bias, *rate, *step_bias, *skip;
  float least_step, most_step;
};

struct GatedNorm {
  const float* weight;
  float eps;
  bool gate_first;
  Index width;
  Index inputs;  // of the rows that begin with the gates
  Index group_size, group, groups;
};

// A block is one sequence's state at one position.
struct States {
  Index blocks;
  float* tails;  // [blocks, taps - 1, channels]
  float* heads;  // [blocks, heads, key_size * value_size]
};

// backends/mixture.py says what these three mean.
struct Routing {
  Index count, chosen, groups, chosen_groups;
  bool renormalize;
  bool sigmoid;
  float scale;
  const float *correction, *scales;  // each may be null
};

struct Routes {
  Index chosen;
  int32_t* experts;  // [rows, chosen]
  float* weights;
};

struct Experts {
  const Stack *ups, *downs;
  Index count;
  Activation activation;
  bool scales_inputs;
};

// The adapters of one matrix, as backends/cpu/lora.py writes them.
// A piece is some neighbouring outputs, which have an `a` and a `b` of their own.
struct LoraPiece {
  Index first;
  Index outputs;
  Index offset;  // of its bytes in a slot: the panels of `a`, and right after them those of `b`
};

struct Lora {
  Format format;
  Index inputs;
  bool gated;  // the first half of the outputs are gates
  Index slots;
  Index slot_bytes;
  Index most_rank;  // a multiple of kPanelWidth
  Index piece_count;
  const LoraPiece* pieces;
  const int32_t* ranks;  // [slots, pieces]; 0 where an adapter leaves a piece alone
  const float* scales;   // likewise
  const std::byte* data;
};

// The arrays of shardline_shards.batch.Batch.
struct Batch {
  Index sequences;
  Index table_width;
  const int32_t* positions;
  const int32_t* cache_slots;
  const int32_t* query_starts;
  const int32_t* context_lengths;
  const int32_t* block_tables;
  const int32_t* span_ends = nullptr;
};

// The kernels as compiled for one instruction set. backends/base.py says what each computes.
struct InstructionSet {
  void (*embed)(Pool&, const Stack& table, Index first_id, const int32_t* ids, float* out,
                Index rows);
  // Leaves x + residual in `residual`. If that is null, x stands for the sum. `out` may be x.
  void (*add_norm)(Pool&, const Norm&, Index width, const float* x, float* residual, float* out,
                   Index rows);
  void (*linear)(Pool&, const Stack&, Activation, const float* x, float* out, Index rows);
  void (*attend)(Pool&, const Attention&, const Cache&, const Batch&, float* qkv, float* out,
                 Index rows);
  void (*route)(Pool&, const Routing&, const float* logits, const Routes&, Index rows);
  // The halves of `mix`. Between them, a row has the activations of each of its experts in turn.
  void (*experts_up)(Pool&, const Experts&, const Routes&, const float* x, float* out, Index rows);
  void (*experts_down)(Pool&, const Experts&, const Routes&, const float* x, float* out,
                       Index rows);
  // Into `x`. `gates` may be null.
  void (*add_gated)(Pool&, Index width, float* x, const float* y, const float* gates, Index rows);

  // Rows of bfloat16, 16 to a panel. Null if this instruction set has no fixed-point formats.
  void (*pack_fixed_bfloat16)(const uint16_t* rows, Index panels, Index inputs, std::byte* out);
  // The codes of one panel, from its 16 `rows` of the planes of a Packed. `order` lists the inputs
  // as the panel is to hold them, or is null.
  void (*pack_codes)(const Grouping&, const uint8_t* codes, const uint8_t* high_codes,
                     const int64_t* rows, Index inputs, const int32_t* order, std::byte* out);

  // Loops that do nothing else, to find the machine's limits by.
  void (*read_memory)(Pool&, const std::byte* data, Index bytes);
  void (*do_arithmetic)(Pool&, Index operations);

  void (*recur)(Pool&, const Recurrence&, const States&, const Batch&, float* x, float* out,
                Index rows);
  void (*group_squares)(Pool&, const GatedNorm&, const float* y, const float* x, float* out,
                        Index rows);
  // `squares` may be null.
  void (*gated_norm)(Pool&, const GatedNorm&, const float* y, const float* x, const float* squares,
                     float* out, Index rows);
  // Into `y`. Only a gated result needs an `out` of its own.
  void (*add_lora)(Pool&, const Lora&, Activation, const int32_t* slots, const float* x, float* y,
                   float* out, Index rows);
  // Into `x`: by `factors`, or if that is null by `factor`.
  void (*multiply_rows)(Pool&, Index width, float* x, const float* factors, float factor,
                        Index rows);
  void (*linear_by_head)(Pool&, const Matrix* matrices, Index heads, const float* x, float* out,
                         Index rows);

  void (*soft_cap)(Pool&, Index width, float cap, float* x, Index rows);
  // backends/reductions.py says what these compute. `out` is never an input.
  void (*softmax)(Pool&, Index width, bool log, const float* x, float* out, Index rows);
  void (*total)(Pool&, Index width, const float* x, float* out, Index rows);
  void (*threshold)(Pool&, Index width, const float* merits, const float* weights,
                    const float* shares, float* out, Index rows);
};

}  // namespace shardline
