// Number types, and dispatch from a run-time type to a template.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/base.h"

namespace pco {

template <typename To, typename From>
PCO_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <int kBytes>
using Unsigned = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

// The 16-bit floats only store. They round to nearest even, to the same bits on every device.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  PCO_HOST_DEVICE explicit BFloat16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  PCO_HOST_DEVICE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  PCO_HOST_DEVICE explicit Float16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffff;
    const uint32_t normal = (size - kBiasGap + 0xfff + (size >> 13 & 1)) >> 13;
    // The last bit of 0.5 is worth 2^-24, a subnormal's step, so this sum does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) & 0x7ff;
    const uint32_t code = size < kBiasGap + (1 << 23) ? subnormal : lesser(normal, 0x7c00u);
    bits = value != value ? 0x7fff : (wide >> 16 & 0x8000) | code;
  }
  PCO_HOST_DEVICE explicit operator float() const {
    const int32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 2 * kBiasGap : kBiasGap);
    const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24f);
    const uint32_t is_subnormal = -static_cast<uint32_t>(size < 0x400);
    const uint32_t sign = static_cast<uint32_t>(bits & 0x8000) << 16;
    return bit_cast<float>(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
  }

 private:
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
};

// The type in which sums of T are taken.
template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

enum class FloatType { kFloat16, kBFloat16, kFloat32, kFloat64 };

// Each `visit` calls `function` with a value of the type in question.
template <typename Function>
void visit_float(FloatType type, Function function) {
  switch (type) {
    case FloatType::kFloat16:
      return function(Float16{});
    case FloatType::kBFloat16:
      return function(BFloat16{});
    case FloatType::kFloat32:
      return function(float{});
    case FloatType::kFloat64:
      return function(double{});
  }
}

// Copies need only the element's size.
template <typename Function>
void visit_size(int bytes, Function function) {
  switch (bytes) {
    case 1:
      return function(uint8_t{});
    case 2:
      return function(uint16_t{});
    case 4:
      return function(uint32_t{});
    default:
      return function(uint64_t{});
  }
}

template <typename Function>
void visit_bool(bool flag, Function function) {
  return flag ? function(std::true_type{}) : function(std::false_type{});
}

// An array of int32 or int64.
struct Integers {
  const void* data;
  bool wide;

  PCO_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  // Calls `function` with the typed pointer, for a loop that is too hot for the test above.
  template <typename Function>
  void visit(Function function) const {
    wide ? function(static_cast<const int64_t*>(data))
         : function(static_cast<const int32_t*>(data));
  }
};

}  // namespace pco
