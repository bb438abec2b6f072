// Runs each row through its experts, and adds up the results in the order of their numbers.
//
// A choice is one row's use of one expert. Choices are sorted by expert and taken a wave at a time,
// which bounds the memory. Each product of a wave is one parallel region over all its experts: a
// task is some outputs of one expert, computed by the kernel that any other matrix has.
#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "matrix.h"
#include "pairs.h"

namespace shardline::ISA {
namespace {

constexpr Index kWaveChoices = 512;
constexpr Index kTasksOfThread = 16;           // so that the last keeps no thread waiting long
constexpr Index kFewestTaskWeights = 1 << 18;  // each task converts its rows for itself
constexpr Index kTaskValues = 1 << 15;  // to copy or add: fewer are not worth handing over

struct Choice {
  Index number;  // among all the rows' choices
  Index row;
  float weight;
};

// Neighbouring choices of one expert.
struct Band {
  Index expert;
  Index first;  // within the wave
  Index rows;
};

Index outputs_of(const Stack& stack) {
  Index outputs = 0;
  for (Index i = 0; i < stack.count; ++i) outputs += stack.parts[i].outputs;
  return stack.gated ? outputs / 2 : outputs;
}

template <class Body>
void each_row(Pool& pool, Index rows, Index width, Body body) {
  const Index task_rows = ceil_div(kTaskValues, width);
  pool.run(ceil_div(rows, task_rows), 0, [&](Index task, float*) {
    for (Index row = task * task_rows; row < min(rows, (task + 1) * task_rows); ++row) body(row);
  });
}

// At most `count` outputs from `first`, which is a multiple of 32.
Matrix slice(Matrix matrix, Index first, Index count) {
  Index panel_bytes = 0;
  if (matrix.grouping) {
    panel_bytes = matrix.grouping->panel_bytes;
  } else {
    with_format_of(matrix,
                   [&](auto layout) { panel_bytes = bytes_of<decltype(layout)>(matrix.inputs); });
  }
  const Index pair = first / outputs_of_pair(matrix);
  matrix.outputs = min(count, matrix.outputs - first);
  matrix.panels += 2 * pair * panel_bytes;
  if (matrix.bias) matrix.bias += pair * kPairWidth;
  if (matrix.scales) matrix.scales += pair * kPairWidth;
  return matrix;
}

// Each task is a whole product, which it runs on a pool of its own thread alone.
template <class Body>
void run_products(Pool& pool, Index tasks, Index scratch_floats, Body body) {
  std::atomic<bool> out_of_memory{false};
  pool.run(tasks, scratch_floats, [&](Index task, float* scratch) {
    try {
      thread_local Pool alone(1, 0);
      body(alone, task, scratch);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

// The grouped product: each band of x with its own expert's matrix.
void multiply_bands(Pool& pool, const Stack* matrices, Activation activation,
                    const std::vector<Band>& bands, const float* x, float* out) {
  const Index inputs = matrices->parts->inputs, outputs = outputs_of(*matrices);
  const Index count = bands.size();
  const Index wanted = ceil_div(outputs, ceil_div(pool.threads() * kTasksOfThread, count));
  const Index width = ceil_div(max(wanted, kFewestTaskWeights / inputs), kPairWidth) * kPairWidth;
  const Index slices = ceil_div(outputs, width);

  run_products(pool, count * slices, 0, [&](Pool& alone, Index task, float*) {
    const Band& band = bands[task / slices];
    const Stack& stack = matrices[band.expert];
    if (stack.count > 1) return;
    const Index first = task % slices * width;
    const Matrix part = slice(*stack.parts, first, width);
    (part.grouping ? multiply_grouped : multiply_uniform)(
        alone, part, activation, x + band.first * inputs,
        {out + band.first * outputs + first, outputs}, band.rows);
  });

  // A matrix of several parts cannot be sliced, and has the whole pool to itself.
  for (const Band& band : bands) {
    if (matrices[band.expert].count == 1) continue;
    linear(pool, matrices[band.expert], activation, x + band.first * inputs,
           out + band.first * outputs, band.rows);
  }
}

// Leaves in `ends` where each expert's choices end. A number that no expert has is left out.
std::vector<Choice> sorted_choices(const Routes& routes, Index rows, std::vector<Index>& ends) {
  const Index total = rows * routes.chosen, count = ends.size();
  const auto each = [&](auto use) {
    for (Index i = 0; i < total; ++i) {
      const Index expert = routes.experts[i];
      if (0 <= expert && expert < count) use(i, ends[expert]);
    }
  };
  each([](Index, Index& end) { ++end; });
  Index start = 0;
  for (Index& end : ends) {
    start += end;
    end = start - end;
  }
  std::vector<Choice> choices(start);
  each([&](Index i, Index& end) {
    choices[end++] = {i, i / routes.chosen, routes.weights[i]};
  });
  return choices;
}

// Multiplies each choice by its expert's matrix, a wave at a time. `fill(choice, inputs)` gives a
// choice its row, and `use(choices, count, results)` takes a wave's products.
template <class Fill, class Use>
void multiply_choices(Pool& pool, const Stack* matrices, Index count, Activation activation,
                      const Routes& routes, Index rows, Fill fill, Use use) {
  const Index inputs = matrices->parts->inputs, room = min(rows * routes.chosen, kWaveChoices);
  std::vector<Index> ends(count);
  const std::vector<Choice> choices = sorted_choices(routes, rows, ends);
  const std::unique_ptr<float[]> x(new float[room * inputs]);
  const std::unique_ptr<float[]> results(new float[room * outputs_of(*matrices)]);

  std::vector<Band> bands;
  Index wave = 0, next = 0;  // the first choice of this wave, and of the next band
  const auto flush = [&] {
    each_row(pool, next - wave, inputs, [&](Index i) { fill(choices[wave + i], &x[i * inputs]); });
    multiply_bands(pool, matrices, activation, bands, x.get(), results.get());
    use(&choices[wave], next - wave, results.get());
    bands.clear();
    wave = next;
  };
  for (Index expert = 0; expert < count; ++expert) {
    for (Index left = ceil_div(ends[expert] - next, kMostBandRows); left > 0; --left) {
      const Index height = ceil_div(ends[expert] - next, left);
      if (next + height - wave > room) flush();
      bands.push_back({expert, next - wave, height});
      next += height;
    }
  }
  if (!bands.empty()) flush();
}

}  // namespace

void experts_up(Pool& pool, const Experts& experts, const Routes& routes, const float* x,
                float* out, Index rows) {
  const Index width = experts.ups->parts->inputs, inner = outputs_of(*experts.ups);
  const auto fill = [&](const Choice& choice, float* to) {
    const float factor = experts.scales_inputs ? choice.weight : 1.0f;
    for (Index at = 0; at < width; ++at) to[at] = x[choice.row * width + at] * factor;
  };
  const auto keep = [&](const Choice* choices, Index count, const float* results) {
    each_row(pool, count, inner, [&](Index i) {
      std::memcpy(out + choices[i].number * inner, results + i * inner, inner * sizeof(float));
    });
  };
  multiply_choices(pool, experts.ups, experts.count, experts.activation, routes, rows, fill, keep);
}

void experts_down(Pool& pool, const Experts& experts, const Routes& routes, const float* x,
                  float* out, Index rows) {
  const Index inner = experts.downs->parts->inputs, width = outputs_of(*experts.downs);
  const auto fill = [&](const Choice& choice, float* to) {
    std::memcpy(to, x + choice.number * inner, inner * sizeof(float));
  };
  const auto add = [&](const Choice* choices, Index count, const float* results) {
    const Index columns = ceil_div(kTaskValues, count * kPanelWidth) * kPanelWidth;
    pool.run(ceil_div(width, columns), 0, [&](Index task, float*) {
      const Index first = task * columns, end = min(width, first + columns);
      for (Index i = 0; i < count; ++i) {
        const float factor = experts.scales_inputs ? 1.0f : choices[i].weight;
        float* to = out + choices[i].row * width;
        for (Index at = first; at < end; ++at) to[at] += results[i * width + at] * factor;
      }
    });
  };
  std::fill_n(out, rows * width, 0.0f);
  multiply_choices(pool, experts.downs, experts.count, Activation::none, routes, rows, fill, add);
}

void linear_by_head(Pool& pool, const Matrix* matrices, Index heads, const float* x, float* out,
                    Index rows) {
  const Index inputs = matrices->inputs, outputs = matrices->outputs;
  const auto multiply = [&](Pool& alone, Index task, float* own) {
    const Index head = task % heads, first = task / heads * kMostBandRows;
    const Index count = min<Index>(kMostBandRows, rows - first);
    for (Index row = 0; row < count; ++row) {
      const float* from = x + ((first + row) * heads + head) * inputs;
      std::memcpy(own + row * inputs, from, inputs * sizeof(float));
    }
    const Outputs to{out + (first * heads + head) * outputs, heads * outputs};
    multiply_uniform(alone, matrices[head], Activation::none, own, to, count);
  };
  run_products(pool, heads * ceil_div(rows, kMostBandRows), kMostBandRows * inputs, multiply);
}

void add_gated(Pool& pool, Index width, float* x, const float* y, const float* gates, Index rows) {
  each_row(pool, rows, width, [&](Index row) {
    const float factor = gates ? sigmoid(splat(gates[row]))[0] : 1.0f;
    for (Index at = row * width; at < (row + 1) * width; ++at) x[at] += y[at] * factor;
  });
}

}  // namespace shardline::ISA
