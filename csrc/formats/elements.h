// The number types of a matrix's elements, and the encoder and decoder that both devices use for
// all the small floats.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/numbers.h"

namespace pco::formats {

// The first four are those of FloatType. The others are the codes of a quantized tensor.
enum class Element {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kE4M3,
  kE5M2,
  kE4M3Full,
  kE5M2Full,
  kE4M7,
  kE3M2,
  kE2M3,
  kE2M1,
  kUInt4,  // An integer code counts from its group's zero point.
  kUInt8,
};

constexpr Element element_of(FloatType type) { return static_cast<Element>(type); }
constexpr bool is_code(Element element) { return element > Element::kFloat64; }
PCO_HOST_DEVICE constexpr bool is_integer(Element element) { return element >= Element::kUInt4; }

// A sign bit, then the exponent with a bias of 2^(e-1) - 1, then the mantissa. With subnormals.
// Of an integer, it tells only the width.
struct Encoding {
  Element element;
  int exponent_bits;
  int mantissa_bits;
  int reserved_codes;  // The highest magnitudes, which OCP keeps for NaN and infinity.

  PCO_HOST_DEVICE constexpr int bits() const { return 1 + exponent_bits + mantissa_bits; }
};

constexpr Encoding kEncodings[] = {
    {Element::kE4M3, 4, 3, 1},     {Element::kE5M2, 5, 2, 4}, {Element::kE4M3Full, 4, 3, 0},
    {Element::kE5M2Full, 5, 2, 0}, {Element::kE4M7, 4, 7, 0}, {Element::kE3M2, 3, 2, 0},
    {Element::kE2M3, 2, 3, 0},     {Element::kE2M1, 2, 1, 0}, {Element::kUInt4, 0, 3, 0},
    {Element::kUInt8, 0, 7, 0},
};

// `element` must be a code.
constexpr Encoding encoding_of(Element element) {
  int index = 0;
  while (kEncodings[index].element != element) ++index;
  return kEncodings[index];
}

// The same as constants, which GPU code may use.
template <Element kElement>
constexpr int kBitsOf = encoding_of(kElement).bits();
template <Element kElement>
constexpr int kExponentBitsOf = encoding_of(kElement).exponent_bits;

// Calls `function` with the width of the codes as a compile-time constant.
template <typename Function>
void visit_bits(const Encoding& encoding, Function function) {
  switch (encoding.bits()) {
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

// The same, and as a second constant whether the codes are integers.
template <typename Function>
void visit_codes(const Encoding& encoding, Function function) {
  if (!is_integer(encoding.element))
    return visit_bits(encoding, [&](auto bits) { function(bits, std::false_type{}); });
  if (encoding.bits() == 4) return function(std::integral_constant<int, 4>{}, std::true_type{});
  function(std::integral_constant<int, 8>{}, std::true_type{});
}

constexpr uint32_t kSignBit = 0x80000000, kExponentBits = 0x7f800000, kQuietNaN = 0x7fc00000;

// For the small floats. Both directions are free of branches. On a CPU they also avoid subnormal
// float32s, which are slow on some.
class Codec {
 public:
  explicit Codec(Element element)
      : encoding(encoding_of(element)),
        dropped_(23 - encoding.mantissa_bits),
        rebias_((128 - (1 << encoding.exponent_bits) / 2) << 23),
        min_normal_(rebias_ + (1 << 23)),
        to_rounder_((dropped_ << 23) - (min_normal_ >> dropped_)),
        noise_base_((127 + 23 - 16 - encoding.mantissa_bits) << 23),
        largest(bit_cast<float>(
            ((low_bits(encoding.bits() - 1) - encoding.reserved_codes) << dropped_) + rebias_)) {}

  // To the nearest code, ties to even. `value` is at most a rounding error beyond `largest`.
  template <int kBits>
  PCO_HOST_DEVICE uint32_t encode(float value) const {
    return round<kBits>(value, binade(value), value);
  }

  // The same, but `value` may lie anywhere in the binade of `largest`.
  template <int kBits>
  PCO_HOST_DEVICE uint32_t encode_saturating(float value) const {
    return round<kBits>(capped(value), binade(value), value);
  }

  // To one of the two nearest codes, each with the probability that makes the mean `value`: it adds
  // less than half a step of noise. Bits 1 to 15 of `random` count.
  template <int kBits>
  PCO_HOST_DEVICE uint32_t encode(float value, uint32_t random) const {
    const float noise = bit_cast<float>((random & 0xffff) | (noise_base_ | 1)) -
                        bit_cast<float>(noise_base_ | 0x8000);
    const float scale = bit_cast<float>(binade(value));
#if PCO_PTX
    const float noisy = fmaf(noise, scale, capped(value));  // The product is exact.
#else
    const float noisy = noise * scale + capped(value);
#endif
    return round<kBits>(noisy, binade(value), value);
  }

  // Takes the code from the top bits of a word, and ignores the others. Reserved codes give NaN,
  // unless the caller has ruled them out.
  template <int kBits, bool kMayBeReserved = kBits == 8>
  PCO_HOST_DEVICE float decode(uint32_t top) const {
#if PCO_PTX
    // Subnormals cost nothing here, so move the fields into a float32's and multiply by the bias.
    const int shift = 8 - encoding.exponent_bits;
    const uint32_t fields = kSignBit | low_bits(kBits - 1) << (32 - kBits) >> shift;
    const float tiny = bit_cast<float>(static_cast<int32_t>(top) >> shift & fields);
    const float value = tiny * bit_cast<float>(rebias_ + (127 << 23));
    return kMayBeReserved && fabsf(value) > largest ? bit_cast<float>(kQuietNaN) : value;
#else
    const uint32_t fields = top & (low_bits(kBits - 1) << (32 - kBits));
    const float as_normal = bit_cast<float>((fields >> (8 - encoding.exponent_bits)) + rebias_);
    // A subnormal was given a leading 1 and half its exponent. Undoing that lowers no other number.
    const float as_subnormal = as_normal + (as_normal - bit_cast<float>(min_normal_));
    uint32_t size = min(bit_cast<uint32_t>(as_normal), bit_cast<uint32_t>(as_subnormal));
    if (kMayBeReserved) size |= -static_cast<uint32_t>(as_normal > largest) & kQuietNaN;
    return bit_cast<float>(size | (top & kSignBit));
#endif
  }

  Encoding encoding;

 private:
  PCO_HOST_DEVICE float capped(float value) const {
#ifdef PCO_DEVICE_PASS
    return fminf(fabsf(value), largest);
#else
    return min(fabsf(value), largest);  // Unlike fminf, this vectorizes.
#endif
  }

  // The power of two at or below `value`, as float32 bits, but at least the smallest normal number.
  // It decides the spacing of the codes there.
  PCO_HOST_DEVICE uint32_t binade(float value) const {
    return max(bit_cast<uint32_t>(value) & kExponentBits, min_normal_);
  }

  // Adding a number whose last place is the binade's step does the rounding. That number's lowest
  // bits hold the code's exponent, so the sum's hold the whole code.
  template <int kBits>
  PCO_HOST_DEVICE uint32_t round(float size, uint32_t binade, float sign) const {
    const float rounder = bit_cast<float>(binade + (binade >> dropped_) + to_rounder_);
    const uint32_t sum = bit_cast<uint32_t>(fabsf(size) + rounder);
    const uint32_t sign_bit = bit_cast<uint32_t>(sign) >> (32 - kBits);
    constexpr uint32_t kMagnitude = low_bits(kBits - 1);
#if PCO_PTX
    uint32_t code;  // nvcc would use two instructions for this.
    asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(code) : "r"(sum), "r"(sign_bit), "n"(kMagnitude));
    return code;
#else
    return (sum & kMagnitude) | (sign_bit & ~kMagnitude);
#endif
  }

  uint32_t dropped_;     // Mantissa bits that float32 has and the format has not.
  uint32_t rebias_;      // The difference of the two biases, as float32 bits.
  uint32_t min_normal_;  // As float32 bits.
  uint32_t to_rounder_;
  uint32_t noise_base_;  // A float32 whose last place is 2^-16 of the step at 1.

 public:
  float largest;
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
  return fabsf(scale) * largest > largest_finite<T>();
}

template <typename T>
PCO_HOST_DEVICE float saturate(float value) {
  return clamp(value, -largest_finite<T>(), largest_finite<T>());
}

}  // namespace pco::formats
