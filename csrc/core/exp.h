// The exponential and the sigmoid. In float32 they use only operations that round alike on every
// device, and that a CPU can vectorize.
#pragma once

#include <cmath>

#include "core/numbers.h"

namespace pco {

// e^x for x <= 0, within 2 units in the last place, and 0 where it would be near the subnormals.
PCO_HOST_DEVICE float exp_of_negative(float x) {
  constexpr float kRounder = 0x1.8p23f;  // A sum with this has no bits below 1.
  constexpr float kLog2E = 1.442695041f, kLn2High = 0x1.62e4p-1f, kLn2Low = 1.428606820e-6f;
  const float rounded = x * kLog2E + kRounder, n = rounded - kRounder;
  const float r = (x - n * kLn2High) - n * kLn2Low;
  float series = 1.0f / 5040;
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * (r * r) + r + 1.0f;
  const uint32_t scaled = bit_cast<uint32_t>(series) + (bit_cast<uint32_t>(rounded) << 23);
  return bit_cast<float>(scaled & -static_cast<uint32_t>(x > -86.0f));
}

PCO_HOST_DEVICE double exp_of_negative(double x) { return exp(x); }

template <typename T>
PCO_HOST_DEVICE T sigmoid(T x) {
  const T e = exp_of_negative(x < 0 ? x : -x);
  return (x < 0 ? e : T{1}) / (1 + e);
}

}  // namespace pco
