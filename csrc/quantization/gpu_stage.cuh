// Writes codes whose runs are not aligned. A block's codes are one stretch of memory, so it gathers
// them in shared memory and writes aligned vectors. Writing each run's ends by bytes would take up
// to four times as long.
#pragma once

#include "quantization/gpu_codes.cuh"

namespace pco::quantization {

// It lies in shared memory, and the block has `shared_bytes` more. A thread adds up to kThreadBytes
// to the stretch. The whole block, of at least 32 threads, must call `open` and `write`.
template <int kThreadBytes>
class Stage {
 public:
  static int shared_bytes(int threads) { return vectors_for(threads) * kWidth; }

  // Each thread gives its team's codes, and a block's last thread with any says so.
  __device__ void open(uint8_t* codes, int n_byte, bool is_last) {
    for (int v = threadIdx.x; v < vectors_for(blockDim.x); v += blockDim.x) vectors()[v] = {};
    if (threadIdx.x == 0) begin_ = codes;
    if (is_last) end_ = codes + n_byte;
    __syncthreads();
  }

  // Any of its codes that lie past the end of their group must be zeros.
  template <typename Run>
  __device__ void put(const uint8_t* to, const Run& run) const {
    const int byte = to - begin_ + gpu::misalignment(begin_);
    run.merge_into(reinterpret_cast<uint32_t*>(vectors()), 8 * byte);
  }

  // Gaps between the teams' codes get zeros, and may be written after this.
  __device__ void write() const {
    __syncthreads();
    const int lead = gpu::misalignment(begin_), past = end_ - begin_ + lead;
    uint8_t* to = begin_ - lead;
    const int first_whole = lead > 0, past_whole = greater(past / kWidth, first_whole);
    for (int v = first_whole + threadIdx.x; v < past_whole; v += blockDim.x) {
      reinterpret_cast<uint4*>(to)[v] = vectors()[v];
    }
    const bool is_head = threadIdx.x < first_whole * kWidth;
    const int byte = threadIdx.x + (is_head ? 0 : (past_whole - first_whole) * kWidth);
    if (byte >= lead && byte < past) to[byte] = reinterpret_cast<uint8_t*>(vectors())[byte];
    __syncthreads();
  }

 private:
  static constexpr int kWidth = gpu::kVectorBytes;

  // With room for the stretch's misalignment, and for the word after its last run.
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
