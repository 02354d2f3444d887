// What each format's name stands for. paddle_custom_ops/quantization/schemes.py has the same table.
#pragma once

#include <string_view>

#include "formats/scales.h"

namespace pco::quantization {

// For the table below, where a wrong name does not compile.
constexpr Format format_named(std::string_view name) {
  int index = 0;
  while (name != kFormats[index].name) ++index;
  return kFormats[index].format;
}

struct Scheme {
  const char* name;
  Format format;  // Of the codes.
  ScaleType scale_type = ScaleType::kFloat32;
  int group_size = 0;  // The only one that the scheme has, or 0 if the caller chooses.
  bool has_outer_scale = false;
};

constexpr Scheme kSchemes[] = {
    {"fp8_e4m3", format_named("fp8_e4m3")},
    {"fp8_e5m2", format_named("fp8_e5m2")},
    {"fp8_e4m3_full", format_named("fp8_e4m3_full")},
    {"fp8_e5m2_full", format_named("fp8_e5m2_full")},
    {"fp12_e4m7", format_named("fp12_e4m7")},
    {"fp6_e3m2", format_named("fp6_e3m2")},
    {"fp6_e2m3", format_named("fp6_e2m3")},
    {"fp4_e2m1", format_named("fp4_e2m1")},
    {"mxfp8", format_named("fp8_e4m3"), ScaleType::kE8M0, 32},
    {"mxfp4", format_named("fp4_e2m1"), ScaleType::kE8M0, 32},
    {"nvfp4", format_named("fp4_e2m1"), ScaleType::kE4M3, 16, true},
};

// The first scheme with such codes and scales, or one without a name.
constexpr Scheme scheme_with(int bits, ScaleType scale_type) {
  for (const Scheme& scheme : kSchemes) {
    if (scheme.format.bits() == bits && scheme.scale_type == scale_type) return scheme;
  }
  return {nullptr, {}};
}

// What a kernel is compiled for. Schemes that differ only in their exponent bits share one.
template <int kBits_, ScaleType kScaleType_>
struct Kind {
  static constexpr int kBits = kBits_;
  static constexpr ScaleType kScaleType = kScaleType_;
  static constexpr int kGroupSize = scheme_with(kBits, kScaleType).group_size;
  static constexpr bool kHasOuterScale = scheme_with(kBits, kScaleType).has_outer_scale;
};

// Calls `function` with a `Kind`. Only those of the table are compiled.
template <typename Function>
void visit_kind(const Format& format, ScaleType scale_type, Function function) {
  visit_bits(format, [&](auto bits) {
    const auto offer = [&](auto kind) {
      using K = decltype(kind);
      if constexpr (scheme_with(K::kBits, K::kScaleType).name != nullptr) {
        if (scale_type == K::kScaleType) function(kind);
      }
    };
    offer(Kind<decltype(bits)::value, ScaleType::kFloat32>{});
    offer(Kind<decltype(bits)::value, ScaleType::kE8M0>{});
    offer(Kind<decltype(bits)::value, ScaleType::kE4M3>{});
  });
}

}  // namespace pco::quantization
