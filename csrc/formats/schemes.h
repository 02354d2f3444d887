// The one table of quantization schemes. A scheme is what users call a format, such as "nvfp4".
// The Python package reads this table from the library.
#pragma once

#include <string_view>

#include "core/enum_set.h"
#include "formats/scales.h"

namespace pco::formats {

// The tensors that a scheme may store. An op takes those of a quantized tensor in this order.
enum Field { kCodes, kScales, kOuterScales, kZeros, kOrder, kFieldCount };

// What a tensor has one entry for. A part is some rows of a matrix, and usually all of them.
enum class Per { kElement, kGroup, kPart };

struct FieldInfo {
  const char* name;  // That of the attribute of Python's QuantizedTensor.
  Per per;
};

constexpr FieldInfo kFields[kFieldCount] = {{"codes", Per::kElement},
                                            {"scales", Per::kGroup},
                                            {"outer_scales", Per::kPart},
                                            {"zeros", Per::kGroup},
                                            {"order", Per::kPart}};

// The tensors that the tuned kernels read. A tensor with any other is decoded by GroupDecoder.
constexpr EnumSet<Field> kTunedFields = {kCodes, kScales, kOuterScales, kZeros};

struct Scheme {
  const char* name;
  Element element;  // The number type of the codes, which selects their decoder.
  ScaleType scale_type = ScaleType::kFloat32;  // Integer codes take that of their scales' tensor.
  int group_size = 0;  // The only one that the scheme has, or 0 if the caller chooses.
  EnumSet<Field> fields = {kCodes, kScales};

  constexpr int bits() const { return encoding_of(element).bits(); }

  constexpr bool is_integer() const { return formats::is_integer(element); }

  // Whether a tensor has floats. The order is int32, and all others are uint8.
  constexpr bool has_floats(Field field) const {
    return field == kOuterScales || (field == kScales && size_of(scale_type) > 1);
  }
};

constexpr Scheme kSchemes[] = {
    {"fp8_e4m3", Element::kE4M3},
    {"fp8_e5m2", Element::kE5M2},
    {"fp8_e4m3_full", Element::kE4M3Full},
    {"fp8_e5m2_full", Element::kE5M2Full},
    {"fp12_e4m7", Element::kE4M7},
    {"fp6_e3m2", Element::kE3M2},
    {"fp6_e2m3", Element::kE2M3},
    {"fp4_e2m1", Element::kE2M1},
    {"mxfp8", Element::kE4M3, ScaleType::kE8M0, 32},
    {"mxfp4", Element::kE2M1, ScaleType::kE8M0, 32},
    {"nvfp4", Element::kE2M1, ScaleType::kE4M3, 16, {kCodes, kScales, kOuterScales}},
    {"int8", Element::kUInt8},  // Without zero points, zero is the middle code, 2^(bits - 1).
    {"int4", Element::kUInt4},
    {"uint8", Element::kUInt8, ScaleType::kFloat32, 0, {kCodes, kScales, kZeros}},
    {"uint4", Element::kUInt4, ScaleType::kFloat32, 0, {kCodes, kScales, kZeros}},
};

// Null for an unknown name.
inline const Scheme* find_scheme(std::string_view name) {
  for (const Scheme& scheme : kSchemes) {
    if (name == scheme.name) return &scheme;
  }
  return nullptr;
}

// The first scheme with codes of this width and scales of this type, or one without a name.
constexpr Scheme scheme_with(int bits, ScaleType scale_type) {
  for (const Scheme& scheme : kSchemes) {
    if (scheme.bits() == bits && scheme.scale_type == scale_type) return scheme;
  }
  return {nullptr, {}};
}

constexpr bool traits_fit_all() {
  for (const Scheme& scheme : kSchemes) {
    const Scheme first = scheme_with(scheme.bits(), scheme.scale_type);
    if (scheme.is_integer()) continue;
    if (first.group_size != scheme.group_size || first.fields != scheme.fields) return false;
  }
  return true;
}
static_assert(traits_fit_all(), "two schemes would share a kernel that fits only one");

// What a kernel that quantizes or dequantizes knows at compile time. Schemes that differ only in
// their `Codec` share one kernel.
template <int kBits_, ScaleType kScaleType_, bool kIsInteger_ = false>
struct Traits {
  static constexpr int kBits = kBits_;
  static constexpr bool kIsInteger = kIsInteger_;
  static constexpr ScaleType kScaleType = kScaleType_;
  static constexpr int kGroupSize = scheme_with(kBits, kScaleType).group_size;
  static constexpr bool kHasOuterScale =
      scheme_with(kBits, kScaleType).fields.contains(kOuterScales);
};

// Calls `function` with a scheme's `Traits`. Only those of the table are compiled. Of integer
// codes, they tell only the width.
template <typename Function>
void visit_traits(const Codec& codec, ScaleType scale_type, Function function) {
  visit_bits(codec.encoding, [&](auto bits) {
    visit_scale_type(is_integer(codec.encoding.element) ? ScaleType::kFloat32 : scale_type,
                     [&](auto type) {
                       using S = Traits<decltype(bits)::value, decltype(type)::value>;
                       if constexpr (scheme_with(S::kBits, S::kScaleType).name != nullptr)
                         function(S{});
                     });
  });
}

}  // namespace pco::formats
