// A gate's arithmetic, for both devices. In float32 it uses only operations that round alike
// everywhere, and a sum that is exact, so equal logits give equal scores on any device.
#pragma once

#include <cfloat>

#include "core/exp.h"

namespace pco::moe {

template <typename T>
using OrderKey = Unsigned<sizeof(T)>;

// NaN counts as -inf, the infinities as the largest numbers, and -0 as 0.
template <typename T>
PCO_HOST_DEVICE T make_finite(T value) {
  constexpr T kLargest = sizeof(T) == 4 ? FLT_MAX : DBL_MAX;
  return (value > -kLargest ? min(value, kLargest) : -kLargest) + T{0};
}

// Integers in the order of the finite numbers. None is 0, so 0 can mean "not a candidate".
template <typename T>
PCO_HOST_DEVICE OrderKey<T> order_key(T finite) {
  constexpr OrderKey<T> kSign = OrderKey<T>{1} << (8 * sizeof(T) - 1);
  const auto bits = bit_cast<OrderKey<T>>(finite);
  return bits & kSign ? ~bits : bits | kSign;
}

template <typename T>
PCO_HOST_DEVICE T from_order_key(OrderKey<T> key) {
  constexpr OrderKey<T> kSign = OrderKey<T>{1} << (8 * sizeof(T) - 1);
  return bit_cast<T>(key & kSign ? key ^ kSign : ~key);
}

// A sum of up to 2048 terms from 0 to 1, whose result does not depend on their order.
template <typename T>
struct TermSum;

// Fixed point, in two integers that count units of 2^-20 and 2^-40. Adding a float whose last place
// is such a unit rounds a term to it.
template <>
struct TermSum<float> {
  uint32_t high = 0;
  int32_t low = 0;

  PCO_HOST_DEVICE void add(float term) {
    constexpr float kHigh = 8.0f, kLow = 12 * 0x1p-20f;
    const float rounded = term + kHigh;
    high += bit_cast<uint32_t>(rounded) - bit_cast<uint32_t>(kHigh);
    low += bit_cast<int32_t>(term - (rounded - kHigh) + kLow) - bit_cast<int32_t>(kLow);
  }

  PCO_HOST_DEVICE float value() const {
    return static_cast<float>((int64_t{high} << 20) + low) * 0x1p-40f;
  }
};

// float64 is for checking gradients, and a plain sum serves.
template <>
struct TermSum<double> {
  double high = 0;
  int32_t low = 0;

  PCO_HOST_DEVICE void add(double term) { high += term; }
  PCO_HOST_DEVICE double value() const { return high; }
};

}  // namespace pco::moe
