// Launching a kernel, and a thread's place in it.
#pragma once

#include "common/base.h"

namespace pco::gpu {

inline cudaStream_t stream(Gpu device) { return static_cast<cudaStream_t>(device.stream); }

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the next launch would report it again.
  throw DeviceError(cudaGetErrorString(status));
}

template <typename... Parameters, typename... Arguments>
void launch(Gpu device, Grid grid, void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (grid.blocks > INT32_MAX || grid.blocks * grid.threads > kMostGridThreads) {
    throw DeviceError("the tensor is too large for one launch");
  }
  check(start(stream(device), grid, kernel, static_cast<Parameters>(arguments)...));
}

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int warp_in_block() { return threadIdx.x / kWarp; }
__device__ inline int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}
__device__ inline int64_t warp_in_grid() {
  return int64_t{blockIdx.x} * (blockDim.x / kWarp) + warp_in_block();
}

}  // namespace pco::gpu
