// All that differs between the CPU, CUDA and ROCm. Kernels are written for CUDA, and the ROCm build
// passes them through hipify-perl, which renames the runtime's calls. The rest is here.
#pragma once

#include <cstdint>

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#define PCO_GPU_COMPILER
#elif defined(__CUDACC__)
#include <cuda_runtime.h>
#define PCO_GPU_COMPILER
#ifndef PCO_PORTABLE
#define PCO_NVIDIA_FORMS
#endif
#endif

#ifdef PCO_GPU_COMPILER
#define PCO_HOST_DEVICE __host__ __device__ inline __attribute__((always_inline))
#else
#define PCO_HOST_DEVICE inline __attribute__((always_inline))
#endif

// A kernel's most threads, and the blocks that its registers must leave room for. HIP would read
// the second as wavefronts for a SIMD unit, and spill.
#ifdef __HIPCC__
#define PCO_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads)
#else
#define PCO_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define PCO_DEVICE_PASS
#endif

// The NVIDIA architecture that this pass compiles for, such as 900, and otherwise 0. Code under it
// has a portable form beside it that gives the same bits. PCO_PORTABLE selects those under CUDA.
#if defined(PCO_NVIDIA_FORMS) && defined(__CUDA_ARCH__)
#define PCO_PTX __CUDA_ARCH__
#else
#define PCO_PTX 0
#endif

#ifdef PCO_GPU_COMPILER
namespace pco::gpu {

// Kernels work in logical warps of 32 lanes. A wavefront of 64 holds two, which may take different
// branches. All 32 lanes must reach `ballot`, `sync_warp` and the shuffles together.
constexpr int kWarp = 32;

#ifdef __HIPCC__

constexpr int64_t kMostGridThreads = UINT32_MAX;

// Older releases of hipify-perl do not know these names.
using CaptureStatus = hipStreamCaptureStatus;
constexpr CaptureStatus kNotCapturing = hipStreamCaptureStatusNone;
inline hipError_t ask_if_capturing(hipStream_t stream, CaptureStatus* status) {
  return hipStreamIsCapturing(stream, status);
}
inline hipStream_t thread_stream() { return hipStreamPerThread; }

__device__ inline uint32_t ballot(bool vote) { return __ballot(vote) >> (__lane_id() & kWarp); }

// A wavefront's lanes run in step, so this only keeps accesses from being moved across it.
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
__device__ inline T shuffle_up(T value, int distance) {
  return __shfl_up(value, distance, kWarp);
}

template <typename T>
__device__ inline T shuffle_xor(T value, int distance) {
  return __shfl_xor(value, distance, kWarp);
}

// HIP 5 has no atomicMax for signed 64-bit integers.
__device__ inline void raise_to(int64_t* target, int64_t value) {
  __hip_atomic_fetch_max(target, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

#else

constexpr int64_t kMostGridThreads = INT64_MAX;

using CaptureStatus = cudaStreamCaptureStatus;
constexpr CaptureStatus kNotCapturing = cudaStreamCaptureStatusNone;
inline cudaError_t ask_if_capturing(cudaStream_t stream, CaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}
inline cudaStream_t thread_stream() { return cudaStreamPerThread; }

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

__device__ inline void raise_to(int64_t* target, int64_t value) {
  atomicMax(reinterpret_cast<long long*>(target), static_cast<long long>(value));
}

#endif

// For data that must not push something small and reused out of the cache. As a habit it does not
// pay: on an H200, it made copying kernels up to 7% slower.
template <typename T>
__device__ inline T load_streaming(const T* from) {
#if PCO_PTX
  return __ldcs(from);
#else
  return *from;
#endif
}

template <typename T>
__device__ inline void store_streaming(T* to, T value) {
#if PCO_PTX
  __stcs(to, value);
#else
  *to = value;
#endif
}

// The shared memory that a block may have on every GPU: NVIDIA's default, within AMD's 64 KiB.
constexpr int kSharedBytes = 48 << 10;

// Lets a kernel have as much as still leaves room for two blocks a multiprocessor, and returns
// that.
template <typename... Parameters>
int widen_shared_memory([[maybe_unused]] void (*kernel)(Parameters...)) {
#ifdef PCO_NVIDIA_FORMS
  constexpr int kReservedForABlock = 1024;
  int device = 0, all = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&all, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  const int bytes = all / 2 - kReservedForABlock;
  if (bytes > kSharedBytes &&
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes) ==
          cudaSuccess) {
    return bytes;
  }
#endif
  return kSharedBytes;
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// From Hopper on, a kernel can be made ready while the one before it still runs, which saves a
// microsecond or two a launch. It must then wait by itself, so every kernel starts with this call.
__device__ inline void begin_kernel() {
#if PCO_PTX >= 900 && CUDART_VERSION >= 12030
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// The same, but first it asks the cache for the line at `soon`, unless that is null. This keeps the
// memory busy behind a kernel that is not.
__device__ inline void begin_kernel([[maybe_unused]] const void* soon) {
#if PCO_PTX >= 900
  if (soon) asm volatile("prefetch.global.L2 [%0];" ::"l"(soon));
#endif
  begin_kernel();
}

#if defined(PCO_NVIDIA_FORMS) && CUDART_VERSION >= 12030
#define PCO_EARLY_START

// Whether the code that this GPU runs was compiled with that wait.
inline bool can_start_early(const void* kernel) {
  thread_local int known_device = -1;
  thread_local bool can = false;
  int device;
  if (cudaGetDevice(&device) != cudaSuccess) return false;
  if (device != known_device) {
    cudaFuncAttributes attributes;
    if (cudaFuncGetAttributes(&attributes, kernel) != cudaSuccess) return false;
    can = attributes.ptxVersion >= 90;
    known_device = device;
  }
  return can;
}
#endif

template <typename... Parameters>
cudaError_t start(cudaStream_t stream, Grid grid, void (*kernel)(Parameters...),
                  const Parameters&... arguments) {
  const dim3 blocks(grid.blocks), threads(grid.threads);
  const size_t shared = grid.shared_bytes;
#ifdef PCO_EARLY_START
  if (can_start_early(reinterpret_cast<const void*>(kernel))) {
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{blocks, threads, shared, stream, &early, 1};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }
#endif
  kernel<<<blocks, threads, shared, stream>>>(arguments...);
  return cudaGetLastError();
}

}  // namespace pco::gpu
#endif

// The two libraries' radix sorts take the same arguments.
#if defined(PCO_WANTS_SORT) && defined(__HIPCC__)
#include <rocprim/device/device_radix_sort.hpp>

namespace pco::gpu {
template <typename T>
using DoubleBuffer = rocprim::double_buffer<T>;
inline const auto current = [](auto& buffer) { return buffer.current(); };
inline const auto sort_pairs = [](auto&&... all) { return rocprim::radix_sort_pairs(all...); };
}  // namespace pco::gpu

#elif defined(PCO_WANTS_SORT)
#include <cub/device/device_radix_sort.cuh>

namespace pco::gpu {
using cub::DoubleBuffer;
inline const auto current = [](auto& buffer) { return buffer.Current(); };
inline const auto sort_pairs = [](auto&&... all) {
  return cub::DeviceRadixSort::SortPairs(all...);
};
}  // namespace pco::gpu
#endif
