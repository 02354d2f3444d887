// What each format's name stands for. paddle_custom_ops/quantization/schemes.py has the same table.
#pragma once

#include "quantization/scales.h"

namespace pco::quantization {

struct Scheme {
  const char* name;
  Format format;  // Of the codes.
  ScaleType scale_type = ScaleType::kFloat32;
  int group_size = 0;  // The only one that the scheme has, or 0 if the caller chooses.
  bool has_outer_scale = false;
};

constexpr Format kFp8E4M3 = {4, 3, 1}, kFp4E2M1 = {2, 1, 0};

constexpr Scheme kSchemes[] = {
    {"fp8_e4m3", kFp8E4M3},
    {"fp8_e5m2", {5, 2, 4}},
    {"fp8_e4m3_full", {4, 3, 0}},
    {"fp8_e5m2_full", {5, 2, 0}},
    {"fp12_e4m7", {4, 7, 0}},
    {"fp6_e3m2", {3, 2, 0}},
    {"fp6_e2m3", {2, 3, 0}},
    {"fp4_e2m1", kFp4E2M1},
    {"mxfp8", kFp8E4M3, ScaleType::kE8M0, 32},
    {"mxfp4", kFp4E2M1, ScaleType::kE8M0, 32},
    {"nvfp4", kFp4E2M1, ScaleType::kE4M3, 16, true},
};

// The first scheme with such codes and scales, or one without a name.
constexpr Scheme scheme_with(int bits, ScaleType scale_type) {
  for (const Scheme& scheme : kSchemes) {
    if (scheme.format.bits() == bits && scheme.scale_type == scale_type) return scheme;
  }
  return {};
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
