// From logits to probabilities. torch's versions of these round differently on each processor.
#include <cmath>
#include <initializer_list>

#include "functions.h"
#include "reductions.h"
#include "table.h"

namespace shardline::ISA {
namespace {

constexpr Index kSumBlock = 256;  // terms added in float32; the blocks are added in double
constexpr int kDigitBits = 11;
constexpr Index kDigits = 1 << kDigitBits;

double long_sum(const float* x, Index count) {
  double total = 0;
  for (Index i = 0; i < count; i += kSumBlock) {
    total += sum_over(x + i, min(kSumBlock, count - i), [](auto v) { return v; });
  }
  return total;
}

// Of a number from 1 up. The C library's may differ in its last bit between systems.
double logarithm(double x) {
  int twos = 0;
  const double mantissa = 2 * std::frexp(x, &twos);
  const double ratio = (mantissa - 1) / (mantissa + 1);  // ln is 2 atanh of this
  double series = 0;
  for (int odd = 21; odd > 0; odd -= 2) series = series * ratio * ratio + 1.0 / odd;
  return 2 * ratio * series + (twos - 1) * 0.6931471805599453;
}

float largest(const float* x, Index count) {
  const Index whole = count / kLanes * kLanes;
  Floats peaks = splat(x[0]);
  for (Index i = 0; i < whole; i += kLanes) peaks = max(peaks, load<Floats>(x + i));
  float peak = largest_lane(peaks);
  for (Index i = whole; i < count; ++i) peak = max(peak, x[i]);
  return peak;
}

// An integer that sorts as the float does.
INLINE uint32_t key_of(float merit) {
  const uint32_t bits = load<uint32_t>(&merit);
  return bits ^ (-(bits >> 31) | 0x80000000);
}

// As backends/reductions.py counts a weight. NaN counts as nothing.
INLINE int64_t units_of(float weight) {
  return static_cast<int64_t>(min(max(weight, 0.0f), 1.0f) * 0x1p43f);
}

// Finds the key a digit at a time, and keeps in `members` the tokens that still match it.
float row_threshold(const float* merits, const float* weights, Index width, float share,
                    int64_t* masses, int32_t* members) {
  Index count = 0;
  for (Index i = 0; i < width; ++i) members[count] = i, count += weights[i] >= 0x1p-43f;
  int64_t wanted = -1;
  for (const int shift : {32 - kDigitBits, 32 - 2 * kDigitBits, 0}) {
    const auto digit_of = [&](int32_t i) { return key_of(merits[i]) >> shift & (kDigits - 1); };
    std::memset(masses, 0, kDigits * sizeof *masses);
    int64_t total = 0;
    for (Index i = 0; i < count; ++i) {
      const int64_t units = units_of(weights[members[i]]);
      masses[digit_of(members[i])] += units, total += units;
    }
    if (wanted < 0) wanted = max<int64_t>(std::ceil(total * static_cast<double>(share)), 1);
    Index digit = kDigits - 1, kept = 0;
    while (digit > 0 && masses[digit] < wanted) wanted -= masses[digit--];
    for (Index i = 0; i < count; ++i) {
      const int32_t member = members[i];
      members[kept] = member, kept += digit_of(member) == digit;
    }
    count = kept;
  }
  return count ? merits[members[0]] : NAN;
}

}  // namespace

void soft_cap(Pool& pool, Index width, float cap, float* x, Index rows) {
  pool.run(rows, 0, [&](Index row, float*) {
    float* own = x + row * width;
    for (Index i = 0; i < width; i += kLanes) {
      store_some(own + i, tanh(load_some(own + i, width - i) / cap) * cap, width - i);
    }
  });
}

void softmax(Pool& pool, Index width, bool log, const float* x, float* out, Index rows) {
  pool.run(rows, 0, [&](Index row, float*) {
    const float* from = x + row * width;
    float* to = out + row * width;
    const float peak = largest(from, width);
    for (Index i = 0; i < width; i += kLanes) {
      store_some(to + i, exp(load_some(from + i, width - i) - peak), width - i);
    }
    const double total = long_sum(to, width);
    if (log) {
      const float offset = logarithm(total);
      for (Index i = 0; i < width; ++i) to[i] = from[i] - peak - offset;
    } else {
      const float factor = 1 / total;
      for (Index i = 0; i < width; ++i) to[i] *= factor;
    }
  });
}

void total(Pool& pool, Index width, const float* x, float* out, Index rows) {
  for_each_row(pool, rows, width, [&](Index row) { out[row] = long_sum(x + row * width, width); });
}

void threshold(Pool& pool, Index width, const float* merits, const float* weights,
               const float* shares, float* out, Index rows) {
  pool.run(rows, 2 * kDigits + width, [&](Index row, float* scratch) {
    out[row] = row_threshold(merits + row * width, weights + row * width, width, shares[row],
                             reinterpret_cast<int64_t*>(scratch),
                             reinterpret_cast<int32_t*>(scratch + 2 * kDigits));
  });
}

}  // namespace shardline::ISA
