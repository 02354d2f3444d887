// The gradient of a broadcast x. Each sum is dealt out to slices, as many as the shapes alone say.
// A team adds up a slice: one thread for a vector of neighbouring sums, or a warp for a long sum
// along the innermost axis. A second launch adds the slices in a fixed order. Scratch: one
// accumulator a slice, at most one for 32 elements.
//
// Selected rows of whole vectors go to the gradient of `value` in the same pass. Anything else
// takes a second one, which finds the start of the array in the cache, since this one goes
// backwards.
#include "common/warp.cuh"
#include "scatter/gpu.cuh"

namespace pco::scatter {
namespace {

using gpu::kWarp;

constexpr int kThreads = 128;
constexpr int kAddingThreads = 1024;
constexpr int64_t kThreadsToFillGpu = 1 << 17;
constexpr int64_t kShortestSlice = 32;

// The innermost axis is cut into vectors, of which the last may be short.
struct Slicing {
  bool sums_inner_axis;
  int64_t inner_size;
  Divisor inner_vectors;
  IndexMap kept, summed;  // Without the innermost axis.
  int team;               // Threads for a slice: 1 or a warp.
  int64_t n_sum;          // Elements of x.
  int64_t n_step;         // Loads for a sum.
  Divisor groups;         // Teams for a slice of every sum.
  int64_t n_slice;

  Slicing(const Reduction& axes, int vector_size)
      : sums_inner_axis(axes.sums_inner_axis),
        inner_size((sums_inner_axis ? axes.summed : axes.kept).sizes[0].value()),
        inner_vectors(ceil_div(inner_size, vector_size)),
        kept(sums_inner_axis ? axes.kept : axes.kept.outer()),
        summed(sums_inner_axis ? axes.summed.outer() : axes.summed),
        n_sum(axes.kept.count()),
        n_step(summed.count() * (sums_inner_axis ? inner_vectors.value() : 1)),
        groups(kept.count() * (sums_inner_axis ? 1 : inner_vectors.value())) {
    team = sums_inner_axis && n_step >= kWarp ? kWarp : 1;
    const int64_t wanted = ceil_div(kThreadsToFillGpu, groups.value() * team);
    n_slice = lesser(wanted, ceil_div(n_step, kShortestSlice * team));
  }

  struct Part {
    int64_t outer, column;
  };

  // Splits a number that counts vectors.
  __device__ Part split(int64_t number, int vector_size) const {
    const int64_t outer = inner_vectors.divide(number);
    return {outer, (number - outer * inner_vectors.value()) * vector_size};
  }
};

// The selection's bits from element `index` on, for as far as a vector goes. On the GPU, that is
// at most into the next row.
template <bool kByRows>
__device__ inline uint32_t selected_bits(const Selection& selection, uint64_t index) {
  const uint64_t cell = kByRows ? selection.cell_size.divide(index) : index;
  const uint64_t word = cell / Selection::kWordCells;
  const uint64_t next = lesser<uint64_t>(word + 1, (selection.n_cell - 1) / Selection::kWordCells);
  const uint32_t bits = (selection.words[word] | uint64_t{selection.words[next]} << 32) >>
                        cell % Selection::kWordCells;
  if (!kByRows) return bits;
  const uint32_t in_row =
      low_bits(lesser<int64_t>((cell + 1) * selection.cell_size.value() - index, 31));
  return (bits & 1 ? in_row : 0) | (bits & 2 ? ~in_row : 0);
}

// Vectors of the output's gradient, each with a bit for every element that belongs to the sums.
template <typename T, int kCount>
struct Terms {
  static constexpr int kWidth = gpu::Vector<T>::kSize;
  int64_t indices[kCount];
  uint32_t bits[kCount];
  gpu::Vector<T> vectors[kCount];

  template <bool kWhole>
  __device__ void load(const T* grad, int64_t size) {
    gpu::load<kWhole>(vectors, grad, size, [&](int j) { return indices[j]; });
  }

  template <bool kByRows>
  __device__ void drop_selected(const Selection& selection, int64_t size, int64_t cutoff) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const int reach = cutoff < size ? clamp<int64_t>(cutoff - indices[j], 0, kWidth) : kWidth;
      bits[j] &= ~(selected_bits<kByRows>(selection, indices[j]) & low_bits(reach));
    }
  }

  __device__ void move_selected_rows(const Selection& selection, T* value_grad, int64_t n_value) {
    int64_t sources[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const int64_t row = selection.cell_size.divide(indices[j]), start = selection.row_source(row);
      sources[j] = start < 0 ? n_value : start + indices[j] - row * selection.cell_size.value();
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (bits[j] == 0 || sources[j] >= n_value) continue;
      gpu::store_aligned(value_grad + sources[j], vectors[j]);
      bits[j] = 0;
    }
  }
};

template <typename T, bool kWhole, bool kMovesRows>
__global__ void __launch_bounds__(kThreads, 8)
    sum_slices_kernel(Selection selection, int64_t size, int64_t n_value, Slicing slicing,
                      const T* grad, T* x_grad, T* value_grad, Accumulator<T>* partials) {
  gpu::begin_kernel();
  using Sum = Accumulator<T>;
  constexpr int kWidth = gpu::Vector<T>::kSize;
  constexpr int kLoadsInFlight = kWhole ? 4 : 2;  // As many as leave room for a full grid.
  if (kMovesRows) zero_surplus(selection.total(), value_grad, n_value);
  const int64_t team = slicing.team == 1 ? gpu::thread_in_grid() : gpu::warp_in_grid();
  const int64_t slice = slicing.groups.divide(team);
  if (slice >= slicing.n_slice) return;
  const int64_t group = (slice + 1) * slicing.groups.value() - 1 - team;
  const bool inner = slicing.sums_inner_axis;
  const Slicing::Part own = inner ? Slicing::Part{group, 0} : slicing.split(group, kWidth);
  const int64_t base = slicing.kept(own.outer), cutoff = kMovesRows ? 0 : selection.cutoff(n_value);
  const int64_t stride = slicing.n_slice * slicing.team;

  Sum sums[kWidth] = {};
  const int member = slicing.team == 1 ? 0 : gpu::lane();
  for (int64_t last = slicing.n_step - 1 - slice * slicing.team - member; last >= 0;
       last -= kLoadsInFlight * stride) {
    Terms<T, kLoadsInFlight> terms;
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const bool exists = last >= j * stride;
      const int64_t step = exists ? last - j * stride : last;
      const auto [outer, column] =
          inner ? slicing.split(step, kWidth) : Slicing::Part{step, own.column};
      const int length = kWhole ? kWidth : lesser<int64_t>(slicing.inner_size - column, kWidth);
      terms.indices[j] = base + slicing.summed(outer) + column;
      terms.bits[j] = exists ? low_bits(length) : 0;
    }
    if constexpr (kMovesRows) {
      terms.template load<true>(grad, size);
      terms.move_selected_rows(selection, value_grad, n_value);
    } else if (selection.by_rows()) {
      terms.template drop_selected<true>(selection, size, cutoff);
    } else {
      terms.template drop_selected<false>(selection, size, cutoff);
    }
    if (!kMovesRows) terms.template load<kWhole>(grad, size);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kWidth; ++i) {
      const int j = i / kWidth, element = i % kWidth;
      if (terms.bits[j] >> element & 1)
        sums[element] += static_cast<Sum>(terms.vectors[j].get(element));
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

// A block takes `width` neighbouring sums, a power of two, and its threads share out their slices.
template <typename T>
__global__ void __launch_bounds__(kAddingThreads)
    add_slices_kernel(int64_t n_sum, int64_t n_slice, int width, const Accumulator<T>* partials,
                      T* x_grad) {
  gpu::begin_kernel();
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

int64_t scratch_bytes(Gpu, const KeptSum& sum) {
  int64_t bytes = 0;
  visit_float(sum.type, [&](auto element) {
    using T = decltype(element);
    const Slicing slicing(sum.axes, gpu::Vector<T>::kSize);
    if (slicing.n_slice > 1) bytes = slicing.n_slice * slicing.n_sum * sizeof(Accumulator<T>);
  });
  return bytes;
}

void gather_and_sum(Gpu device, const Problem& problem, const Selection& selection,
                    const KeptSum& sum, void* scratch) {
  visit_float(sum.type, [&](auto element) {
    using T = decltype(element);
    const Slicing slicing(sum.axes, gpu::Vector<T>::kSize);
    const bool whole = gpu::is_whole(static_cast<const T*>(sum.grad), slicing.inner_size);
    const bool moves_rows =
        whole && are_whole_rows(selection, static_cast<T*>(sum.value_grad), problem.n_value);
    const int64_t threads = greater(slicing.n_slice * slicing.groups.value() * slicing.team,
                                    moves_rows ? lesser(problem.n_value, kThreadsToFillGpu) : 0);
    const auto kernel = moves_rows ? sum_slices_kernel<T, true, true>
                        : whole    ? sum_slices_kernel<T, true, false>
                                   : sum_slices_kernel<T, false, false>;
    gpu::launch(device, {ceil_div(threads, kThreads), kThreads}, kernel, selection, problem.size,
                problem.n_value, slicing, sum.grad, sum.x_grad, sum.value_grad, scratch);
    if (slicing.n_slice > 1) {
      const int width = 1 << bit_width(lesser<int64_t>(slicing.n_sum, kWarp) - 1);
      gpu::launch(device, {ceil_div(slicing.n_sum, width), kAddingThreads}, add_slices_kernel<T>,
                  slicing.n_sum, slicing.n_slice, width, scratch, sum.x_grad);
    }
    if (!moves_rows) gather(device, problem, selection, sum.grad, nullptr, sum.value_grad);
  });
}

}  // namespace pco::scatter
