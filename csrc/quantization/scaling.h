// How a group's scale is chosen, for each type of scale. docs/quantization.md gives the rules.
#pragma once

#include "formats/layout.h"

namespace pco::quantization {

constexpr float kE4M3Largest = 448, kE4M3SmallestNormal = 0x1p-6f;

// A matrix of zeros has this outer scale. With it, every group's scale and its reciprocal are
// normal float32 numbers.
constexpr float kMinOuterScale = 0x1p-120f;

// It gives a matrix's largest group the largest scale.
PCO_HOST_DEVICE float outer_scale_for(uint32_t amax_bits, float largest) {
  return bit_cast<float>(amax_bits) / (kE4M3Largest * largest);
}

// The bits of a magnitude, which compare as the magnitudes do. Those of NaN compare highest.
template <typename T>
PCO_HOST_DEVICE uint32_t magnitude_bits(T value) {
  return bit_cast<uint32_t>(static_cast<float>(value)) & ~kSignBit;
}

// The same, but 0 for NaN and infinity, so that they do not spoil an outer scale.
template <typename T>
PCO_HOST_DEVICE uint32_t finite_magnitude_bits(T value) {
  return magnitude_bits(value) < kExponentBits ? magnitude_bits(value) : 0;
}

// Made from the bits of a group's largest magnitude, the largest code, and the outer scale if there
// is one. An element is multiplied by `boost` and then by `multiplier`, and rounded to a code.
template <ScaleType kType>
struct Scaling;

template <>
struct Scaling<ScaleType::kFloat32> {
  static constexpr bool kMayExceed = false;  // Whether an element can land beyond the largest code.
  float scale;
  float boost = 1;  // It is 1 unless the multiplier alone would overflow.
  float multiplier;
  bool is_finite;

  PCO_HOST_DEVICE Scaling(uint32_t amax_bits, float largest, float = 1)
      : is_finite(amax_bits < kExponentBits) {
    const float amax = bit_cast<float>(amax_bits);
    if (amax < 0x1p-100f) boost = 0x1p64f;
    scale = is_finite ? amax / largest : bit_cast<float>(kQuietNaN);
    multiplier = amax > 0 ? largest / (amax * boost) : 0;
  }

  PCO_HOST_DEVICE void store(uint8_t* to) const { store_scale(to, scale); }
};

// OCP's rule: the power of two that moves amax into the binade of the largest code.
template <>
struct Scaling<ScaleType::kE8M0> {
  static constexpr bool kMayExceed = true;
  static constexpr float boost = 1;
  int byte;
  float multiplier;
  bool is_finite;

  PCO_HOST_DEVICE Scaling(uint32_t amax_bits, float largest, float = 1)
      : is_finite(amax_bits < kExponentBits) {
    const int largest_exponent = (bit_cast<int>(largest) >> 23) - 127;
    byte = max(static_cast<int>(amax_bits >> 23) - largest_exponent, 0);
    // Like torchao, it divides by 2^-126 where the scale is the subnormal 2^-127.
    multiplier = bit_cast<float>((254 - max(byte, 1)) << 23);
  }

  PCO_HOST_DEVICE void store(uint8_t* to) const { *to = is_finite ? byte : 0xff; }
};

// The divisions are torchao's, in its order. Any other would change some codes.
template <>
struct Scaling<ScaleType::kE4M3> {
  static constexpr bool kMayExceed = true;
  static constexpr float boost = 1;
  int byte;
  float multiplier;
  bool is_finite;

  PCO_HOST_DEVICE Scaling(uint32_t amax_bits, float largest, float outer)
      : is_finite(amax_bits < kExponentBits) {
    const float wanted = bit_cast<float>(amax_bits) / largest / outer;
    const uint32_t bits = bit_cast<uint32_t>(clamp(wanted, kE4M3SmallestNormal, kE4M3Largest));
    const uint32_t rounded = (bits + low_bits(19) + (bits >> 20 & 1)) >> 20;
    byte = rounded - ((127 - 7) << 3);
    multiplier = 1 / outer / bit_cast<float>(rounded << 20);
  }

  PCO_HOST_DEVICE void store(uint8_t* to) const { *to = is_finite ? byte : 0x7f; }
};

}  // namespace pco::quantization
