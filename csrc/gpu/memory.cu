#include "core/memory.h"

#include <cstring>
#include <map>

#include "gpu/launch.cuh"

namespace pco {
namespace {

constexpr int kPinnedBytes = 8;  // Enough for a single value.

// What a thread needs to read a value back from one GPU. Making these for each call, or copying to
// pageable memory, would add to the host's time while the GPU may be idle.
struct Waiter {
  cudaEvent_t event = nullptr;
  void* pinned = nullptr;

  ~Waiter() {
    if (event) static_cast<void>(cudaEventDestroy(event));
    if (pinned) static_cast<void>(cudaFreeHost(pinned));
  }
};

Waiter& waiter() {
  thread_local std::map<int, Waiter> by_device;
  Waiter& own = by_device[gpu::current_device()];
  if (!own.event) gpu::check(cudaEventCreateWithFlags(&own.event, cudaEventDisableTiming));
  if (!own.pinned) gpu::check(cudaHostAlloc(&own.pinned, kPinnedBytes, 0));
  return own;
}

struct Numbers {
  static constexpr int kSize = 448;  // A kernel's arguments may take 4 KB.
  int64_t values[kSize];
};

__global__ void store_kernel(int64_t* to, Numbers numbers) {
  gpu::wait_for_previous_kernel();
  to[threadIdx.x] = numbers.values[threadIdx.x];
}

}  // namespace

void fill_zero(Gpu device, void* memory, int64_t bytes) {
  if (bytes > 0) gpu::check(cudaMemsetAsync(memory, 0, bytes, gpu::stream(device)));
}

void copy_bytes(Gpu device, void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  gpu::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, gpu::stream(device)));
}

void copy_from_host(Gpu device, int64_t* to, const int64_t* from, int64_t count) {
  for (int64_t done = 0; done < count; done += Numbers::kSize) {
    const int n = min<int64_t>(count - done, Numbers::kSize);
    Numbers numbers{};
    std::memcpy(numbers.values, from + done, n * sizeof(int64_t));
    gpu::launch(device, {1, n}, store_kernel, to + done, numbers);
  }
}

void copy_to_host(Gpu device, void* to, const void* from, int64_t bytes) {
  void* target = bytes <= kPinnedBytes ? waiter().pinned : to;
  gpu::check(cudaMemcpyAsync(target, from, bytes, cudaMemcpyDeviceToHost, gpu::stream(device)));
  gpu::check(cudaStreamSynchronize(gpu::stream(device)));
  if (target != to) std::memcpy(to, target, bytes);
}

void copy_to_host(Gpu device, void* to, const void* from, int64_t bytes,
                  const std::function<void()>& meanwhile) {
  const cudaEvent_t written = waiter().event;
  gpu::check(cudaEventRecord(written, gpu::stream(device)));
  meanwhile();
  gpu::check(cudaStreamWaitEvent(gpu::per_thread_stream(), written, 0));
  copy_to_host(Gpu{gpu::per_thread_stream()}, to, from, bytes);
}

bool is_capturing(Gpu device) {
  gpu::CaptureStatus status;
  gpu::check(gpu::get_capture_status(gpu::stream(device), &status));
  return status != gpu::kNotCapturing;
}

int current_gpu() { return gpu::current_device(); }

void wait_for_gpu() { static_cast<void>(cudaDeviceSynchronize()); }

bool blas_takes_bfloat16(Gpu) {
#ifdef __HIPCC__
  return true;
#else
  return gpu::compiled_arch(reinterpret_cast<const void*>(store_kernel)) >= 80;
#endif
}

GpuScope::GpuScope(int index) : previous_(current_gpu()), current_(index) {
  if (previous_ != current_) gpu::check(cudaSetDevice(current_));
}

GpuScope::~GpuScope() {
  if (previous_ != current_) static_cast<void>(cudaSetDevice(previous_));
}

}  // namespace pco
