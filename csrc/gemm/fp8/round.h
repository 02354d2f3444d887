// FP8 activations: each kGroup of a row rounds as in `quantize(x, "fp8_e4m3", 128)`. A group that
// is not finite becomes NaN.
#pragma once

#include "gemm/kernels.h"

namespace pco::gemm::fp8 {

struct Round {
  FloatType type;
  const void* x;
  int64_t n_row, width;  // Neither is 0.
  // With `scales`, `out` gets the codes. That needs a GPU, and a width that is a multiple of 16.
  // Without, it gets the values that they stand for.
  void* out;
  float* scales = nullptr;
  formats::Codec codec{Element::kE4M3};

  int64_t row_groups() const { return ceil_div(width, kGroup); }
};

void round(Cpu, const Round&);
void round(Gpu, const Round&);

// Rounds the elements of a group.
class Rounder {
 public:
  PCO_HOST_DEVICE Rounder(const formats::Codec& codec, uint32_t amax_bits)
      : codec_(codec), scaling_(amax_bits, formats::kE4M3Largest) {}

  PCO_HOST_DEVICE float scale() const { return scaling_.scale; }

  PCO_HOST_DEVICE uint32_t code(float x) const {
    return codec_.encode<8>(x * scaling_.boost * scaling_.multiplier);
  }

  template <typename T>
  PCO_HOST_DEVICE float value(float x) const {
    return formats::saturate<T>(codec_.decode<8, false>(code(x) << 24) * scale());
  }

 private:
  formats::Codec codec_;
  formats::Scaling<ScaleType::kFloat32> scaling_;
};

}  // namespace pco::gemm::fp8
