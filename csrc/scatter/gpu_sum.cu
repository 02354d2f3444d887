// The gradient of a broadcast x. Each sum is cut into slices, as many as the shapes alone say. A
// team adds up a slice: one thread for a vector of neighbouring sums, or a warp for a long sum
// along the innermost axis. A second launch adds the slices in a fixed order. Scratch: one
// accumulator a slice, at most one for 128 elements.
#include "common/vector.cuh"
#include "common/warp.cuh"
#include "scatter/kernels.h"

namespace pco::scatter {
namespace {

using gpu::kWarp;

constexpr int kThreads = 256;
constexpr int64_t kThreadsToFillGpu = 1 << 18;
constexpr int64_t kShortestSlice = 128;
constexpr int kLoadsInFlight = 4;

struct Slicing {
  int width;        // Elements that a thread loads at once: a vector if the innermost axis allows.
  int team;         // Threads for a slice: 1 or a warp.
  int64_t n_sum;    // Elements of x.
  int64_t n_step;   // Loads for a sum.
  int64_t n_group;  // Teams for a slice of every sum.
  int64_t slice_steps, n_slice;

  Slicing(const Reduction& axes, int vector_size) : n_sum(axes.kept.count()) {
    const bool inner = axes.sums_inner_axis;
    const int64_t inner_size = (inner ? axes.summed : axes.kept).sizes[0].value();
    width = inner_size % vector_size == 0 ? vector_size : 1;
    n_step = axes.summed.count() / (inner ? width : 1);
    n_group = n_sum / (inner ? 1 : width);
    team = inner && n_step >= kWarp ? kWarp : 1;
    slice_steps =
        greater(ceil_div(n_step, ceil_div(kThreadsToFillGpu, n_group * team)), kShortestSlice);
    n_slice = ceil_div(n_step, slice_steps);
  }
};

template <typename T, bool kVectors>
__global__ void __launch_bounds__(kThreads)
    sum_slices_kernel(Selection selection, int64_t size, int64_t n_value, Reduction axes,
                      Slicing slicing, const T* grad, T* x_grad, Accumulator<T>* partials) {
  gpu::begin_kernel();
  using Sum = Accumulator<T>;
  constexpr int kWidth = kVectors ? gpu::Vector<T>::kSize : 1;
  const int64_t team = slicing.team == 1 ? gpu::thread_in_grid() : gpu::warp_in_grid();
  const int64_t slice = team / slicing.n_group, group = team % slicing.n_group;
  if (slice >= slicing.n_slice) return;
  const bool inner = axes.sums_inner_axis;
  const int64_t first_sum = inner ? group : group * kWidth;
  const int64_t base = axes.kept(first_sum), cutoff = selection.cutoff(n_value);
  const int64_t past = lesser((slice + 1) * slicing.slice_steps, slicing.n_step);

  Sum sums[kWidth] = {};
  for (int64_t step = slice * slicing.slice_steps + (slicing.team == 1 ? 0 : gpu::lane());
       step < past; step += kLoadsInFlight * slicing.team) {
    gpu::Vector<T> terms[kLoadsInFlight] = {};
    int64_t indices[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const int64_t own = step + j * slicing.team;
      indices[j] = own < past ? base + axes.summed(inner ? own * kWidth : own) : -1;
      if (indices[j] < 0) continue;
      if (!kVectors) {
        terms[j].set(0, grad[indices[j]]);
      } else if (gpu::misalignment(grad) == 0) {
        terms[j] = gpu::load_aligned(grad + indices[j]);
      } else {
        terms[j] = gpu::load<false>(grad, size, indices[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      if (indices[j] < 0) continue;
      const uint32_t taken = selection.taken_bits(indices[j], kWidth, cutoff);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (!(taken >> i & 1)) sums[i] += static_cast<Sum>(terms[j].get(i));
      }
    }
  }

  if (inner) {
#pragma unroll
    for (int i = 1; i < kWidth; ++i) sums[0] += sums[i];
    if (slicing.team > 1) {
      sums[0] = gpu::warp_sum(sums[0]);
      if (gpu::lane() != 0) return;
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (inner && i > 0) break;
    if (slicing.n_slice == 1) {
      x_grad[first_sum + i] = static_cast<T>(sums[i]);
    } else {
      partials[slice * slicing.n_sum + first_sum + i] = sums[i];
    }
  }
}

// A warp for each sum.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    add_slices_kernel(Slicing slicing, const Accumulator<T>* partials, T* x_grad) {
  gpu::begin_kernel();
  const int64_t index = gpu::warp_in_grid();
  if (index >= slicing.n_sum) return;
  Accumulator<T> sum = 0;
  for (int64_t slice = gpu::lane(); slice < slicing.n_slice; slice += kWarp) {
    sum += partials[slice * slicing.n_sum + index];
  }
  sum = gpu::warp_sum(sum);
  if (gpu::lane() == 0) x_grad[index] = static_cast<T>(sum);
}

}  // namespace

int64_t scratch_bytes(Gpu, const KeptSum& sum) {
  int64_t bytes = 0;
  visit_float(sum.type, [&](auto element) {
    using T = decltype(element);
    const Slicing slicing(sum.axes, gpu::Vector<T>::kSize);
    if (slicing.n_slice > 1) bytes = slicing.n_slice * slicing.n_sum * sizeof(Accumulator<T>);
  });
  return bytes;
}

void sum_kept(Gpu device, const Problem& problem, const Selection& selection, const KeptSum& sum,
              void* scratch) {
  visit_float(sum.type, [&](auto element) {
    using T = decltype(element);
    const Slicing slicing(sum.axes, gpu::Vector<T>::kSize);
    auto* partials = static_cast<Accumulator<T>*>(scratch);
    T* x_grad = static_cast<T*>(sum.x_grad);
    const int64_t threads = slicing.n_slice * slicing.n_group * slicing.team;
    gpu::launch(device, {ceil_div(threads, kThreads), kThreads},
                slicing.width > 1 ? sum_slices_kernel<T, true> : sum_slices_kernel<T, false>,
                selection, problem.size, problem.n_value, sum.axes, slicing,
                static_cast<const T*>(sum.grad), x_grad, partials);
    if (slicing.n_slice == 1) return;
    gpu::launch(device, {ceil_div(slicing.n_sum * kWarp, kThreads), kThreads}, add_slices_kernel<T>,
                slicing, partials, x_grad);
  });
}

}  // namespace pco::scatter
