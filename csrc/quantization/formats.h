// The number formats, and the one encoder and decoder that both devices use for all of them.
#pragma once

#include <cfloat>

#include "common/numbers.h"

namespace pco::quantization {

// A sign bit, then the exponent with a bias of 2^(e-1) - 1, then the mantissa. With subnormals.
struct Format {
  int exponent_bits;
  int mantissa_bits;
  int reserved_codes;  // The highest magnitudes, which OCP keeps for NaN and infinity.

  PCO_HOST_DEVICE constexpr int bits() const { return 1 + exponent_bits + mantissa_bits; }
};

struct NamedFormat {
  const char* name;
  Format format;
};

constexpr NamedFormat kFormats[] = {
    {"fp8_e4m3", {4, 3, 1}},      {"fp8_e5m2", {5, 2, 4}},  {"fp8_e4m3_full", {4, 3, 0}},
    {"fp8_e5m2_full", {5, 2, 0}}, {"fp12_e4m7", {4, 7, 0}}, {"fp6_e3m2", {3, 2, 0}},
    {"fp6_e2m3", {2, 3, 0}},      {"fp4_e2m1", {2, 1, 0}},
};

// Calls `function` with the width of a format's codes as a constant.
template <typename Function>
void visit_bits(const Format& format, Function function) {
  switch (format.bits()) {
    case 4:
      return function(std::integral_constant<int, 4>{});
    case 6:
      return function(std::integral_constant<int, 6>{});
    case 8:
      return function(std::integral_constant<int, 8>{});
    default:
      return function(std::integral_constant<int, 12>{});
  }
}

constexpr uint32_t kSignBit = 0x80000000, kExponentBits = 0x7f800000, kQuietNaN = 0x7fc00000;

// Neither direction branches, or on a CPU meets a subnormal float32, which some are slow at.
class Codec {
 public:
  explicit Codec(const Format& format)
      : format(format),
        dropped_(23 - format.mantissa_bits),
        rebias_((128 - (1 << (format.exponent_bits - 1))) << 23),
        least_normal_(rebias_ + (1 << 23)),
        largest(bit_cast<float>(
            ((low_bits(format.bits() - 1) - format.reserved_codes) << dropped_) + rebias_)) {}

  // To the nearest code, ties to even, and saturating. `value` is not NaN.
  template <int kBits>
  PCO_HOST_DEVICE uint32_t encode(float value) const {
    return round(value).code | sign<kBits>(value);
  }

  // To one of the two nearest codes, each with the probability that makes the mean `value`.
  template <int kBits>
  PCO_HOST_DEVICE uint32_t encode(float value, uint32_t random) const {
    const Rounded nearest = round(value);
    const float uniform = bit_cast<float>(0x3f800000 | random >> 9) - 1.0f;
    const float threshold = uniform * nearest.step;
    return (nearest.code + (nearest.error > threshold) - (-nearest.error > threshold)) |
           sign<kBits>(value);
  }

  // Takes the code in the top bits of a word, whatever is below them. Reserved codes give NaN.
  template <int kBits>
  PCO_HOST_DEVICE float decode(uint32_t top) const {
#if PCO_PTX
    // Subnormals cost nothing here, so move the fields into a float32's and multiply by the bias.
    const int shift = 8 - format.exponent_bits;
    const uint32_t fields = kSignBit | low_bits(kBits - 1) << (32 - kBits) >> shift;
    const float tiny = bit_cast<float>(static_cast<int32_t>(top) >> shift & fields);
    const float value = tiny * bit_cast<float>(rebias_ + (127 << 23));
    return kBits == 8 && fabsf(value) > largest ? bit_cast<float>(kQuietNaN) : value;
#else
    const uint32_t fields = top & (low_bits(kBits - 1) << (32 - kBits));
    const float as_normal = bit_cast<float>((fields >> (8 - format.exponent_bits)) + rebias_);
    // A subnormal was given a leading 1 and half its exponent. Undoing that lowers no other number.
    const float as_subnormal = as_normal + (as_normal - bit_cast<float>(least_normal_));
    uint32_t size = lesser(bit_cast<uint32_t>(as_normal), bit_cast<uint32_t>(as_subnormal));
    if (kBits == 8) size |= -static_cast<uint32_t>(as_normal > largest) & kQuietNaN;
    return bit_cast<float>(size | (top & kSignBit));
#endif
  }

  Format format;

 private:
  struct Rounded {
    uint32_t code;
    float error, step;
  };

  // Adding a power of two whose last place is the format's step there does the rounding.
  PCO_HOST_DEVICE Rounded round(float value) const {
    const uint32_t size =
        lesser(bit_cast<uint32_t>(value) & ~kSignBit, bit_cast<uint32_t>(largest));
    const uint32_t binade = greater(size & kExponentBits, least_normal_);
    const uint32_t rounder = binade + (dropped_ << 23);
    const float sum = bit_cast<float>(size) + bit_cast<float>(rounder);
    return {bit_cast<uint32_t>(sum) - rounder + ((binade - least_normal_) >> dropped_),
            bit_cast<float>(size) - (sum - bit_cast<float>(rounder)),
            bit_cast<float>(rounder - (23 << 23))};
  }

  template <int kBits>
  PCO_HOST_DEVICE static uint32_t sign(float value) {
    return bit_cast<uint32_t>(value) >> (32 - kBits) & 1 << (kBits - 1);
  }

  uint32_t dropped_;       // Mantissa bits that float32 has and the format has not.
  uint32_t rebias_;        // The difference of the two biases, as float32 bits.
  uint32_t least_normal_;  // As float32 bits.

 public:
  float largest;
};

// How a group is scaled, given the bits of its largest magnitude. Those of NaN compare highest.
struct Scaling {
  float scale;
  float boost = 1;  // Applied first. It is 1 but where the multiplier alone would overflow.
  float multiplier;
  bool is_finite;

  PCO_HOST_DEVICE Scaling(uint32_t amax_bits, float largest)
      : is_finite(amax_bits < kExponentBits) {
    const float amax = bit_cast<float>(amax_bits);
    if (amax < 0x1p-100f) boost = 0x1p64f;
    scale = is_finite ? amax / largest : bit_cast<float>(kQuietNaN);
    multiplier = amax > 0 ? largest / (amax * boost) : 0;
  }
};

// The largest finite T.
template <typename T>
PCO_HOST_DEVICE constexpr float largest_finite() {
  if (std::is_same_v<T, Float16>) return 65504;
  return std::is_same_v<T, BFloat16> ? 0x1.fep127f : FLT_MAX;
}

// Whether a group may hold a value that T cannot, and so needs `saturate`. Both let NaN through.
template <typename T>
PCO_HOST_DEVICE bool may_overflow(float scale, float largest) {
  return scale * largest > largest_finite<T>();
}

template <typename T>
PCO_HOST_DEVICE float saturate(float value) {
  return clamp(value, -largest_finite<T>(), largest_finite<T>());
}

// Counter-based: the bits for an element depend on the seed and its flat index alone. The seed goes
// through SplitMix64, and the index through two rounds of keyed multiply-xorshift.
class RandomBits {
 public:
  explicit RandomBits(uint64_t seed) {
    seed += 0x9e3779b97f4a7c15;
    seed = (seed ^ seed >> 30) * 0xbf58476d1ce4e5b9;
    seed = (seed ^ seed >> 27) * 0x94d049bb133111eb;
    seed ^= seed >> 31;
    keys_[0] = seed, keys_[1] = seed >> 32;
  }

  PCO_HOST_DEVICE uint32_t operator()(uint64_t index) const {
    uint32_t bits = static_cast<uint32_t>(index) * 0x9e3779b9 + keys_[0];
    bits = (bits ^ bits >> 16) * 0x21f0aaad + static_cast<uint32_t>(index >> 32);
    return (bits ^ bits >> 15 ^ keys_[1]) * 0x735a2d97;
  }

 private:
  uint32_t keys_[2];
};

}  // namespace pco::quantization
