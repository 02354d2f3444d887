#pragma once

#include "core/for_each.h"
#include "gpu/launch.cuh"

namespace pco {

template <typename Step>
__global__ void for_each_kernel(int64_t count, Step step) {
  gpu::wait_for_previous_kernel();
  if (gpu::thread_in_grid() < count) step(gpu::thread_in_grid());
}

template <typename Step>
void for_each(Gpu device, int64_t count, const Step& step) {
  constexpr int kThreads = 256;
  if (count == 0) return;
  gpu::launch(device, {ceil_div(count, kThreads), kThreads}, for_each_kernel<Step>, count, step);
}

}  // namespace pco
