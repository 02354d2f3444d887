// Scans and reductions across a warp, by cub, or by rocPRIM on ROCm. All 32 lanes must call them
// together. For a full warp, both libraries use shuffles and leave their temporary storage unused.
#pragma once

#include <type_traits>

#include "gpu/launch.cuh"

#ifdef __HIPCC__
#include <rocprim/warp/warp_reduce.hpp>
#include <rocprim/warp/warp_scan.hpp>
#else
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
#endif

namespace pco::gpu {

#ifdef __HIPCC__

using Sum = rocprim::plus<>;
using Max = rocprim::maximum<>;

template <typename T, typename Op>
__device__ inline T warp_inclusive_scan(T value, Op op) {
  typename rocprim::warp_scan<T, kWarp>::storage_type unused;
  rocprim::warp_scan<T, kWarp>().inclusive_scan(value, value, unused, op);
  return value;
}

template <typename T, typename Op>
__device__ inline T warp_all_reduce(T value, Op op) {
  typename rocprim::warp_reduce<T, kWarp>::storage_type unused;
  rocprim::warp_reduce<T, kWarp>().reduce(value, value, unused, op);
  return shuffle(value, 0);
}

#else

// cub has single instructions for these, but only if it recognizes the functor.
#if CUB_VERSION >= 300000
using Sum = cuda::std::plus<>;
using Max = cuda::maximum<>;
#else
using Sum = cub::Sum;
using Max = cub::Max;
#endif

template <typename T, typename Op>
__device__ inline T warp_inclusive_scan(T value, Op op) {
  typename cub::WarpScan<T>::TempStorage unused;
  cub::WarpScan<T>(unused).InclusiveScan(value, value, op);
  return value;
}

template <typename T, typename Op>
__device__ inline T warp_all_reduce(T value, Op op) {
  typename cub::WarpReduce<T>::TempStorage unused;
  return shuffle(cub::WarpReduce<T>(unused).Reduce(value, op), 0);
}

#endif

template <typename T>
__device__ inline T warp_inclusive_sum(T value) {
  return warp_inclusive_scan(value, Sum());
}

template <typename T>
__device__ inline T warp_max(T value) {
  return warp_all_reduce(value, Max());
}

// Every lane gets the sum. Floats are added by a butterfly of our own: a library may change its
// order of additions between versions, and the result's last bits would change with it.
template <typename T>
__device__ inline T warp_sum(T value) {
  if constexpr (std::is_integral_v<T>) {
    return warp_all_reduce(value, Sum());
  } else {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      value += shuffle_xor(value, distance);
    }
    return value;
  }
}

// An exclusive prefix sum over a block's threads. `total` carries it from one call to the next.
template <int kThreads>
__device__ inline int64_t sum_before(int64_t value, int64_t& total) {
  __shared__ int64_t warp_sums[kThreads / kWarp];
  const int64_t inclusive = warp_inclusive_sum(value);
  if (lane() == kWarp - 1) warp_sums[warp_in_block()] = inclusive;
  __syncthreads();
  int64_t before = 0;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) {
    if (warp == warp_in_block()) before = total;
    total += warp_sums[warp];
  }
  __syncthreads();
  return before + inclusive - value;
}

}  // namespace pco::gpu
