// What the GPU's quantizing kernels share. A thread takes fragments of consecutive elements.
#pragma once

#include "formats/codes_gpu.cuh"
#include "gpu/warp.cuh"
#include "quantization/quantize.h"

namespace pco::quantization {

// In every format, a fragment's codes are a whole number of 32-bit words.
constexpr int kFragmentSize = 16;

template <typename T>
constexpr int kFragmentVectors = kFragmentSize / gpu::Vector<T>::kSize;

// In quantize_small_groups_gpu.cu, for the schemes that fix their group size.
void quantize_small_groups(Gpu, const Quantize&);

// In quantize_blocks_gpu.cu, for the 2-D blocks that it can take in one pass.
bool fits_block_kernel(const Quantize&);
void quantize_blocks(Gpu, const Quantize&);

// Whether every fragment of the input is full and aligned.
inline bool has_aligned_fragments(const Quantize& work) {
  const Layout& layout = work.layout;
  return gpu::misalignment(work.x) == 0 && (layout.width | layout.group_size) % kFragmentSize == 0;
}

// The largest magnitude in kCount vectors, as float32 bits. Magnitudes compare as integers, and two
// 16-bit ones at a time.
template <int kCount, typename T>
__device__ inline uint32_t amax_of(const gpu::Vector<T>* vectors) {
  uint32_t high = 0, low = 0;
#pragma unroll
  for (int w = 0; w < kCount * 4; ++w) {
    const uint32_t word = vectors[w / 4].words[w % 4];
    high = max(high, word * 2);
    if (sizeof(T) == 2) low = max(low, word * (2 << 16));
  }
  const auto bits = static_cast<Unsigned<sizeof(T)>>(max(high, low) >> (33 - 8 * sizeof(T)));
  return magnitude_bits(bit_cast<T>(bits));
}

// The maximum over a block of whole warps. All its threads call this, once.
__device__ inline uint32_t block_max(uint32_t value) {
  __shared__ uint32_t maxima[gpu::kWarp];
  value = gpu::warp_max(value);
  if (gpu::lane() == 0) maxima[gpu::warp_in_block()] = value;
  __syncthreads();
  return gpu::warp_max(gpu::lane() < blockDim.x / gpu::kWarp ? maxima[gpu::lane()] : 0u);
}

// Ada and later convert to OCP's fp8 in hardware, to the same bits as the saturating encoder. For
// Ada, ptxas takes the instruction only from CUDA 12.1 on.
template <int kBits>
__device__ inline bool encode_in_hardware(Element element, const float (&values)[kFragmentSize],
                                          Codes<kBits, kFragmentSize>& codes) {
#if PCO_PTX >= 900 || (PCO_PTX >= 890 && CUDART_VERSION >= 12010)
  if constexpr (kBits == 8) {
    if (element != Element::kE4M3 && element != Element::kE5M2) return false;
    uint16_t pairs[kFragmentSize / 2];
    if (element == Element::kE4M3) {
#pragma unroll
      for (int i = 0; i < kFragmentSize; i += 2) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
            : "=h"(pairs[i / 2])
            : "f"(values[i + 1]), "f"(values[i]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kFragmentSize; i += 2) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;"
            : "=h"(pairs[i / 2])
            : "f"(values[i + 1]), "f"(values[i]));
      }
    }
#pragma unroll
    for (int w = 0; w < kFragmentSize / 4; ++w)
      codes.words[w] = pairs[2 * w] | uint32_t{pairs[2 * w + 1]} << 16;
    return true;
  }
#endif
  return false;
}

// The codes of the fragment in `vectors`, which lies `start` elements into its group.
template <int kBits, bool kStochastic, typename T, typename Scaling>
__device__ inline Codes<kBits, kFragmentSize> encode(const Quantize& work, const Scaling& scaling,
                                                     const gpu::Vector<T>* vectors,
                                                     int64_t group_first, uint32_t start) {
  constexpr int kWidth = gpu::Vector<T>::kSize;
  const auto element = [&](int i) {
    return static_cast<float>(vectors[i / kWidth].get(i % kWidth));
  };
  const Codec& codec = work.codec;
  float values[kFragmentSize];
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) values[i] = element(i) * scaling.multiplier;
  if (scaling.boost != 1) {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i)
      values[i] = element(i) * scaling.boost * scaling.multiplier;
  }
  Codes<kBits, kFragmentSize> codes = {};
  if (scaling.is_finite &&
      (kStochastic || !encode_in_hardware(codec.encoding.element, values, codes))) {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      if (kStochastic) {
        codes.put(i, codec.encode<kBits>(values[i], work.random(group_first, start, i)));
      } else if (Scaling::kMayExceed) {
        codes.put(i, codec.encode_saturating<kBits>(values[i]));
      } else {
        codes.put(i, codec.encode<kBits>(values[i]));
      }
    }
  }
  return codes;
}

}  // namespace pco::quantization
