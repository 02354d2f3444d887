// A few lanes share a group. They read it twice, and the second time from the cache.
#include "gpu/launch.cuh"
#include "gpu/warp.cuh"
#include "quantization/integers.h"

namespace pco::quantization {
namespace {

constexpr int kThreads = 256, kLanes = 8;

template <typename T, int kBits>
__global__ void integers_kernel(Quantize work) {
  gpu::wait_for_previous_kernel();
  constexpr int kPerByte = 8 / kBits;
  const int64_t wanted = gpu::thread_in_grid() / kLanes,
                index = min(wanted, work.layout.n_group() - 1);
  const int lane = threadIdx.x % kLanes;
  const Layout::Group group = work.layout.group(index);
  const T* x = static_cast<const T*>(work.x) + group.first;
  Extent extent;
  for (int64_t i = lane; i < group.size; i += kLanes) extent.add(static_cast<float>(x[i]));
  for (int step = 1; step < kLanes; step *= 2) {
    extent.above = max(extent.above, gpu::shuffle_xor(extent.above, step));
    extent.below = max(extent.below, gpu::shuffle_xor(extent.below, step));
  }
  if (wanted != index) return;
  const IntegerGrid<T> grid(extent, kBits, work.layout.zeros);
  if (lane == 0) grid.store(work, index, group);
  for (int64_t byte = lane; byte < group.n_byte; byte += kLanes) {
    uint32_t codes = 0;
    for (int own = 0; own < kPerByte; ++own) {
      const int64_t i = byte * kPerByte + own;
      if (i >= group.size || !grid.is_finite) break;
      const float noise = work.stochastic ? noise_of(work.random(group.first, i & ~1, i & 1)) : 0;
      codes |= grid.encode(static_cast<float>(x[i]), noise) << own * kBits;
    }
    group.codes[byte] = codes;
  }
}

}  // namespace

void quantize_integers(Gpu device, const Quantize& work) {
  const gpu::Grid grid{ceil_div(work.layout.n_group() * kLanes, kThreads), kThreads};
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    if (work.codec.encoding.bits() == 4)
      return gpu::launch(device, grid, integers_kernel<T, 4>, work);
    gpu::launch(device, grid, integers_kernel<T, 8>, work);
  });
}

}  // namespace pco::quantization
