// Loops over one row, which vectorize in the function that they are inlined into.
#pragma once

#include <algorithm>

#include "transformer/rope.h"

namespace pco::transformer {

// It sums 32 interleaved parts, so that the order does not depend on the width of a vector.
PCO_HOST_DEVICE float dot(const float* a, const float* b, int64_t count) {
  constexpr int kParts = 32;
  float parts[kParts] = {};
  const int64_t n_whole = count / kParts * kParts;
  for (int64_t first = 0; first < n_whole; first += kParts) {
#pragma omp simd
    for (int64_t i = 0; i < kParts; ++i) parts[i] += a[first + i] * b[first + i];
  }
  for (int64_t i = n_whole; i < count; ++i) parts[i - n_whole] += a[i] * b[i];
#pragma GCC unroll 5
  for (int half = kParts / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  }
  return parts[0];
}

template <typename From, typename To>
PCO_HOST_DEVICE void convert(const From* from, int count, To* to) {
  for (int i = 0; i < count; ++i) to[i] = To(float(from[i]));
}

PCO_HOST_DEVICE void widen(Floats from, int64_t offset, int count, float* to) {
  switch (from.type) {
    case FloatType::kFloat16:
      return convert(static_cast<const Float16*>(from.data) + offset, count, to);
    case FloatType::kBFloat16:
      return convert(static_cast<const BFloat16*>(from.data) + offset, count, to);
    default:
      return convert(static_cast<const float*>(from.data) + offset, count, to);
  }
}

PCO_HOST_DEVICE void narrow(const float* from, int count, Floats to, int64_t offset) {
  switch (to.type) {
    case FloatType::kFloat16:
      return convert(from, count, static_cast<Float16*>(to.data) + offset);
    case FloatType::kBFloat16:
      return convert(from, count, static_cast<BFloat16*>(to.data) + offset);
    default:
      return convert(from, count, static_cast<float*>(to.data) + offset);
  }
}

// One token's turns, for heads of up to kMaxSize channels.
template <int kMaxSize>
class Turns {
 public:
  Turns(int n_pair, bool is_interleaved) : n_pair_(n_pair), is_interleaved_(is_interleaved) {}

  template <typename TurnOf>
  PCO_HOST_DEVICE void set(TurnOf turn_of) {
#pragma GCC ivdep
    for (int i = 0; i < n_pair_; ++i) {
      const Turn turn = turn_of(i);
      cos_[i] = turn.cos, sin_[i] = turn.sin;
    }
  }

  // It writes only the channels that turn. `out` may be `x`.
  template <typename T>
  PCO_HOST_DEVICE void apply(const T* x, T* out) const {
    const int n = n_pair_;
    const auto turn_pair = [&](int pair, int a, int b) __attribute__((always_inline)) {
      const Turn turn{cos_[pair], sin_[pair]};
      const float p = float(x[a]), q = float(x[b]);
      out[a] = T(turn.first(p, q)), out[b] = T(turn.second(p, q));
    };
    if (is_interleaved_) {
#pragma GCC ivdep
      for (int i = 0; i < n; ++i) turn_pair(i, 2 * i, 2 * i + 1);
    } else {
#pragma GCC ivdep
      for (int i = 0; i < n; ++i) turn_pair(i, i, i + n);
    }
  }

 private:
  int n_pair_;
  bool is_interleaved_;
  float cos_[kMaxSize / 2], sin_[kMaxSize / 2];
};

}  // namespace pco::transformer
