// Launching a kernel, and a thread's place in its grid.
//
// Rules for every kernel:
// - Launch it with `launch`, and start it with `wait_for_previous_kernel`.
// - Work in warps of 32 lanes, with only the primitives of portability.cuh and warp.cuh. An AMD
//   wavefront holds two such warps, so all 32 lanes must reach each call. Never rely on lockstep.
// - Put PTX under `#if PCO_PTX`, beside a portable version that gives the same bits.
// - A file named *_sm90.cu is compiled for sm_90a alone, and needs a fallback. A product's is in
//   gemm/dispatch.cc. Other ops choose with `is_sm90`, under `#ifdef PCO_WITH_SM90`.
// - To give the same bits as the CPU, list the op in builder/sources.py, so that no multiplication
//   is fused with an addition.
// - Keep shared memory within kSharedBytes, or what `raise_shared_memory_limit` returns.
// - Allocate nothing: the binding provides scratch memory.
// - Let no result depend on the order in which atomics arrive.
// - Use cub where it is within 3% of a kernel of our own, except for sums of floats. Keep a special
//   path only if it saves more than 3% and 5 microseconds at the sizes that models have.
// - Time a decoding kernel within a whole step too. There its weights are not cached, and a launch
//   costs about 0.6 microseconds, as do a few hundred instructions.
#pragma once

#include <map>
#include <utility>

#include "gpu/portability.cuh"

#if defined(PCO_NVIDIA) && CUDART_VERSION >= 12030
#define PCO_DEPENDENT_LAUNCH
#endif

namespace pco::gpu {

// Whether `Grid::cluster` may be more than 1.
#ifdef PCO_DEPENDENT_LAUNCH
constexpr bool kLaunchesClusters = true;
#else
constexpr bool kLaunchesClusters = false;
#endif

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // The blocks in a cluster, for Hopper's kernels.
};

inline cudaStream_t stream(Gpu device) { return static_cast<cudaStream_t>(device.stream); }

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the next launch would report it again.
  throw DeviceError(cudaGetErrorString(status));
}

inline int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

// Whether the next kernel may start as soon as this one has waited. If not, it starts when each
// block has called `let_next_kernel_start`, or has ended.
enum class Next { kStartsNow, kStartsLater };

// Every kernel calls this before it reads what another one wrote. From Hopper on, `launch` uses
// programmatic dependent launch: a kernel starts while the previous one still runs, which saves
// about a microsecond, and so it must wait for that one's results by itself. It must not read them
// with `ld.global.nc`, `__ldg` or `__restrict__`: ptxas moves such loads above the wait.
__device__ inline void wait_for_previous_kernel([[maybe_unused]] Next next = Next::kStartsNow) {
#if defined(PCO_DEPENDENT_LAUNCH) && PCO_PTX >= 900
  cudaGridDependencySynchronize();
  if (next == Next::kStartsNow) cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Call it only after waiting, or the next kernel would find the results of earlier ones unfinished.
__device__ inline void let_next_kernel_start() {
#if defined(PCO_DEPENDENT_LAUNCH) && PCO_PTX >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

#ifndef __HIPCC__
// The architecture, such as 90, of the code that the current GPU runs for this kernel. It differs
// between kernels: some may have code for sm_90 and others only PTX for an older architecture.
inline int compiled_arch(const void* kernel) {
  thread_local std::map<std::pair<const void*, int>, int> known;
  const std::pair key(kernel, current_device());
  if (const auto found = known.find(key); found != known.end()) return found->second;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return known[key] = attributes.ptxVersion;
}
#endif

#ifdef PCO_NVIDIA
constexpr int kReservedSharedBytes = 1024;  // What the system takes for each block.

// Lets a kernel have more dynamic shared memory than kSharedBytes.
template <typename... Parameters>
void allow_shared_memory(void (*kernel)(Parameters...), int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

inline int attribute(cudaDeviceAttr which) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, current_device()));
  return value;
}

// The code of the *_sm90.cu files runs on Hopper alone, and exists only under PCO_WITH_SM90.
inline bool is_sm90() { return attribute(cudaDevAttrComputeCapabilityMajor) == 9; }
inline int multiprocessors() { return attribute(cudaDevAttrMultiProcessorCount); }
inline int max_shared_memory() { return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }
#endif

template <typename... Parameters, typename... Arguments>
void launch(Gpu device, Grid grid, void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (grid.blocks > INT32_MAX || grid.blocks * grid.threads > kMaxGridThreads) {
    throw DeviceError("the tensor is too large for one launch");
  }
  const dim3 blocks(grid.blocks), threads(grid.threads);
  const size_t shared = grid.shared_bytes;
#ifdef PCO_DEPENDENT_LAUNCH
  if (compiled_arch(reinterpret_cast<const void*>(kernel)) >= 90) {  // Only such code waits.
    cudaLaunchAttribute options[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                     {cudaLaunchAttributeClusterDimension}};
    options[0].val.programmaticStreamSerializationAllowed = 1;
    options[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
    const cudaLaunchConfig_t config{blocks,         threads, shared,
                                    stream(device), options, grid.cluster > 1 ? 2u : 1u};
    return check(cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...));
  }
#endif
  kernel<<<blocks, threads, shared, stream(device)>>>(static_cast<Parameters>(arguments)...);
  check(cudaGetLastError());
}

// Raises a kernel's limit of dynamic shared memory as far as still lets `n_block` blocks share a
// multiprocessor, and returns the limit. `n_static` is what it declares itself.
template <typename... Parameters>
int raise_shared_memory_limit([[maybe_unused]] void (*kernel)(Parameters...),
                              [[maybe_unused]] int n_block = 2, int n_static = 0) {
#ifdef PCO_NVIDIA
  const int all = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  if (const int bytes = all / n_block - kReservedSharedBytes - n_static; bytes > kSharedBytes) {
    allow_shared_memory(kernel, bytes);
    return bytes;
  }
#endif
  return kSharedBytes - n_static;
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
