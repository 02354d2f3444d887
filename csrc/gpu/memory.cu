#include "core/memory.h"

#include <memory>

#include "gpu/launch.cuh"

namespace pco {

void fill_zero(Gpu device, void* memory, int64_t bytes) {
  if (bytes > 0) gpu::check(cudaMemsetAsync(memory, 0, bytes, gpu::stream(device)));
}

void copy_bytes(Gpu device, void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  gpu::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, gpu::stream(device)));
}

void copy_to_host(Gpu device, void* to, const void* from, int64_t bytes) {
  gpu::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, gpu::stream(device)));
  gpu::check(cudaStreamSynchronize(gpu::stream(device)));
}

void copy_to_host(Gpu device, void* to, const void* from, int64_t bytes,
                  const std::function<void()>& meanwhile) {
  cudaEvent_t written;
  gpu::check(cudaEventCreateWithFlags(&written, cudaEventDisableTiming));
  const std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, decltype(&cudaEventDestroy)> owner(
      written, cudaEventDestroy);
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

GpuScope::GpuScope(int index) : current_(index) {
  gpu::check(cudaGetDevice(&previous_));
  if (previous_ != current_) gpu::check(cudaSetDevice(current_));
}

GpuScope::~GpuScope() {
  if (previous_ != current_) static_cast<void>(cudaSetDevice(previous_));
}

}  // namespace pco
