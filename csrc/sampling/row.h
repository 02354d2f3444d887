// A row's options and random numbers, and the order and weights of its tokens.
#pragma once

#include <cfloat>
#include <cmath>

#include "sampling/sample.h"

namespace pco::sampling {

// Keys are integers that sort as the logits do. NaN is above infinity, and both zeros are equal.
constexpr int32_t kInfinityKey = 0x7f800000, kNaNKey = kInfinityKey + 1;

PCO_HOST_DEVICE int32_t key_of_number(float logit) {
  const int32_t bits = bit_cast<int32_t>(logit), negative = bits >> 31;
  return ((bits & INT32_MAX) ^ negative) - negative;
}

PCO_HOST_DEVICE int32_t key_of(float logit) {
  const int32_t is_nan = -static_cast<int32_t>(logit != logit);
  return (key_of_number(logit) & ~is_nan) | (kNaNKey & is_nan);
}

PCO_HOST_DEVICE float logit_of(int32_t key) {
  return bit_cast<float>(key < 0 ? -key | INT32_MIN : key);
}

constexpr float kLog2E = 1.442695041f;

// A token's probability relative to that of the logit `top`: 2^((logit - top) * factor). It is 0
// for -inf, below 2^-125, and without `is_kept`. These instructions are most of the sampler's work,
// so they are fewer than core/exp.h's. The polynomial is within 2e-7.
PCO_HOST_DEVICE float weight_of(float logit, float top, float factor, bool is_kept = true) {
  constexpr float kRounder = 0x1.8p23f;  // A sum with this has no bits below 1.
  const float power = (logit - top) * factor, rounded = power + kRounder;
  const float r = power - (rounded - kRounder);
  float series = 0.00132647273f;
  series = series * r + 0.00967151299f;
  series = series * r + 0.0555073358f;
  series = series * r + 0.240222424f;
  series = series * r + 0.693147004f;
  series = series * r + 1;
  const uint32_t scaled = bit_cast<uint32_t>(series) + (bit_cast<uint32_t>(rounded) << 23);
  return bit_cast<float>(scaled & -static_cast<uint32_t>(is_kept & (power > -125)));
}

// Ranks order a row's tokens without ties: by their keys, and then the lower id is the higher rank.
// Top-k, top-p and min-p each keep the tokens from some rank up.
struct Ranks {
  int id_bits;

  explicit Ranks(const Sampling& work) : id_bits(bit_width(work.n_chunk() * kChunk - 1)) {}

  PCO_HOST_DEVICE int64_t of(int32_t key, int id) const {
    return static_cast<uint64_t>(key) << id_bits | (id ^ low_bits(id_bits));
  }

  PCO_HOST_DEVICE int32_t key(int64_t rank) const { return rank >> id_bits; }
  PCO_HOST_DEVICE int id(int64_t rank) const { return ~rank & low_bits(id_bits); }
  PCO_HOST_DEVICE int64_t lowest() const { return of(-kInfinityKey, low_bits(id_bits)); }
};

struct Options {
  float factor;  // For `weight_of`.
  float top_p, min_p;
  int top_k;  // 0 if it keeps all.
  bool is_greedy;
  Fault fault;  // kFaults if there is none.

  PCO_HOST_DEVICE Options(const Sampling& work, int64_t row)
      : top_p(work.top_p[row]), min_p(work.min_p[row]) {
    const float temperature = work.temperature[row];
    const int64_t k = work.top_k[row];
    // Subnormal numbers are avoided, since a CPU may be set to take them for zeros.
    factor = max(kLog2E / max(temperature, FLT_MIN), FLT_MIN);
    top_k = k > 0 && k < work.vocabulary ? k : 0;
    fault = !(temperature >= 0 && temperature <= FLT_MAX) ? kTemperature
            : k < -1                                      ? kTopK
            : !(top_p >= 0 && top_p <= 1)                 ? kTopP
            : !(min_p >= 0 && min_p <= 1)                 ? kMinP
                                                          : kFaults;
    is_greedy = fault != kFaults || temperature < FLT_MIN || top_p < FLT_MIN || k == 1;
  }
};

// SplitMix64, started from a hash of the seed and the step. Users store seeds to get the same
// tokens again, so this must not change.
class Random {
 public:
  PCO_HOST_DEVICE Random(const Sampling& work, int64_t row) {
    const uint64_t stream = work.seed.is_shared ? row : 0;
    state_ = mix(mix(mix(work.seed[row] + kGamma) + stream * kGamma) + work.step[row] * kGamma);
  }

  PCO_HOST_DEVICE uint64_t next() { return mix(state_ += kGamma); }

 private:
  static constexpr uint64_t kGamma = 0x9e3779b97f4a7c15;

  PCO_HOST_DEVICE static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  uint64_t state_;
};

}  // namespace pco::sampling
