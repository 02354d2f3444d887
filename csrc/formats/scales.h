// The number types of a group's scale, and the outer scale that some schemes put on top of it: how
// each is read, and how it is chosen. docs/storage.md gives the rules.
#pragma once

#include "formats/elements.h"

namespace pco::formats {

enum class ScaleType {
  kFloat32,
  kE8M0,     // A byte that stands for 2^(byte - 127). 255 is NaN.
  kE4M3,     // A byte in the format fp8_e4m3.
  kFloat16,  // Only integer codes have these two.
  kBFloat16,
};

PCO_HOST_DEVICE constexpr int size_of(ScaleType type) {
  return type == ScaleType::kFloat32 ? 4 : type >= ScaleType::kFloat16 ? 2 : 1;
}

constexpr ScaleType scale_type_of(FloatType type) {
  if (type == FloatType::kFloat32) return ScaleType::kFloat32;
  return type == FloatType::kFloat16 ? ScaleType::kFloat16 : ScaleType::kBFloat16;
}

// Calls `function` with the type of a float code's scale as a compile-time constant. It may be for
// the host or the GPU.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
template <typename Function>
PCO_HOST_DEVICE void visit_scale_type(ScaleType type, Function function) {
  using S = ScaleType;
  if (type == S::kFloat32) return function(std::integral_constant<S, S::kFloat32>{});
  if (type == S::kE8M0) return function(std::integral_constant<S, S::kE8M0>{});
  function(std::integral_constant<S, S::kE4M3>{});
}

// A float32 scale may lie at any address.
// The bytes are volatile because nvcc would otherwise merge both branches into the aligned load.
PCO_HOST_DEVICE float load_scale(const uint8_t* from) {
  if (reinterpret_cast<uintptr_t>(from) % 4 == 0) return *reinterpret_cast<const float*>(from);
  const volatile uint8_t* bytes = from;
  uint32_t bits = 0;
  for (int b = 0; b < 4; ++b) bits |= uint32_t{bytes[b]} << 8 * b;
  return bit_cast<float>(bits);
}

// For a type of two bytes.
PCO_HOST_DEVICE float load_half_scale(ScaleType type, const uint8_t* from) {
  return type == ScaleType::kFloat16 ? static_cast<float>(*reinterpret_cast<const Float16*>(from))
                                     : static_cast<float>(*reinterpret_cast<const BFloat16*>(from));
}

// The same from its bits, without a branch.
PCO_HOST_DEVICE float half_scale(ScaleType type, uint32_t bits) {
  const float as_float16 = static_cast<float>(bit_cast<Float16>(static_cast<uint16_t>(bits)));
  return type == ScaleType::kFloat16 ? as_float16 : bit_cast<float>(bits << 16);
}

PCO_HOST_DEVICE void store_scale(uint8_t* to, float scale) {
  if (reinterpret_cast<uintptr_t>(to) % 4 == 0) {
    *reinterpret_cast<float*>(to) = scale;
    return;
  }
  volatile uint8_t* bytes = to;
  for (int b = 0; b < 4; ++b) bytes[b] = bit_cast<uint32_t>(scale) >> 8 * b;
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

}  // namespace pco::formats
