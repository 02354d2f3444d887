// What the two dequantizing kernels share.
#pragma once

#include "quantization/gpu_codes.cuh"
#include "quantization/kernels.h"

namespace pco::quantization {

// Whether the rows are long, and each one's codes and its scales follow each other without gaps.
bool suits_shifting(const Dequantize&);
void dequantize_shifted(Gpu, const Dequantize&);

// Element i is scaled by `scale_of(i)`, which is at most `most_scale` unless it is NaN.
template <typename T, int kBits, int kWidth, typename ScaleOf>
__device__ inline gpu::Vector<T> decode(const Codec& codec, const Codes<kBits, kWidth>& codes,
                                        float most_scale, ScaleOf scale_of) {
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = codec.decode<kBits>(codes.top(i)) * scale_of(i);
  if (may_overflow<T>(most_scale, codec.largest)) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = saturate<T>(values[i]);
  }
  return gpu::round_to<T>(values);
}

}  // namespace pco::quantization
