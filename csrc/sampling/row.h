// A row's options and random numbers, and the order and weights of its tokens.
#pragma once

#include <cfloat>

#include "core/exp.h"
#include "sampling/sample.h"

namespace pco::sampling {

// Keys are integers that sort as the logits do. NaN is above infinity, and both zeros are equal.
constexpr int32_t kInfinityKey = 0x7f800000;

PCO_HOST_DEVICE int32_t key_of(float logit) {
  const int32_t bits = bit_cast<int32_t>(logit), size = bits & INT32_MAX;
  return size > kInfinityKey ? INT32_MAX : bits < 0 ? -size : size;
}

PCO_HOST_DEVICE float logit_of(int32_t key) {
  return bit_cast<float>(key < 0 ? -key | INT32_MIN : key);
}

// A token's probability, relative to that of the logit `top`. It is 0 for -inf.
PCO_HOST_DEVICE float weight_of(float logit, float top, float inverse_temperature) {
  return exp_of_negative((logit - top) * inverse_temperature);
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
  float inverse_temperature, top_p, min_p;
  int top_k;  // 0 if it keeps all.
  bool is_greedy;
  Fault fault;  // kFaults if there is none.

  PCO_HOST_DEVICE Options(const Sampling& work, int64_t row)
      : top_p(work.top_p[row]), min_p(work.min_p[row]) {
    const float temperature = work.temperature[row];
    const int64_t k = work.top_k[row];
    // Subnormal numbers are avoided, since a CPU may be set to take them for zeros.
    inverse_temperature = max(1 / max(temperature, FLT_MIN), FLT_MIN);
    top_k = k < work.vocabulary ? k : 0;
    fault = !(temperature >= 0 && temperature <= FLT_MAX) ? kTemperature
            : k < 0                                       ? kTopK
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
