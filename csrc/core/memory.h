// Plain memory operations on either device. The GPU's are ordered on its stream.
#pragma once

#include <functional>

#include "core/base.h"

namespace pco {

void fill_zero(Cpu, void* memory, int64_t bytes);
void fill_zero(Gpu, void* memory, int64_t bytes);

void copy_bytes(Cpu, void* to, const void* from, int64_t bytes);
void copy_bytes(Gpu, void* to, const void* from, int64_t bytes);

// The numbers travel as a kernel's arguments, so nothing waits, and a CUDA graph can keep them.
void copy_from_host(Gpu, int64_t* to, const int64_t* from, int64_t count);

// It waits for the device.
void copy_to_host(Cpu, void* to, const void* from, int64_t bytes);
void copy_to_host(Gpu, void* to, const void* from, int64_t bytes);

// The same, but the kernels that `meanwhile` launches overlap with the copy and are not waited for,
// which keeps the device busy. They must not change what is copied.
void copy_to_host(Cpu, void* to, const void* from, int64_t bytes,
                  const std::function<void()>& meanwhile);
void copy_to_host(Gpu, void* to, const void* from, int64_t bytes,
                  const std::function<void()>& meanwhile);

// Whether work is being recorded into a graph, during which nothing may wait for the device.
inline bool is_capturing(Cpu) { return false; }
bool is_capturing(Gpu);

// For a large new output. Faulting in 4 KiB pages costs several times more than filling them.
void prefer_huge_pages(void* memory, int64_t bytes);

int current_gpu();

// Waits for all streams of the current GPU. A later call reports any error.
void wait_for_gpu();

// False on NVIDIA's GPUs before Ampere, and for code that was compiled for one.
bool blas_takes_bfloat16(Gpu);

// Makes a GPU the current one for a scope.
class GpuScope {
 public:
  explicit GpuScope(int index);
  ~GpuScope();
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;

 private:
  int previous_;
  int current_;
};

}  // namespace pco
