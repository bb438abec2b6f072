// The operations that treat each row alone: embedding, norms and scaling.
#include <type_traits>

#include "matrix.h"
#include "reductions.h"
#include "table.h"

namespace shardline::ISA {
namespace {

template <class Layout>
void read_output(Layout layout, const Matrix& matrix, Index output, float* out) {
  const std::byte* from = matrix.panels + output / kPanelWidth * bytes_of<Layout>(matrix.inputs);
  const Index part = output % kPanelWidth / kLanes, lane = output % kLanes;
  for (Index first = 0; first < matrix.inputs; first += Layout::kStepInputs) {
    layout.read(from + bytes_of<Layout>(first), [&](int input, auto strip) {
      if constexpr (std::is_same_v<typename Layout::Sum, Floats>) {
        out[first + input] = strip.part[part][lane];
      } else {
        separate<Layout, Shorts>(strip);
        out[first + input] = weight_of(strip, output % kPanelWidth, 0);
        out[first + input + 1] = weight_of(strip, output % kPanelWidth, 1);
      }
    });
  }
  if constexpr (Layout::kScaleBytes > 0) {
    for (Index first = 0; first < matrix.inputs; first += kScaleBlock) {
      const Strip scales = scales_of<Layout>(from, first);
      for (Index i = first; i < first + kScaleBlock; ++i) out[i] *= scales.part[part][lane];
    }
  }
  if (matrix.scales) {
    for (Index i = 0; i < matrix.inputs; ++i) out[i] *= matrix.scales[output];
  }
}

}  // namespace

void normalise(const Norm& norm, const float* x, float* out, Index width) {
  const float mean = norm.centered ? sum_over(x, width, [](auto v) { return v; }) / width : 0.0f;
  const float squares = sum_over(x, width, [&](auto v) { return (v - mean) * (v - mean); });
  const float factor = 1.0f / __builtin_sqrtf(squares / width + norm.eps);
  for (Index i = 0; i < width; ++i) out[i] = (x[i] - mean) * factor * norm.weight[i];
  if (norm.bias) {
    for (Index i = 0; i < width; ++i) out[i] += norm.bias[i];
  }
}

void add_norm(Pool& pool, const Norm& norm, Index width, const float* x, float* residual,
              float* out, Index rows) {
  for_each_row(pool, rows, width, [&](Index row) {
    const Index start = row * width;
    if (residual) {
      for (Index i = start; i < start + width; ++i) residual[i] += x[i];
    }
    normalise(norm, (residual ? residual : x) + start, out + start, width);
  });
}

void multiply_rows(Pool& pool, Index width, float* x, const float* factors, float factor,
                   Index rows) {
  for_each_row(pool, rows, width, [&](Index row) {
    for (Index i = row * width; i < (row + 1) * width; ++i) x[i] *= factors ? factors[i] : factor;
  });
}

void embed(Pool& pool, const Stack& table, Index first_id, const int32_t* ids, float* out,
           Index rows) {
  const Index width = table.parts->inputs;
  for_each_row(pool, rows, width, [&](Index row) {
    const Matrix *part = table.parts, *end = part + table.count;
    Index output = ids[row] - first_id;
    while (part < end && output >= part->outputs) output -= part++->outputs;
    float* to = out + row * width;
    if (output < 0 || part == end) {
      std::memset(to, 0, width * sizeof(float));
    } else if (part->grouping) {
      read_grouped(*part, output, to);
    } else {
      with_format_of(*part, [&](auto layout) { read_output(layout, *part, output, to); });
    }
  });
}

}  // namespace shardline::ISA
