// The number types of a group's scale, and the outer scale that some schemes put on top of it.
#pragma once

#include "formats/elements.h"

namespace pco::quantization {

enum class ScaleType {
  kFloat32,
  kE8M0,  // A byte that stands for 2^(byte - 127). 255 is NaN.
  kE4M3,  // A byte in the format fp8_e4m3.
};

PCO_HOST_DEVICE constexpr int size_of(ScaleType type) {
  return type == ScaleType::kFloat32 ? 4 : 1;
}

PCO_HOST_DEVICE float decode_e8m0(uint32_t byte) {
  return bit_cast<float>(byte == 255 ? kQuietNaN : max(byte << 23, 1u << 22));
}

PCO_HOST_DEVICE float decode_e4m3(uint32_t byte) {
#if PCO_PTX
  // Subnormals cost nothing here, so move the fields into a float32's and multiply by the bias.
  const float value =
      bit_cast<float>(static_cast<int32_t>(byte << 24) >> 4 & 0x87f00000) * 0x1p120f;
  return fabsf(value) > 448 ? bit_cast<float>(kQuietNaN) : value;
#else
  const uint32_t size = byte & 0x7f;
  const float value = size < 8 ? size * 0x1p-9f : bit_cast<float>((size << 20) + (120 << 23));
  return bit_cast<float>(size == 0x7f ? kQuietNaN : bit_cast<uint32_t>(value) | byte >> 7 << 31);
#endif
}

// For a type of one byte.
PCO_HOST_DEVICE float decode_scale(ScaleType type, uint32_t byte) {
  return type == ScaleType::kE8M0 ? decode_e8m0(byte) : decode_e4m3(byte);
}

// Some checkpoints multiply by their outer scale and others divide. With both numbers, each keeps
// its own rounding.
struct OuterScale {
  float multiplier, divisor;

  PCO_HOST_DEVICE float apply(float scale) const { return scale * multiplier / divisor; }
};

}  // namespace pco::quantization
