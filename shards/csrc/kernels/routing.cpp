// Chooses each row's experts from the router's logits.
#include "functions.h"
#include "reductions.h"
#include "table.h"

namespace shardline::ISA {
namespace {

constexpr float kLeast = -__FLT_MAX__;  // of the keys, so that any is above kExcluded
constexpr float kExcluded = -__builtin_inff();

// The place of the first of the largest keys, which it then excludes.
Index take_best(float* keys, Index count, float* key = nullptr) {
  Index best = 0;
  float largest = keys[0];
  for (Index i = 1; i < count; ++i) {
    if (keys[i] > largest) largest = keys[best = i];
  }
  if (key) *key = largest;
  keys[best] = kExcluded;
  return best;
}

// In place. There is room for a whole last vector.
void score(const Routing& routing, float* values) {
  const Index count = routing.count;
  if (routing.sigmoid) {
    for (Index i = 0; i < count; i += kLanes) {
      store(values + i, sigmoid(load<Floats>(values + i)));
    }
    return;
  }
  float peak = values[0];
  for (Index i = 1; i < count; ++i) peak = max(values[i], peak);
  for (Index i = 0; i < count; i += kLanes) store(values + i, exp(load<Floats>(values + i) - peak));
  const float total = sum_over(values, count, [](auto value) { return value; });
  for (Index i = 0; i < count; ++i) values[i] /= total;
}

void exclude_groups(const Routing& routing, float* keys, float* totals) {
  const Index size = routing.count / routing.groups;
  for (Index group = 0; group < routing.groups; ++group) {
    float *own = keys + group * size, first, second;
    const Index best = take_best(own, size, &first);
    const Index next = take_best(own, size, &second);
    own[next] = second;
    own[best] = first;
    totals[group] = max(first + second, kLeast);
  }
  for (Index i = 0; i < routing.chosen_groups; ++i) take_best(totals, routing.groups);
  for (Index i = 0; i < routing.count; ++i) {
    if (totals[i / size] != kExcluded) keys[i] = kExcluded;
  }
}

void route_row(const Routing& routing, const float* logits, int32_t* experts, float* weights,
               float* scratch) {
  const Index count = routing.count;
  float *keys = scratch, *totals = keys + count, *scores = totals + routing.groups;
  store(scores + count, Floats{});
  std::memcpy(scores, logits, count * sizeof(float));
  score(routing, scores);
  // Logits keep an order that saturated scores lose. A NaN becomes the least key.
  const bool by_logits = !routing.correction && routing.chosen_groups == routing.groups;
  for (Index i = 0; i < count; ++i) {
    const float corrected = routing.correction ? scores[i] + routing.correction[i] : scores[i];
    keys[i] = max(by_logits ? logits[i] : corrected, kLeast);
  }
  if (routing.chosen_groups < routing.groups) exclude_groups(routing, keys, totals);

  float total = 0;
  for (Index i = 0; i < routing.chosen; ++i) {
    experts[i] = take_best(keys, count);
    total += weights[i] = scores[experts[i]];
  }
  for (Index i = 0; i < routing.chosen; ++i) {
    if (routing.renormalize) weights[i] /= total + 1e-20f;
    weights[i] *= routing.scale;
    if (routing.scales) weights[i] *= routing.scales[experts[i]];
  }
}

}  // namespace

void route(Pool& pool, const Routing& routing, const float* logits, const Routes& routes,
           Index rows) {
  pool.run(rows, 2 * routing.count + routing.groups + kLanes, [&](Index row, float* scratch) {
    route_row(routing, logits + row * routing.count, routes.experts + row * routing.chosen,
              routes.weights + row * routing.chosen, scratch);
  });
}

}  // namespace shardline::ISA
