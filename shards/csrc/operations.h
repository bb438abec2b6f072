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

enum class Format { float32, bfloat16, float16, int8, four_bit, fixed_bfloat16, fixed_four_bit };
enum class Activation { none, silu, gelu, gelu_tanh };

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
};

struct Norm {
  const float* weight;  // null for no norm
  const float* bias;    // may be null
  float eps;
  bool centered;
};

// For each block and head, a panel of keys whose outputs are the 16 tokens, then
// ceil(head_size / 16) panels of values whose inputs are the 16 tokens.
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
  Index heads;
  float scale;
  Index window;    // 0 for none
  float soft_cap;  // 0 for none
  Rotary rotary;
  Norm query_norm;
  Norm key_norm;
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
};

// The kernels as compiled for one instruction set. backends/base.py says what each computes.
struct InstructionSet {
  void (*embed)(Pool&, const Matrix& table, Index first_id, const int32_t* ids, float* out,
                Index rows);
  // Leaves x + residual in `residual`. If that is null, x stands for the sum. `out` may be x.
  void (*add_norm)(Pool&, const Norm&, Index width, const float* x, float* residual, float* out,
                   Index rows);
  void (*linear)(Pool&, const Matrix&, Activation, const float* x, float* out, Index rows);
  void (*attend)(Pool&, const Attention&, const Cache&, const Batch&, float* qkv, float* out,
                 Index rows);

  // Rows of bfloat16, 16 to a panel. Null if this instruction set has no fixed-point formats.
  void (*pack_fixed_bfloat16)(const uint16_t* rows, Index panels, Index inputs, std::byte* out);

  // Loops that do nothing else, to find the machine's limits by.
  void (*read_memory)(Pool&, const std::byte* data, Index bytes);
  void (*do_arithmetic)(Pool&, Index operations);
};

}  // namespace shardline
