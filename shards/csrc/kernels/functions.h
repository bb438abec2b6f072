// Elementwise functions, accurate to about 1e-7.
#pragma once

#include "simd.h"

namespace shardline::ISA {

template <int kCount>
INLINE Floats polynomial(Floats x, const float (&highest_first)[kCount]) {
  Floats value = splat(highest_first[0]);
  UNROLL for (int i = 1; i < kCount; ++i) value = multiply_add(value, x, splat(highest_first[i]));
  return value;
}

// Exactly 0 below -80, which keeps slow subnormal numbers out of later products. NaN stays NaN.
INLINE Floats exp(Floats x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  x = min(splat(88.0f), x);
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRound));
  const Floats twos = shifted - kRound;
  // x - twos * ln 2, with ln 2 in two pieces so that the first product is exact.
  Floats rest = multiply_add(twos, splat(-0.693359375f), x);
  rest = multiply_add(twos, splat(2.12194440e-4f), rest);
  const Floats series = polynomial(
      rest, {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f});
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -80.0f ? Floats{} : series * power;
}

INLINE Floats tanh(Floats x) {
  // Near zero the closed form cancels, and a soft cap multiplies its error.
  const Floats square = x * x;
  const Floats series =
      x * polynomial(square, {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f});
  return square < 0.0625f ? series : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
INLINE Floats normal_cdf(Floats x) {
  const Floats z = max(-x, x) * 0.707106781f;
  const Floats t = 1.0f / multiply_add(z, splat(0.3275911f), splat(1.0f));
  const Floats tail =
      0.5f * t * exp(-z * z) *
      polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
  return x < 0.0f ? tail : 1.0f - tail;
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

INLINE Floats activate(Activation activation, Floats x) {
  switch (activation.function) {
    case Activation::silu:
      return x / (1.0f + exp(-x));
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u
      return x / (1.0f + exp(-1.595769122f * (x + 0.044715f * x * x * x)));
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::relu:
      return x < 0 ? splat(0) : x;
    case Activation::relu2:
      return x < 0.0f ? Floats{} : x * x;
    case Activation::clamped_swiglu:
      x = min(splat(activation.limit), x);
      return x / (1.0f + exp(-activation.alpha * x));
    case Activation::none:
      break;
  }
  return x;
}

INLINE Floats gate(Activation activation, Floats gates, Floats ups) {
  if (activation.function == Activation::clamped_swiglu) {
    ups = max(splat(-activation.limit), min(splat(activation.limit), ups)) + 1.0f;
  }
  return activate(activation, gates) * ups;
}

}  // namespace shardline::ISA
