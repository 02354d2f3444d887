// What differs between CUDA and ROCm. Kernels are written for CUDA, and the ROCm build passes them
// through hipify-perl, which renames the runtime's calls. The rest is here, except for the choice
// between cub and rocPRIM, which is in warp.cuh and device_algorithms.cu.
#pragma once

#include "core/base.h"

// A kernel's largest block, and how many blocks must fit on a multiprocessor. HIP would read the
// second number as wavefronts for a SIMD unit, and spill registers.
#ifdef __HIPCC__
#define PCO_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads)
#else
#define PCO_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#endif

// For a kernel's parameter that has arrays with run-time indices. nvcc would copy it otherwise.
#if defined(__HIPCC__) || CUDART_VERSION < 11070
#define PCO_GRID_CONSTANT
#else
#define PCO_GRID_CONSTANT __grid_constant__
#endif

namespace pco::gpu {

// Kernels work in logical warps of 32 lanes. A wavefront of 64 holds two, which may take different
// branches. All 32 lanes must reach `ballot`, `sync_warp` and the shuffles together.
constexpr int kWarp = 32;

// The shared memory that a block may have on every GPU: NVIDIA's default, within AMD's 64 KiB.
constexpr int kSharedBytes = 48 << 10;

#ifdef __HIPCC__

constexpr int64_t kMaxGridThreads = UINT32_MAX;

// Older releases of hipify-perl do not know these names.
using CaptureStatus = hipStreamCaptureStatus;
constexpr CaptureStatus kNotCapturing = hipStreamCaptureStatusNone;
constexpr auto get_capture_status = hipStreamIsCapturing;
inline hipStream_t per_thread_stream() { return hipStreamPerThread; }

__device__ inline uint32_t ballot(bool vote) { return __ballot(vote) >> (__lane_id() & kWarp); }

// A wavefront's lanes run in lockstep, so this only keeps accesses from being moved across it.
__device__ inline void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <typename T>
__device__ inline T shuffle(T value, int from_lane) {
  return __shfl(value, from_lane % kWarp, kWarp);
}

template <typename T>
__device__ inline T shuffle_xor(T value, int distance) {
  return __shfl_xor(value, distance, kWarp);
}

#else

constexpr int64_t kMaxGridThreads = INT64_MAX;

using CaptureStatus = cudaStreamCaptureStatus;
constexpr CaptureStatus kNotCapturing = cudaStreamCaptureStatusNone;
constexpr auto get_capture_status = cudaStreamIsCapturing;
inline cudaStream_t per_thread_stream() { return cudaStreamPerThread; }

__device__ inline uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }

__device__ inline void sync_warp() { __syncwarp(); }

template <typename T>
__device__ inline T shuffle(T value, int from_lane) {
  return __shfl_sync(~0u, value, from_lane, kWarp);
}

template <typename T>
__device__ inline T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(~0u, value, distance, kWarp);
}

#endif

}  // namespace pco::gpu
