// What the two dequantizing kernels share.
#pragma once

#include "quantization/gpu_codes.cuh"
#include "quantization/kernels.h"

namespace pco::quantization {

// Whether the rows are long, and in the planar layout.
bool suits_shifting(const Dequantize&);
void dequantize_shifted(Gpu, const Dequantize&);

// Element i is scaled by `scale_of(i)`, which is NaN or no larger in magnitude than `most_scale`.
template <typename T, int kBits, int kWidth, typename ScaleOf>
__device__ inline gpu::Vector<T> decode(const Codec& codec, const Codes<kBits, kWidth>& codes,
                                        float most_scale, ScaleOf scale_of) {
  // Adding the number of reserved codes to the magnitude of one carries into its sign.
  uint32_t carries = 0;
#pragma unroll
  for (int w = 0; kBits == 8 && w < codes.kWords; ++w) {
    carries |= (codes.words[w] & 0x7f7f7f7f) + codec.format.reserved_codes * 0x01010101u;
  }
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    values[i] = codec.decode<kBits, false>(codes.top(i)) * scale_of(i);
  if (carries & 0x80808080 || may_overflow<T>(most_scale, codec.largest)) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (kBits == 8) values[i] = codec.decode<kBits>(codes.top(i)) * scale_of(i);
      values[i] = saturate<T>(values[i]);
    }
  }
  return gpu::round_to<T>(values);
}

}  // namespace pco::quantization
