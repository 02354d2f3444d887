// Pass 2 by rows. Each vector is a copy from x or from `value`, or at the end of a row from both.
// Memory bandwidth is the limit.
#include "scatter/gpu.cuh"

namespace pco::scatter {
namespace {

using gpu::kWarp;
using gpu::Vector;

// The fastest on an H200.
constexpr int kThreads = 128;
constexpr int kVectors = 2;

// A vector of the output. Its elements from `first` to before `past` come from `value`.
template <typename T, bool kWhole>
struct Place {
  static constexpr int kWidth = Vector<T>::kSize;
  int64_t index;
  int64_t source;  // The index in `value` that its element 0 has, or would have.
  int first = 0, past;

  Place() = default;
  __device__ Place(const Selection& selection, int64_t size, int64_t n_value, int v)
      : index(((int64_t{blockIdx.x} * kVectors + v) * kThreads + threadIdx.x) * kWidth) {
    const int64_t row = lesser(selection.cell_size.divide(index), selection.n_cell - 1);
    const int64_t column = index - row * selection.cell_size.value();
    const int64_t row_source = selection.row_source(row);
    source = row_source + column;
    if constexpr (kWhole) {
      past = index < size && row_source >= 0 && source < n_value ? kWidth : 0;
    } else {
      const int in_row = clamp<int64_t>(selection.cell_size.value() - column, 0, kWidth);
      past = row_source >= 0 ? in_row : 0;
      if (in_row < kWidth && row + 1 < selection.n_cell && selection.is_set(row + 1)) {
        source = selection.row_source(row + 1) - in_row;
        first = row_source >= 0 ? 0 : in_row, past = kWidth;
      }
      past = clamp<int64_t>(n_value - source, 0, past);
    }
  }

  __device__ bool takes_some() const { return first < past; }
  __device__ bool takes_all() const { return past - first == kWidth; }
};

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads)
    scatter_rows_kernel(Selection selection, int64_t size, Broadcast x, const T* value,
                        int64_t n_value, T* out) {
  gpu::begin_kernel();
  Place<T, kWhole> places[kVectors];
  Vector<T> vectors[kVectors] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) places[v] = {selection, size, n_value, v};
  // Most vectors are one load from one of the two arrays.
  const auto address = [&](int v) -> const T* {
    const int64_t index = places[v].index, source = places[v].source;
    if (places[v].takes_some())
      return kWhole ? value + source : gpu::inside(value, n_value, source);
    if (index >= size || x.map.strides[0] == 0) return nullptr;
    if (!kWhole) return gpu::inside<T>(x, index);
    return static_cast<const T*>(x.data) + (x.map.is_identity() ? index : x.map(index));
  };
  uint32_t missing = 0;
  if constexpr (kWhole) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const T* from = address(v);
      if (from) vectors[v] = gpu::load_aligned(from);
      missing |= (from == nullptr) << v;
    }
  } else {
    missing = gpu::load_inside(vectors, address);
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const Place<T, kWhole>& place = places[v];
    if (missing >> v & 1 || (!kWhole && place.takes_some() && !place.takes_all())) {
      Vector<T> kept[1], taken[1] = {vectors[v]};
      gpu::load<kWhole>(kept, x, size, [&](int) { return place.index; });
      if (!kWhole && place.takes_some()) {
        if (missing >> v & 1)
          gpu::load<false>(taken, value, n_value, [&](int) { return place.source; });
        kept[0].take(taken[0], place.first, place.past);
      }
      vectors[v] = kept[0];
    }
    gpu::store<kWhole>(out + place.index, vectors[v], size - place.index);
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

// In place, only the selected rows are touched. `warps` warps take each word of the selection, and
// share out the aligned vectors of the rows that are set in it.
template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads)
    update_rows_kernel(Selection selection, Divisor row_vectors, Divisor warps, const T* value,
                       int64_t n_value, T* out) {
  gpu::begin_kernel();
  const int64_t tile = warps.divide(gpu::warp_in_grid()), width = selection.cell_size.value();
  if (tile >= selection.n_tile) return;
  const uint32_t word = selection.words[tile];
  const int64_t tile_source = selection.offsets[tile] * width;
  const int64_t n_vector = popcount(word) * row_vectors.value();
  constexpr int kUpdatedVectors = kWhole ? 4 : 2;
  constexpr int kRound = kUpdatedVectors * kWarp;
  for (int64_t first = (gpu::warp_in_grid() - tile * warps.value()) * kRound; first < n_vector;
       first += warps.value() * kRound) {
    int ranks[kUpdatedVectors];
    int64_t columns[kUpdatedVectors];
    T* rows[kUpdatedVectors];
#pragma unroll
    for (int v = 0; v < kUpdatedVectors; ++v) {
      const int64_t own = first + v * kWarp + gpu::lane();
      ranks[v] = row_vectors.divide(own);
      columns[v] = (own - ranks[v] * row_vectors.value()) * Vector<T>::kSize;
      rows[v] = out + (tile * Selection::kWordCells + find_set_bit(word, ranks[v])) * width;
      if (!kWhole) columns[v] -= gpu::lead_of(rows[v]);
    }
    const auto source = [&](int v) {
      return ranks[v] < popcount(word) ? tile_source + ranks[v] * width + columns[v] : n_value;
    };
    Vector<T> vectors[kUpdatedVectors];
    gpu::load<kWhole>(vectors, value, n_value, source);
#pragma unroll
    for (int v = 0; v < kUpdatedVectors; ++v) {
      gpu::store<kWhole>(rows[v] + columns[v], vectors[v],
                         lesser(width - columns[v], n_value - source(v)),
                         -lesser<int64_t>(columns[v], 0));
    }
  }
}

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads)
    gather_rows_kernel(Selection selection, int64_t size, const T* grad, T* x_grad, T* value_grad,
                       int64_t n_value) {
  gpu::begin_kernel();
  const int64_t used = selection.total();
  Place<T, kWhole> places[kVectors];
  Vector<T> vectors[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) places[v] = {selection, size, n_value, v};
  if (x_grad) {  // These loads need not wait for the selection's.
    gpu::load<kWhole>(vectors, grad, size, [&](int v) { return places[v].index; });
  } else {
    gpu::load<kWhole>(vectors, grad, size,
                      [&](int v) { return places[v].takes_some() ? places[v].index : size; });
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const Place<T, kWhole>& place = places[v];
    gpu::store<kWhole>(value_grad + place.source, vectors[v], place.past, place.first);
    if (place.takes_all()) {
      vectors[v] = {};
    } else if (!kWhole && place.takes_some()) {
      vectors[v].take({}, place.first, place.past);
    }
    if (x_grad) gpu::store<kWhole>(x_grad + place.index, vectors[v], size - place.index);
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
    const bool whole = are_whole(x, static_cast<T*>(out), problem.size) &&
                       are_whole_rows(selection, static_cast<const T*>(value), problem.n_value);
    if (out == x.data) {
      const Divisor row_vectors(
          gpu::vectors_under_rows(static_cast<T*>(out), selection.cell_size.value()));
      // Two warps for each 32 vectors of a row are the fastest on an H100.
      const Divisor warps(ceil_div(row_vectors.value(), kWarp / 2));
      gpu::launch(device, {ceil_div(selection.n_tile * warps.value() * kWarp, kThreads), kThreads},
                  whole ? update_rows_kernel<T, true> : update_rows_kernel<T, false>, selection,
                  row_vectors, warps, value, problem.n_value, out);
    } else {
      gpu::launch(device, grid_for<T>(problem.size),
                  whole ? scatter_rows_kernel<T, true> : scatter_rows_kernel<T, false>, selection,
                  problem.size, x, value, problem.n_value, out);
    }
  });
}

void gather_rows(Gpu device, const Problem& problem, const Selection& selection, const void* grad,
                 void* x_grad, void* value_grad) {
  visit_size(problem.element_bytes, [&](auto element) {
    using T = decltype(element);
    const bool whole = gpu::misalignment(grad) == 0 &&
                       are_whole_rows(selection, static_cast<T*>(value_grad), problem.n_value);
    gpu::launch(device, grid_for<T>(greater(problem.size, problem.n_value)),
                whole ? gather_rows_kernel<T, true> : gather_rows_kernel<T, false>, selection,
                problem.size, grad, x_grad, value_grad, problem.n_value);
  });
}

}  // namespace pco::scatter
