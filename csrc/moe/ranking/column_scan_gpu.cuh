// An exclusive scan down each column of a row-major matrix of counts.
//
// A block takes a strip of 8 columns, so that its accesses fill 32-byte sectors, and goes down it
// in steps. In a step, each thread adds up a few rows of one column. The sums are transposed
// through shared memory, and one warp scans those of each column. Latency is the limit.
//
// cub has no scan down columns. A cub::BlockScan for each column reads one count from each sector,
// and made `route` a fifth slower at 16384 tokens, 256 experts and k = 8.
#pragma once

#include "gpu/warp.cuh"

namespace pco::moe {

constexpr int kStripColumns = 8;

struct SaturatingSum {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const {
    return min<uint64_t>(a + b, INT64_MAX);
  }
};

template <int kThreadRows, typename T, typename Store>
__global__ void __launch_bounds__(kStripColumns* gpu::kWarp)
    scan_columns_kernel(const T* matrix, int64_t n_row, int64_t n_column, Store store) {
  gpu::wait_for_previous_kernel();
  // For each column, the sum of the earlier steps and then the sum of each thread's rows.
  __shared__ uint64_t sums[kStripColumns][1 + gpu::kWarp];
  const int segment = threadIdx.x / kStripColumns, in_strip = threadIdx.x % kStripColumns;
  const int64_t column = int64_t{blockIdx.x} * kStripColumns + in_strip;
  const SaturatingSum add;
  uint64_t carry = 0;  // Of the column that this warp scans.
  for (int64_t first = 0; first < n_row; first += kThreadRows * gpu::kWarp) {
    const int64_t row = first + segment * kThreadRows;
    const int n = column < n_column ? clamp<int64_t>(n_row - row, 0, kThreadRows) : 0;
    T counts[kThreadRows];
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i)
      counts[i] = i < n ? matrix[(row + i) * n_column + column] : 0;
    uint64_t sum = 0;
#pragma unroll
    for (T& count : counts) {
      count = max<T>(count, 0);
      sum = add(sum, count);
    }
    sums[in_strip][1 + segment] = sum;
    __syncthreads();

    uint64_t* own = sums[gpu::warp_in_block()];
    const uint64_t inclusive = add(carry, gpu::warp_inclusive_scan(own[1 + gpu::lane()], add));
    own[1 + gpu::lane()] = inclusive;
    if (gpu::lane() == 0) own[0] = carry;
    carry = gpu::shuffle(inclusive, gpu::kWarp - 1);
    __syncthreads();

    uint64_t above = sums[in_strip][segment];
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (i < n) store(row + i, column, above, counts[i]);
      above = add(above, counts[i]);
    }
    __syncthreads();
  }
}

// Calls `store(row, column, sum of the counts above, count)` for each element. Negative counts are
// taken as 0, and sums stop at INT64_MAX.
template <typename T, typename Store>
void scan_columns(Gpu device, const T* matrix, int64_t n_row, int64_t n_column, Store store) {
  if (n_column == 0) return;
  const auto kernel = n_row <= 2 * gpu::kWarp ? scan_columns_kernel<2, T, Store>
                                              : scan_columns_kernel<16, T, Store>;
  gpu::launch(device, {ceil_div(n_column, kStripColumns), kStripColumns * gpu::kWarp}, kernel,
              matrix, n_row, n_column, store);
}

}  // namespace pco::moe
