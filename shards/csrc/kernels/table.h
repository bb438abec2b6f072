// What the files of this folder define.
#pragma once

#include "operations.h"

namespace shardline::ISA {

void embed(Pool&, const Matrix& table, Index first_id, const int32_t* ids, float* out, Index rows);
void add_norm(Pool&, const Norm&, Index width, const float* x, float* residual, float* out,
              Index rows);
void linear(Pool&, const Matrix&, Activation, const float* x, float* out, Index rows);
void attend(Pool&, const Attention&, const Cache&, const Batch&, float* qkv, float* out,
            Index rows);
void pack_fixed_bfloat16(const uint16_t* rows, Index panels, Index inputs, std::byte* out);

void read_memory(Pool&, const std::byte* data, Index bytes);
void do_arithmetic(Pool&, Index operations);

extern const InstructionSet kernels;

// One row. `out` may be `x`.
void normalise(const Norm&, const float* x, float* out, Index width);

}  // namespace shardline::ISA
