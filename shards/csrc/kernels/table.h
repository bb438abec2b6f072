// What the files of this folder define.
#pragma once

#include "operations.h"

namespace shardline::ISA {

void embed(Pool&, const Stack& table, Index first_id, const int32_t* ids, float* out, Index rows);
void add_norm(Pool&, const Norm&, Index width, const float* x, float* residual, float* out,
              Index rows);
void linear(Pool&, const Stack&, Activation, const float* x, float* out, Index rows);
void attend(Pool&, const Attention&, const Cache&, const Batch&, float* qkv, float* out,
            Index rows);
void route(Pool&, const Routing&, const float* logits, const Routes&, Index rows);
void experts_up(Pool&, const Experts&, const Routes&, const float* x, float* out, Index rows);
void experts_down(Pool&, const Experts&, const Routes&, const float* x, float* out, Index rows);
void add_gated(Pool&, Index width, float* x, const float* y, const float* gates, Index rows);
void pack_fixed_bfloat16(const uint16_t* rows, Index panels, Index inputs, std::byte* out);
void pack_codes(const Grouping&, const uint8_t* codes, const uint8_t* high_codes,
                const int64_t* rows, Index inputs, const int32_t* order, std::byte* out);

void read_memory(Pool&, const std::byte* data, Index bytes);
void do_arithmetic(Pool&, Index operations);

void recur(Pool&, const Recurrence&, const States&, const Batch&, float* x, float* out, Index rows);
void group_squares(Pool&, const GatedNorm&, const float* y, const float* x, float* out, Index rows);
void gated_norm(Pool&, const GatedNorm&, const float* y, const float* x, const float* squares,
                float* out, Index rows);
void add_lora(Pool&, const Lora&, Activation, const int32_t* slots, const float* x, float* y,
              float* out, Index rows);
void multiply_rows(Pool&, Index width, float* x, const float* factors, float factor, Index rows);
void linear_by_head(Pool&, const Matrix*, Index heads, const float* x, float* out, Index rows);

void soft_cap(Pool&, Index width, float cap, float* x, Index rows);
void softmax(Pool&, Index width, bool log, const float* x, float* out, Index rows);
void total(Pool&, Index width, const float* x, float* out, Index rows);
void threshold(Pool&, Index width, const float* merits, const float* weights, const float* shares,
               float* out, Index rows);

extern const InstructionSet kernels;

// The products with one matrix, into rows that lie `stride` floats apart.
struct Outputs {
  float* data;
  Index stride;
};
void multiply_uniform(Pool&, const Matrix&, Activation, const float* x, Outputs, Index rows);
void multiply_grouped(Pool&, const Matrix&, Activation, const float* x, Outputs, Index rows);

// Does nothing and returns false, unless the codes stand for integers below 64.
bool multiply_int8(Pool&, const Matrix&, Activation, const float* x, Outputs, Index rows);
// The weights of one output.
void read_grouped(const Matrix&, Index output, float* out);

// One row. `out` may be `x`.
void normalise(const Norm&, const float* x, float* out, Index width);

}  // namespace shardline::ISA
