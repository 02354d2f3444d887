// TMA cannot gather rows. Here the producer warpgroup does it by cp.async, with TMA's swizzle.
#pragma once

#include "gemm/schedule_gpu.cuh"
#include "gemm/sm90/pipeline_sm90.cuh"

namespace pco::gemm {

// A step takes 128 bytes of each row.
template <int kRows>
class RowGather {
 public:
  __device__ RowGather(const Product& product, const Tile& tile, uint32_t row_bytes)
      : n_left_(row_bytes / gpu::kVectorBytes - threadIdx.x % 8),
        place_((8 * row(0) + (threadIdx.x ^ row(0)) % 8) * gpu::kVectorBytes),
        n_row_(tile.rows.count) {
    if (!product.sources) return;
    uint32_t tokens[kOwn / 8];  // Each of the 8 threads that share rows looks up some.
#pragma unroll
    for (int i = 0; i < kOwn / 8; ++i)
      tokens[i] = token_for(product, tile, row(8 * i + threadIdx.x % 8));
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const uint64_t token = __shfl_sync(~0u, tokens[i / 8], i % 8, 8);
      rows_[i] = product.a_data<char>() + threadIdx.x % 8 * gpu::kVectorBytes + token * row_bytes;
    }
  }

  // Rows without a token read any. If that were the same one for all, its part of the cache would
  // hold up every block.
  __device__ static uint32_t token_for(const Product& product, const Tile& tile, int row) {
    const int token = row < tile.rows.count ? product.token_of(tile.rows.first + row) : -1;
    return token < 0 ? min<int>(row, product.n_token - 1) : token;
  }

  // Starts copying a step of the current run, with zeros past the rows' end.
  __device__ void copy(int in_run, uint4 (&to)[kRows][8]) const {
    const uint32_t first = cute::cast_smem_ptr_to_uint(to) + place_,
                   is_past = 8 * in_run >= n_left_;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i > 0 && i * kRowsAtOnce % kBox == 0 && i * kRowsAtOnce >= n_row_) return;
      asm volatile(
          "{.reg .pred past; setp.ne.u32 past, %2, 0;"
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, past;}" ::"r"(
              first + i * kWarpgroup * gpu::kVectorBytes),
          "l"(rows_[i] + in_run * sizeof(to[0])), "r"(is_past));
    }
  }

  __device__ void start_next_run() {
    n_left_ -= 8 * kRunSteps;
#pragma unroll
    for (const char*& row : rows_) row += 8 * gpu::kVectorBytes * kRunSteps;
  }

 private:
  static constexpr int kRowsAtOnce = kWarpgroup / 8, kOwn = kRows / kRowsAtOnce;

  __device__ static int row(int i) { return i * kRowsAtOnce + threadIdx.x % kWarpgroup / 8; }

  int n_left_;      // A row's vectors, from the thread's first of this run on.
  uint32_t place_;  // Of the thread's first vector in a stage, in bytes.
  int n_row_;
  const char* rows_[kOwn];
};

}  // namespace pco::gemm
