// The gradient of a broadcast x, as a split reduction. Each sum is divided into slices, whose
// number depends only on the shapes, so the order of additions is fixed. One thread adds up a slice
// of a vector of neighbouring sums, or one warp a slice of a long sum along the innermost axis. A
// second launch adds the slices. Scratch: one accumulator a slice, which is at most one for 16
// elements.
//
// The first launch also writes the gradient of `value`, if the mask is by rows or if each warp
// reads contiguous memory. Instructions are then the limit. Otherwise a separate pass writes it.
#include "scatter/broadcast_grad_gpu.cuh"
#include "scatter/scatter_gpu.cuh"

namespace pco::scatter {
namespace {

using gpu::kWarp;

constexpr int kThreads = 128;
constexpr int kAddingThreads = 1024;
constexpr int64_t kThreadsToFillGpu = 1 << 17;
constexpr int64_t kMinSliceSteps = 32;

// How the sums are divided. The innermost axis is counted in vectors, and its last may be short.
struct Slicing {
  bool sums_inner_axis;
  int64_t inner_size;
  bool contiguous_warps;  // Whether that axis has a vector for each lane of a warp.
  Divisor inner_vectors;  // Its vectors, padded to a multiple of 32 if `contiguous_warps`.
  IndexMap kept, summed;  // Without the innermost axis.
  int slice_threads;      // Threads for a slice: 1 or a warp.
  int64_t n_sum;          // Elements of x.
  int64_t n_step;         // Loads for a sum.
  Divisor groups;         // Sums, or vectors of neighbouring sums.
  int64_t n_slice;

  Slicing(const Reduction& axes, int vector_size)
      : sums_inner_axis(axes.sums_inner_axis),
        inner_size((sums_inner_axis ? axes.summed : axes.kept).sizes[0].value()),
        contiguous_warps(inner_size >= kWarp * vector_size),
        inner_vectors(contiguous_warps ? ceil_div(inner_size, kWarp * vector_size) * kWarp
                                       : ceil_div(inner_size, vector_size)),
        kept(sums_inner_axis ? axes.kept : axes.kept.outer()),
        summed(sums_inner_axis ? axes.summed.outer() : axes.summed),
        n_sum(axes.kept.count()),
        n_step(summed.count() * (sums_inner_axis ? inner_vectors.value() : 1)),
        groups(kept.count() * (sums_inner_axis ? 1 : inner_vectors.value())) {
    slice_threads = sums_inner_axis && n_step >= kWarp ? kWarp : 1;
    const int64_t wanted = ceil_div(kThreadsToFillGpu, groups.value() * slice_threads);
    n_slice = min(wanted, ceil_div(n_step, kMinSliceSteps * slice_threads));
  }

  struct Part {
    int64_t outer, column;
  };

  // From a vector's number to its outer index and its column.
  __device__ Part split(int64_t number, int vector_size) const {
    const int64_t outer = inner_vectors.divide(number);
    return {outer, (number - outer * inner_vectors.value()) * vector_size};
  }
};

template <typename T, bool kAligned, bool kByRows>
__global__ void PCO_LAUNCH_BOUNDS(kThreads, 8)
    sum_slices_kernel(Selection selection, int64_t size, int64_t n_value, Slicing slicing,
                      const T* grad, T* x_grad, T* value_grad, Accumulator<T>* partials) {
  gpu::wait_for_previous_kernel();
  using Sum = Accumulator<T>;
  constexpr int kWidth = gpu::Vector<T>::kSize;
  constexpr int kLoadsInFlight = kByRows ? 3 : 2;  // More would cost occupancy.
  __shared__ T stages[kThreads / kWarp][kWarp * kWidth];
  if (kByRows || slicing.contiguous_warps) zero_surplus(selection.total(), value_grad, n_value);
  const int64_t worker = slicing.slice_threads == 1 ? gpu::thread_in_grid() : gpu::warp_in_grid();
  const int64_t slice = slicing.groups.divide(worker),
                group = worker - slice * slicing.groups.value();
  if (slice >= slicing.n_slice) return;
  const bool inner = slicing.sums_inner_axis;
  const Slicing::Part own = inner ? Slicing::Part{group, 0} : slicing.split(group, kWidth);
  const int64_t base = slicing.kept(own.outer), cutoff = kByRows ? 0 : selection.cutoff(n_value);
  const int64_t stride = slicing.n_slice * slicing.slice_threads;

  Sum sums[kWidth] = {};
  for (int64_t first =
           slice * slicing.slice_threads + (slicing.slice_threads == 1 ? 0 : gpu::lane());
       first < slicing.n_step; first += kLoadsInFlight * stride) {
    Terms<T, kAligned, kLoadsInFlight> terms;
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const bool is_step = first + j * stride < slicing.n_step;
      const int64_t step = is_step ? first + j * stride : first;
      const auto [outer, column] =
          inner ? slicing.split(step, kWidth) : Slicing::Part{step, own.column};
      const bool is_padding = column >= slicing.inner_size;
      const int length = kAligned ? kWidth : clamp<int64_t>(slicing.inner_size - column, 0, kWidth);
      terms.indices[j] = base + slicing.summed(outer) + (is_padding ? 0 : column);
      terms.bits[j] = is_step && !is_padding ? low_bits(length) : 0;
    }
    if constexpr (kByRows) {
      terms.split_rows(selection, grad, size, value_grad, n_value);
    } else {
      T* stage = slicing.contiguous_warps ? stages[gpu::warp_in_block()] : nullptr;
      terms.split_elements(selection, grad, size, cutoff, stage, value_grad);
    }
    terms.add_to(sums);
  }

  if (inner) {
#pragma unroll
    for (int i = 1; i < kWidth; ++i) sums[0] += sums[i];
    if (slicing.slice_threads > 1) {
      sums[0] = gpu::warp_sum(sums[0]);
      if (gpu::lane() != 0) return;
    }
  }
  const int64_t first_sum = inner ? group : own.outer * slicing.inner_size + own.column;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (inner ? i > 0 : own.column + i >= slicing.inner_size) break;
    if (slicing.n_slice == 1) {
      x_grad[first_sum + i] = static_cast<T>(sums[i]);
    } else {
      partials[slice * slicing.n_sum + first_sum + i] = sums[i];
    }
  }
}

// A block takes `width` neighbouring sums, where `width` is a power of two, and adds their slices
// in a tree.
template <typename T>
__global__ void __launch_bounds__(kAddingThreads)
    add_slices_kernel(int64_t n_sum, int64_t n_slice, int width, const Accumulator<T>* partials,
                      T* x_grad) {
  gpu::wait_for_previous_kernel();
  __shared__ Accumulator<T> sums[kAddingThreads];
  const int64_t index = int64_t{blockIdx.x} * width + threadIdx.x % width;
  Accumulator<T> sum = 0;
  if (index < n_sum) {
#pragma unroll 8
    for (int64_t slice = threadIdx.x / width; slice < n_slice; slice += kAddingThreads / width) {
      sum += partials[slice * n_sum + index];
    }
  }
  for (int half = kAddingThreads / 2; half >= width; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += sums[threadIdx.x + half];
  }
  if (threadIdx.x < width && index < n_sum) x_grad[index] = static_cast<T>(sum);
}

}  // namespace

int64_t scratch_bytes(Gpu, const BroadcastGrad& sum) {
  int64_t bytes = 0;
  visit_float(sum.type, [&](auto element) {
    using T = decltype(element);
    const Slicing slicing(sum.axes, gpu::Vector<T>::kSize);
    if (slicing.n_slice > 1) bytes = slicing.n_slice * slicing.n_sum * sizeof(Accumulator<T>);
  });
  return bytes;
}

void gather_and_sum(Gpu device, const Problem& problem, const Selection& selection,
                    const BroadcastGrad& sum, void* scratch) {
  visit_float(sum.type, [&](auto element) {
    using T = decltype(element);
    const Slicing slicing(sum.axes, gpu::Vector<T>::kSize);
    const bool aligned =
        gpu::is_vector_aligned(static_cast<const T*>(sum.grad), slicing.inner_size);
    const auto kernel = selection.by_rows() ? sum_slices_kernel<T, true, true>
                        : aligned           ? sum_slices_kernel<T, true, false>
                                            : sum_slices_kernel<T, false, false>;
    // A long surplus of values gets extra threads to zero its gradient.
    const int64_t threads = max(slicing.n_slice * slicing.groups.value() * slicing.slice_threads,
                                min(problem.n_value, kThreadsToFillGpu));
    gpu::launch(device, {ceil_div(threads, kThreads), kThreads}, kernel, selection, problem.size,
                problem.n_value, slicing, sum.grad, sum.x_grad, sum.value_grad, scratch);
    if (slicing.n_slice > 1) {
      const int width = 1 << bit_width(min<int64_t>(slicing.n_sum, kWarp) - 1);
      gpu::launch(device, {ceil_div(slicing.n_sum, width), kAddingThreads}, add_slices_kernel<T>,
                  slicing.n_sum, slicing.n_slice, width, scratch, sum.x_grad);
    }
    if (selection.by_rows() || slicing.contiguous_warps) return;
    gather(device, problem, selection, sum.grad, nullptr, sum.value_grad);
  });
}

}  // namespace pco::scatter
