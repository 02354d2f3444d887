// Number types, and dispatch from a run-time type to a template.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/base.h"

namespace pco {

template <typename To, typename From>
PCO_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

template <int kBytes>
using Unsigned = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

// The 16-bit floats are storage types, with no arithmetic. They round to nearest even, to the same
// bits on every device.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  PCO_HOST_DEVICE explicit BFloat16(float value) {
#if PCO_PTX >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t wide = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  PCO_HOST_DEVICE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  PCO_HOST_DEVICE explicit Float16(float value) {
#if PCO_PTX
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t wide = bit_cast<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffff;
    const uint32_t normal = (size - kBiasGap + 0xfff + (size >> 13 & 1)) >> 13;
    // The last bit of 0.5 is worth 2^-24, a subnormal's step, so this sum does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) & 0x7ff;
    const uint32_t code = size < kBiasGap + (1 << 23) ? subnormal : min(normal, 0x7c00u);
    bits = value != value ? 0x7fff : (wide >> 16 & 0x8000) | code;
#endif
  }
  PCO_HOST_DEVICE explicit operator float() const {
#if PCO_PTX
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const int32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 2 * kBiasGap : kBiasGap);
    const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24f);
    const uint32_t is_subnormal = -static_cast<uint32_t>(size < 0x400);
    const uint32_t sign = static_cast<uint32_t>(bits & 0x8000) << 16;
    return bit_cast<float>(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
#endif
  }

 private:
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
};

// The type in which sums of T are taken.
template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

enum class FloatType { kFloat16, kBFloat16, kFloat32, kFloat64 };

PCO_HOST_DEVICE constexpr int size_of(FloatType type) {
  return type == FloatType::kFloat64 ? 8 : type == FloatType::kFloat32 ? 4 : 2;
}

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

template <typename Function>
void visit_up_to_float32(FloatType type, Function function) {
  visit_float(type, [&](auto element) {
    if constexpr (sizeof(element) <= sizeof(float)) function(element);
  });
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

// An array whose float type is known only at run time. Each access branches on it, so hot loops
// use `visit_float` instead.
struct Floats {
  void* data;
  FloatType type;

  template <typename T>
  PCO_HOST_DEVICE T get(int64_t i) const {
    if (type == FloatType::kFloat32) return static_cast<const float*>(data)[i];
    if (type == FloatType::kFloat64) return static_cast<const double*>(data)[i];
    if (type == FloatType::kFloat16)
      return static_cast<float>(static_cast<const Float16*>(data)[i]);
    return static_cast<float>(static_cast<const BFloat16*>(data)[i]);
  }

  template <typename T>
  PCO_HOST_DEVICE void set(int64_t i, T value) const {
    if (type == FloatType::kFloat32) {
      static_cast<float*>(data)[i] = value;
    } else if (type == FloatType::kFloat64) {
      static_cast<double*>(data)[i] = value;
    } else if (type == FloatType::kFloat16) {
      static_cast<Float16*>(data)[i] = Float16(static_cast<float>(value));
    } else {
      static_cast<BFloat16*>(data)[i] = BFloat16(static_cast<float>(value));
    }
  }
};

// An array of int32 or int64.
struct Integers {
  const void* data;
  bool wide;

  PCO_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  // Calls `function` with the typed pointer, so that a hot loop need not branch on `wide`.
  template <typename Function>
  void visit(Function function) const {
    wide ? function(static_cast<const int64_t*>(data))
         : function(static_cast<const int32_t*>(data));
  }
};

}  // namespace pco
