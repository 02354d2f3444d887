// The gated activations of an expert, and their derivatives, for both devices.
#pragma once

#include <cmath>

#include "core/exp.h"

namespace pco::gemm {

enum class Activation { kSwiGlu, kGeGlu, kGeGluTanh, kClampedSwiGlu };

// Where a projection keeps its gate and up columns: one half after the other, in turns, or in two
// matrices.
enum class Order { kHalves, kInterleaved, kSeparate };

template <typename T>
struct Activated {
  T value, by_gate, by_up;  // The last two are its partial derivatives.
};

// Its last bits differ between devices, as those of the products do.
template <typename T>
PCO_HOST_DEVICE T fast_sigmoid(T x) {
#if PCO_PTX
  if constexpr (sizeof(T) == 4) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.442695041f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + x));
    return x;
  } else
#endif
    return sigmoid(x);
}

// Each activation is `gate * share(gate) * up`, with a share from 0 to 1.
template <Activation kKind, typename T>
PCO_HOST_DEVICE Activated<T> activate(T gate, T up) {
  constexpr bool kClamps = kKind == Activation::kClampedSwiGlu;
  constexpr T kLimit = 7, kSlope = kClamps ? 1.702 : 1;  // Those of gpt-oss.
  const bool gate_is_clamped = kClamps && gate > kLimit;
  const bool up_is_clamped = kClamps && (up > kLimit || up < -kLimit);
  if constexpr (kClamps) gate = min(gate, kLimit), up = clamp(up, -kLimit, kLimit) + 1;
  T share, share_slope;
  if constexpr (kKind == Activation::kGeGlu) {
    constexpr T kRootOfHalf = 0.70710678118654752, kNormalPeak = 0.39894228040143268;
    share = T{0.5} * (1 + std::erf(gate * kRootOfHalf));
    share_slope = kNormalPeak * exp_of_negative(T{-0.5} * gate * gate);
  } else if constexpr (kKind == Activation::kGeGluTanh) {
    constexpr T kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;  // 2 sqrt(2 / pi).
    share = fast_sigmoid(gate * (kLinear + kCubic * gate * gate));
    share_slope = share * (1 - share) * (kLinear + 3 * kCubic * gate * gate);
  } else {
    share = fast_sigmoid(kSlope * gate);
    share_slope = kSlope * (share - share * share);
  }
  return {gate * share * up, gate_is_clamped ? 0 : (share + gate * share_slope) * up,
          up_is_clamped ? 0 : gate * share};
}

// Calls `function` with the kind as a compile-time constant.
template <typename Function>
PCO_HOST_DEVICE void visit_activation(Activation kind, Function function) {
  using A = Activation;
  if (kind == A::kSwiGlu) return function(std::integral_constant<A, A::kSwiGlu>{});
  if (kind == A::kGeGlu) return function(std::integral_constant<A, A::kGeGlu>{});
  if (kind == A::kGeGluTanh) return function(std::integral_constant<A, A::kGeGluTanh>{});
  function(std::integral_constant<A, A::kClampedSwiGlu>{});
}

}  // namespace pco::gemm
