// Pass 2 for a mask over rows, which consist of full, aligned vectors. Each vector of the output is
// a copy from x or from `value`. Memory bandwidth is the limit.
#include "scatter/scatter_gpu.cuh"

namespace pco::scatter {
namespace {

using gpu::kWarp;
using gpu::Vector;

// Tuned on an H200.
constexpr int kThreads = 128;
constexpr int kVectors = 2;
constexpr int kInPlaceVectors = 4;

// The index in the output of this thread's vector v.
template <typename T>
__device__ inline int64_t vector_index(int v) {
  return ((int64_t{blockIdx.x} * kVectors + v) * kThreads + threadIdx.x) * Vector<T>::kSize;
}

// The index in `value` that an index of the output takes, or -1 if it keeps x or is past the end.
__device__ inline int64_t source_of(const Selection& selection, int64_t size, int64_t n_value,
                                    int64_t index) {
  const int64_t row = min(selection.cell_size.divide(index), selection.n_cell - 1);
  const int64_t row_source = selection.row_source(row);
  const int64_t source = row_source + index - row * selection.cell_size.value();
  return index < size && row_source >= 0 && source < n_value ? source : -1;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    scatter_rows_kernel(Selection selection, int64_t size, Broadcast x, const T* value,
                        int64_t n_value, T* out) {
  gpu::wait_for_previous_kernel();
  int64_t sources[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    sources[v] = source_of(selection, size, n_value, vector_index<T>(v));
  }
  const T* kept = static_cast<const T*>(x.data);
  const bool x_repeats = x.map.strides[0] == 0;  // Then a vector of x repeats one element.
  Vector<T> vectors[kVectors] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t index = vector_index<T>(v);
    const T* from =
        sources[v] >= 0 ? value + sources[v] : kept + (x.map.is_identity() ? index : x.map(index));
    if (sources[v] >= 0 || (index < size && !x_repeats)) vectors[v] = gpu::load_aligned(from);
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t index = vector_index<T>(v);
    if (index >= size) break;
    if (x_repeats && sources[v] < 0) vectors[v] = Vector<T>::filled(kept[x.map(index)]);
    gpu::store_aligned(out + index, vectors[v]);
  }
}

// The position of a word's set bit that has `rank` set bits below it.
__device__ inline int find_set_bit(uint32_t word, int rank) {
  int position = 0;
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    if (popcount(word & low_bits(position + step)) <= rank) position += step;
  }
  return position;
}

// In place, only the selected rows are touched. Each word of the selection gets `warps` warps,
// which share the vectors of its selected rows.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    update_rows_kernel(Selection selection, Divisor row_vectors, Divisor warps, const T* value,
                       int64_t n_value, T* out) {
  gpu::wait_for_previous_kernel();
  constexpr int kWidth = Vector<T>::kSize, kStep = kInPlaceVectors * kWarp;
  const int64_t tile = warps.divide(gpu::warp_in_grid()), row_size = selection.cell_size.value();
  if (tile >= selection.n_tile) return;
  const uint32_t word = selection.words[tile];
  const int64_t begin = selection.offsets[tile] * row_size;
  const int64_t count = min(popcount(word) * row_size, n_value - begin);
  for (int64_t first = (gpu::warp_in_grid() - tile * warps.value()) * kStep; first * kWidth < count;
       first += warps.value() * kStep) {
    const auto own = [&](int v) { return first + v * kWarp + gpu::lane(); };
    Vector<T> vectors[kInPlaceVectors];
    gpu::load<true>(vectors, value + begin, count, [&](int v) { return own(v) * kWidth; });
#pragma unroll
    for (int v = 0; v < kInPlaceVectors; ++v) {
      const int rank = row_vectors.divide(own(v));
      const int64_t row = tile * Selection::kWordCells + find_set_bit(word, rank);
      const int64_t column = (own(v) - rank * row_vectors.value()) * kWidth;
      gpu::store<true>(out + row * row_size + column, vectors[v], count - own(v) * kWidth);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    gather_rows_kernel(Selection selection, int64_t size, const T* grad, T* x_grad, T* value_grad,
                       int64_t n_value) {
  gpu::wait_for_previous_kernel();
  const int64_t used = selection.total();
  Vector<T> vectors[kVectors];
  gpu::load<true>(vectors, grad, size, [](int v) { return vector_index<T>(v); });
  int64_t sources[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    sources[v] = source_of(selection, size, n_value, vector_index<T>(v));
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (sources[v] >= 0) {
      gpu::store_aligned(value_grad + sources[v], vectors[v]);
      vectors[v] = {};
    }
    gpu::store<true>(x_grad + vector_index<T>(v), vectors[v], size - vector_index<T>(v));
  }
  zero_surplus(used, value_grad, n_value);
}

template <typename T>
gpu::Grid grid_for(int64_t size) {
  return {ceil_div(size, kThreads * kVectors * Vector<T>::kSize), kThreads};
}

}  // namespace

void scatter_rows(Gpu device, const Problem& problem, const Selection& selection,
                  const Broadcast& x, const void* value, void* out) {
  visit_size(problem.element_bytes, [&](auto element) {
    using T = decltype(element);
    if (out != x.data) {
      return gpu::launch(device, grid_for<T>(problem.size), scatter_rows_kernel<T>, selection,
                         problem.size, x, value, problem.n_value, out);
    }
    const Divisor row_vectors(selection.cell_size.value() / Vector<T>::kSize);
    // Two warps for each 32 vectors of a row are the fastest on an H100.
    const Divisor warps(ceil_div(row_vectors.value(), kWarp / 2));
    gpu::launch(device, {ceil_div(selection.n_tile * warps.value() * kWarp, kThreads), kThreads},
                update_rows_kernel<T>, selection, row_vectors, warps, value, problem.n_value, out);
  });
}

void gather_rows(Gpu device, const Problem& problem, const Selection& selection, const void* grad,
                 void* x_grad, void* value_grad) {
  visit_size(problem.element_bytes, [&](auto element) {
    using T = decltype(element);
    gpu::launch(device, grid_for<T>(max(problem.size, problem.n_value)), gather_rows_kernel<T>,
                selection, problem.size, grad, x_grad, value_grad, problem.n_value);
  });
}

}  // namespace pco::scatter
