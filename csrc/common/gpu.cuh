// Everything that depends on the GPU's platform: the runtime, warps and cache hints.
// Kernels work in logical warps of 32 lanes, and use no warp intrinsic but through this file.
#pragma once

#include <cuda_runtime.h>

#include "common/base.h"

namespace pco::gpu {

constexpr int kWarp = 32;

inline cudaStream_t stream(Gpu device) { return static_cast<cudaStream_t>(device.stream); }

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the next launch would report it again.
  throw DeviceError(cudaGetErrorString(status));
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// From Hopper on, a kernel can be made ready while the one before it still runs, which saves a
// microsecond or two a launch. It must then wait by itself, so every kernel starts with this call.
__device__ inline void begin_kernel() {
#if CUDART_VERSION >= 12030 && PCO_PTX >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Whether the code that this GPU runs was compiled with that wait.
inline bool can_start_early(const void* kernel) {
  thread_local int known_device = -1;
  thread_local bool can = false;
  int device;
  check(cudaGetDevice(&device));
  if (device != known_device) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    can = attributes.ptxVersion >= 90;
    known_device = device;
  }
  return can;
}

template <typename... Parameters, typename... Arguments>
void launch(Gpu device, Grid grid, void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (grid.blocks > INT32_MAX) throw DeviceError("the tensor is too large for one launch");
#if CUDART_VERSION >= 12030
  if (can_start_early(reinterpret_cast<const void*>(kernel))) {
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(grid.blocks),
                                    dim3(grid.threads),
                                    size_t(grid.shared_bytes),
                                    stream(device),
                                    &early,
                                    1};
    return check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }
#endif
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, stream(device)>>>(arguments...);
  check(cudaGetLastError());
}

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int warp_in_block() { return threadIdx.x / kWarp; }
__device__ inline int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}
__device__ inline int64_t warp_in_grid() {
  return int64_t{blockIdx.x} * (blockDim.x / kWarp) + warp_in_block();
}

// All 32 lanes must reach each of these together.
__device__ inline uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }
__device__ inline void sync_warp() { __syncwarp(); }

template <typename T>
__device__ inline T shuffle(T value, int from_lane) {
  return __shfl_sync(~0u, value, from_lane, kWarp);
}

template <typename T>
__device__ inline T shuffle_up(T value, int distance) {
  return __shfl_up_sync(~0u, value, distance, kWarp);
}

template <typename T>
__device__ inline T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(~0u, value, distance, kWarp);
}

// For data that must not push something small and reused out of the cache. As a habit it does not
// pay: on an H200, it made copying kernels up to 7% slower.
__device__ inline uint4 load_streaming(const uint4* from) { return __ldcs(from); }

}  // namespace pco::gpu
