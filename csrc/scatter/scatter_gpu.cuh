// Pass 2 of masked_scatter and of its gradient has one file for a selection by elements and one for
// a selection by rows. Neither reads x where all of a vector is selected.
#pragma once

#include "gpu/vector_access.cuh"
#include "scatter/scatter.h"

namespace pco::scatter {

void scatter_rows(Gpu, const Problem&, const Selection&, const Broadcast& x, const void* value,
                  void* out);
void gather_rows(Gpu, const Problem&, const Selection&, const void* grad, void* x_grad,
                 void* value_grad);

// Zeroes the gradient of the surplus values, from `used` on. The whole grid shares the work.
template <typename T>
__device__ inline void zero_surplus(int64_t used, T* value_grad, int64_t n_value) {
  constexpr int kWidth = gpu::Vector<T>::kSize;
  if (used >= n_value) return;
  const int64_t begin = min(ceil_div(used, kWidth) * kWidth, n_value);
  const int64_t end = max(n_value / kWidth * kWidth, begin);
  const int64_t thread = gpu::thread_in_grid();
  if (used + thread < begin) value_grad[used + thread] = T{};
  if (end + thread < n_value) value_grad[end + thread] = T{};
  const int64_t stride = int64_t{gridDim.x} * blockDim.x * kWidth;
  for (int64_t i = begin + thread * kWidth; i < end; i += stride) {
    gpu::store_aligned(value_grad + i, gpu::Vector<T>{});
  }
}

}  // namespace pco::scatter
