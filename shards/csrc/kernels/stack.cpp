// activation(x @ weight.T + bias), for a matrix of one part or several.
#include <memory>

#include "functions.h"
#include "table.h"

namespace shardline::ISA {
namespace {

void multiply(Pool& pool, const Stack& stack, Activation activation, const float* x, Outputs out,
              Index rows) {
  for (const Matrix* part = stack.parts; part < stack.parts + stack.count; ++part) {
    (part->grouping ? multiply_grouped : multiply_uniform)(pool, *part, activation, x, out, rows);
    out.data += part->outputs;
  }
}

// Reads up to a vector past the `up`s.
void gate_row(Activation activation, const float* gates, Index width, float* out) {
  for (Index at = 0; at < width; at += kLanes) {
    const Floats ups = load<Floats>(gates + width + at);
    const Floats gated = gate(activation, load<Floats>(gates + at), ups);
    if (at + kLanes <= width) {
      store(out + at, gated);
    } else {
      std::memcpy(out + at, &gated, (width - at) * sizeof(float));
    }
  }
}

}  // namespace

void linear(Pool& pool, const Stack& stack, Activation activation, const float* x, float* out,
            Index rows) {
  if (rows == 0) return;
  Index width = 0;
  for (Index i = 0; i < stack.count; ++i) width += stack.parts[i].outputs;
  if (!stack.gated) return multiply(pool, stack, activation, x, {out, width}, rows);

  const std::unique_ptr<float[]> both(new float[rows * width + kLanes]);
  store(&both[rows * width], Floats{});
  multiply(pool, stack, Activation::none, x, {both.get(), width}, rows);
  pool.run(rows, 0, [&](Index row, float*) {
    gate_row(activation, &both[row * width], width / 2, out + row * (width / 2));
  });
}

}  // namespace shardline::ISA
