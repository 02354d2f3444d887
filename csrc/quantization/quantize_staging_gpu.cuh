// Writes codes that are not aligned, such as those of the packed layout. A block's codes are
// contiguous, so it assembles them in shared memory and writes aligned vectors.
#pragma once

#include "formats/codes_gpu.cuh"
#include "quantization/quantize.h"

namespace pco::quantization {

// Declare it `__shared__`, and launch with `shared_bytes` of dynamic shared memory. A thread adds
// up to kThreadBytes. All threads of the block, which must be at least 32, call `open` and `write`.
template <int kThreadBytes>
class Staging {
 public:
  static int shared_bytes(int threads) { return vectors_for(threads) * kWidth; }

  // Each thread passes its tile's codes. `is_last` marks the block's last thread that has a tile.
  __device__ void open(uint8_t* codes, int n_byte, bool is_last) {
    for (int v = threadIdx.x; v < vectors_for(blockDim.x); v += blockDim.x) vectors()[v] = {};
    if (threadIdx.x == 0) begin_ = codes;
    if (is_last) end_ = codes + n_byte;
    __syncthreads();
  }

  // Codes that lie past the end of their group must be zeros.
  template <typename Fragment>
  __device__ void put(const uint8_t* to, const Fragment& fragment) const {
    const int byte = to - begin_ + gpu::misalignment(begin_);
    fragment.merge_into(reinterpret_cast<uint32_t*>(vectors()), 8 * byte);
  }

  // Gaps between the tiles' codes get zeros. The scales that belong there are written afterwards.
  __device__ void write() const {
    __syncthreads();
    const int skew = gpu::misalignment(begin_), end = end_ - begin_ + skew;
    uint8_t* to = begin_ - skew;
    const int first_full = skew > 0, end_full = max(end / kWidth, first_full);
    for (int v = first_full + threadIdx.x; v < end_full; v += blockDim.x) {
      reinterpret_cast<uint4*>(to)[v] = vectors()[v];
    }
    const bool is_head = threadIdx.x < first_full * kWidth;
    const int byte = threadIdx.x + (is_head ? 0 : (end_full - first_full) * kWidth);
    if (byte >= skew && byte < end) to[byte] = reinterpret_cast<uint8_t*>(vectors())[byte];
    __syncthreads();
  }

 private:
  static constexpr int kWidth = gpu::kVectorBytes;

  // With room for the misalignment, and for the word after the last fragment.
  PCO_HOST_DEVICE static int vectors_for(int threads) {
    return threads * kThreadBytes / kWidth + 2;
  }

  __device__ static uint4* vectors() {
    extern __shared__ uint4 staged_vectors[];
    return staged_vectors;
  }

  uint8_t *begin_, *end_;
};

}  // namespace pco::quantization
