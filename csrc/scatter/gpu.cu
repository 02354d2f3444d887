// Pass 2 of masked_scatter and of its gradient. Every access to device memory is a 16-byte vector,
// but for the two ends of a run of `value`, and memory bandwidth is the limit.
//
// By elements, a warp takes 2 KiB of the output. Its run of `value` passes through shared memory,
// where the lanes pick from it at the ranks of their mask bits. By rows, each vector is a copy from
// x or from `value`. Neither reads x where all of a vector is selected.
//
// `kWhole` kernels serve arrays of whole, aligned vectors, and the others any array.
#include "common/vector.cuh"
#include "common/warp.cuh"
#include "scatter/kernels.h"

namespace pco::scatter {
namespace {

using gpu::kWarp;
using gpu::Vector;

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarp;
// Vectors a thread, the fastest on an H200.
constexpr int kChunkVectors = 4;
constexpr int kRowVectors = 2;
// In place, most blocks find no selected row, and starting them is what costs.
constexpr int kInPlaceRounds = 8;

// A warp's part of a tile, with the mask bits and ranks of this lane's vectors.
template <typename T>
struct Chunk {
  static constexpr int kWidth = Vector<T>::kSize;
  static constexpr int kSize = lesser(kChunkVectors * kWarp * kWidth, Selection::kElementTileCells);
  static constexpr int kVectors = kSize / (kWarp * kWidth);
  // The run of `value` starts anywhere in a vector, and so may touch one more.
  static constexpr int kStageVectors = kVectors * kWarp + 1;
  static constexpr uint32_t kAll = low_bits(kWidth);

  int64_t begin;
  int64_t source;  // Where the chunk's run starts in `value`,
  int count;       // and its length.
  uint32_t bits[kVectors];
  int ranks[kVectors];

  __device__ static int64_t first_of_warp() { return gpu::warp_in_grid() * kSize; }

  __device__ Chunk(const Selection& selection, int64_t n_value) : begin(first_of_warp()) {
    constexpr int kWord = Selection::kWordCells;
    const int64_t tile = static_cast<uint64_t>(begin) / Selection::kElementTileCells;
    const int start = static_cast<uint64_t>(begin) % Selection::kElementTileCells;
    uint32_t word = selection.words[tile * Selection::kElementTileWords + gpu::lane()];
    const int64_t tile_source = selection.offsets[tile];
    int through = gpu::warp_inclusive_sum(popcount(word));
    int before = through - popcount(word);
    if (tile_source + through > n_value) {
      // `value` runs out: drop the bits that it does not reach, from the top.
      const int reach = greater<int64_t>(n_value - tile_source, 0);
      before = lesser(before, reach);
      for (through = before + popcount(word); through > reach; --through) {
        word &= ~(0x80000000u >> __clz(word));
      }
    }
    const int skipped = gpu::shuffle(before, start / kWord);
    source = tile_source + skipped;
    count = gpu::shuffle(through, (start + kSize) / kWord - 1) - skipped;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int cell = start + (v * kWarp + gpu::lane()) * kWidth;
      const uint32_t own_word = gpu::shuffle(word, cell / kWord);
      bits[v] = own_word >> cell % kWord & kAll;
      ranks[v] = gpu::shuffle(before, cell / kWord) - skipped +
                 popcount(own_word & low_bits(cell % kWord));
    }
  }

  __device__ static int64_t index(int v) {
    return first_of_warp() + (v * kWarp + gpu::lane()) * kWidth;
  }
};

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads)
    scatter_elements_kernel(Selection selection, Broadcast x, const T* value, int64_t n_value,
                            T* out) {
  gpu::begin_kernel();
  using Part = Chunk<T>;
  __shared__ Vector<T> stages[kWarps][Part::kStageVectors];
  const int64_t size = selection.n_cell;
  if (Part::first_of_warp() >= size) return;
  const Part chunk(selection, n_value);
  const bool in_place = out == x.data;
  if (in_place && chunk.count == 0) return;
  const auto is_written = [&](int v) {
    return in_place ? chunk.bits[v] != 0 : chunk.index(v) < size;
  };

  Vector<T> vectors[Part::kVectors] = {};
#pragma unroll
  for (int v = 0; v < Part::kVectors; ++v) {
    if (is_written(v) && chunk.bits[v] != Part::kAll) {
      vectors[v] = gpu::load<kWhole, T>(x, size, chunk.index(v));
    }
  }

  Vector<T>* stage = stages[gpu::warp_in_block()];
  const int lead = gpu::misalignment(value + chunk.source) / sizeof(T);
  const int n_staged = chunk.count > 0 ? ceil_div(lead + chunk.count, Part::kWidth) : 0;
  const int64_t first = chunk.source - lead;
  if (first >= 0 && first + n_staged * Part::kWidth <= n_value) {
    Vector<T> run[Part::kVectors + 1];
#pragma unroll
    for (int v = 0; v <= Part::kVectors; ++v) {
      const int slot = v * kWarp + gpu::lane();
      if (slot < n_staged) run[v] = gpu::load_aligned(value + first + slot * Part::kWidth);
    }
#pragma unroll
    for (int v = 0; v <= Part::kVectors; ++v) {
      const int slot = v * kWarp + gpu::lane();
      if (slot < n_staged) stage[slot] = run[v];
    }
  } else {
    for (int i = gpu::lane(); i < chunk.count; i += kWarp) {
      reinterpret_cast<T*>(stage)[lead + i] = value[chunk.source + i];
    }
  }
  gpu::sync_warp();

#pragma unroll
  for (int v = 0; v < Part::kVectors; ++v) {
    const T* next = reinterpret_cast<const T*>(stage) + lead + chunk.ranks[v];
#pragma unroll
    for (int i = 0; i < Part::kWidth; ++i) {
      if (chunk.bits[v] >> i & 1) vectors[v].set(i, *next++);
    }
    if (is_written(v)) gpu::store<kWhole>(out, size, chunk.index(v), vectors[v]);
  }
}

// Zeroes the gradient of the values that nothing took. The whole grid shares the work.
template <typename T>
__device__ inline void zero_surplus(int64_t used, T* value_grad, int64_t n_value) {
  constexpr int kWidth = Vector<T>::kSize;
  if (used >= n_value) return;
  const int64_t aligned = lesser(ceil_div(used, kWidth) * kWidth, n_value);
  const int64_t thread = gpu::thread_in_grid();
  if (used + thread < aligned) value_grad[used + thread] = 0;
  const int64_t stride = int64_t{gridDim.x} * kThreads * kWidth;
  for (int64_t i = aligned + thread * kWidth; i < n_value; i += stride) {
    gpu::store<false>(value_grad, n_value, i, Vector<T>{});
  }
}

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads)
    gather_elements_kernel(Selection selection, const T* grad, T* x_grad, T* value_grad,
                           int64_t n_value) {
  gpu::begin_kernel();
  using Part = Chunk<T>;
  __shared__ Vector<T> stages[kWarps][Part::kStageVectors];
  const int64_t size = selection.n_cell, used = selection.total();
  if (Part::first_of_warp() < size) {
    Vector<T> vectors[Part::kVectors] = {};
#pragma unroll
    for (int v = 0; v < Part::kVectors; ++v) {
      if (Part::index(v) < size) vectors[v] = gpu::load<kWhole>(grad, size, Part::index(v));
    }
    const Part chunk(selection, n_value);

    Vector<T>* stage = stages[gpu::warp_in_block()];
    T* staged = reinterpret_cast<T*>(stage);
    const int lead = static_cast<uint64_t>(chunk.source) % Part::kWidth;
#pragma unroll
    for (int v = 0; v < Part::kVectors; ++v) {
      T* next = staged + lead + chunk.ranks[v];
#pragma unroll
      for (int i = 0; i < Part::kWidth; ++i) {
        if (chunk.bits[v] >> i & 1) {
          *next++ = vectors[v].get(i);
          vectors[v].set(i, 0);
        }
      }
      if (x_grad && chunk.index(v) < size) {
        gpu::store<kWhole>(x_grad, size, chunk.index(v), vectors[v]);
      }
    }
    gpu::sync_warp();

    // The vectors at the run's ends are shared with other warps, and are written by elements.
    T* to = value_grad + (chunk.source - lead);
    const int end = lead + chunk.count, first_whole = lead > 0, past_whole = end / Part::kWidth;
#pragma unroll
    for (int v = 0; v < Part::kVectors; ++v) {
      const int slot = v * kWarp + gpu::lane();
      if (slot >= first_whole && slot < past_whole) {
        gpu::store_aligned(to + slot * Part::kWidth, stage[slot]);
      }
    }
    const bool is_head = gpu::lane() < Part::kWidth;
    const int i =
        is_head ? gpu::lane()
                : greater(past_whole, first_whole) * Part::kWidth + gpu::lane() - Part::kWidth;
    if (i >= lead && i < end && (!is_head || lead > 0)) to[i] = staged[i];
  }
  zero_surplus(used, value_grad, n_value);
}

// A vector of the output under a selection by rows.
template <typename T>
struct RowVector {
  int64_t index;
  int64_t source;  // Its index in `value`, or -1 if it takes nothing from there.

  RowVector() = default;
  __device__ RowVector(const Selection& selection, int64_t size, int64_t n_value, int64_t part,
                       int v)
      : index(((part * kRowVectors + v) * kThreads + threadIdx.x) * Vector<T>::kSize), source(-1) {
    const int64_t row = lesser(selection.cell_size.divide(index), selection.n_cell - 1);
    const int64_t row_source = selection.row_source(row);
    const int64_t own = row_source + (index - row * selection.cell_size.value());
    if (index < size && row_source >= 0 && own < n_value) source = own;
  }
};

template <typename T, bool kWhole>
__device__ inline void scatter_row_vectors(const Selection& selection, int64_t part, int64_t size,
                                           const Broadcast& x, const T* value, int64_t n_value,
                                           T* out) {
  RowVector<T> places[kRowVectors] = {};
  Vector<T> vectors[kRowVectors];
  const auto is_written = [&](int v) {
    return out == x.data ? places[v].source >= 0 : places[v].index < size;
  };
#pragma unroll
  for (int v = 0; v < kRowVectors; ++v) places[v] = {selection, size, n_value, part, v};
#pragma unroll
  for (int v = 0; v < kRowVectors; ++v) {
    if (!is_written(v)) continue;
    const int64_t index = places[v].index, source = places[v].source;
    const T* x_data = static_cast<const T*>(x.data);
    if (kWhole) {
      vectors[v] = gpu::load_aligned(source < 0 ? x_data + index : value + source);
    } else if (source < 0) {
      vectors[v] = gpu::load<false, T>(x, size, index);
    } else if (source + Vector<T>::kSize <= n_value) {
      vectors[v] = gpu::load<false>(value, n_value, source);
    } else {
      vectors[v] = gpu::assemble<T>([&](int i) {
        return source + i < n_value ? value[source + i] : x_data[x.map(index + i)];
      });
    }
  }
#pragma unroll
  for (int v = 0; v < kRowVectors; ++v) {
    if (is_written(v)) gpu::store<kWhole>(out, size, places[v].index, vectors[v]);
  }
}

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads)
    scatter_rows_kernel(Selection selection, int rounds, int64_t size, Broadcast x, const T* value,
                        int64_t n_value, T* out) {
  gpu::begin_kernel();
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const int64_t part = int64_t{blockIdx.x} * rounds + round;
    scatter_row_vectors<T, kWhole>(selection, part, size, x, value, n_value, out);
  }
}

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads)
    gather_rows_kernel(Selection selection, int64_t size, const T* grad, T* x_grad, T* value_grad,
                       int64_t n_value) {
  gpu::begin_kernel();
  const int64_t used = selection.total();
  RowVector<T> places[kRowVectors];
  Vector<T> vectors[kRowVectors];
#pragma unroll
  for (int v = 0; v < kRowVectors; ++v) {
    places[v] = {selection, size, n_value, blockIdx.x, v};
    if (places[v].index < size) vectors[v] = gpu::load<kWhole>(grad, size, places[v].index);
  }
#pragma unroll
  for (int v = 0; v < kRowVectors; ++v) {
    const int64_t index = places[v].index, source = places[v].source;
    if (source >= 0) {
      gpu::store<kWhole>(value_grad, n_value, source, vectors[v]);
#pragma unroll
      for (int i = 0; i < Vector<T>::kSize; ++i) {
        if (kWhole || source + i < n_value) vectors[v].set(i, 0);
      }
    }
    if (x_grad && index < size) gpu::store_aligned(x_grad + index, vectors[v]);
  }
  zero_surplus(used, value_grad, n_value);
}

template <typename T>
gpu::Grid grid_for(const Selection& selection, int64_t size) {
  const int row_block = kThreads * kRowVectors * Vector<T>::kSize;
  return {ceil_div(size, selection.by_rows() ? row_block : kWarps * Chunk<T>::kSize), kThreads};
}

}  // namespace

void scatter(Gpu device, const Problem& problem, const Selection& selection, const Broadcast& x,
             const void* value_bytes, void* out_bytes) {
  visit_size(problem.element_bytes, [&](auto element) {
    using T = decltype(element);
    const T* value = static_cast<const T*>(value_bytes);
    T* out = static_cast<T*>(out_bytes);
    const gpu::Grid grid = grid_for<T>(selection, problem.size);
    const bool whole =
        x.map.is_identity() && gpu::is_whole(out, problem.size) && gpu::misalignment(x.data) == 0;
    if (selection.by_rows()) {
      const auto kernel = whole && gpu::is_whole(value, problem.n_value)
                              ? scatter_rows_kernel<T, true>
                              : scatter_rows_kernel<T, false>;
      const int rounds = out == x.data ? kInPlaceRounds : 1;
      gpu::launch(device, {ceil_div(grid.blocks, rounds), kThreads}, kernel, selection, rounds,
                  problem.size, x, value, problem.n_value, out);
    } else {
      const auto kernel =
          whole ? scatter_elements_kernel<T, true> : scatter_elements_kernel<T, false>;
      gpu::launch(device, grid, kernel, selection, x, value, problem.n_value, out);
    }
  });
}

void gather(Gpu device, const Problem& problem, const Selection& selection, const void* grad_bytes,
            void* x_grad_bytes, void* value_grad_bytes) {
  visit_size(problem.element_bytes, [&](auto element) {
    using T = decltype(element);
    const T* grad = static_cast<const T*>(grad_bytes);
    T* x_grad = static_cast<T*>(x_grad_bytes);
    T* value_grad = static_cast<T*>(value_grad_bytes);
    const gpu::Grid grid = grid_for<T>(selection, greater(problem.size, problem.n_value));
    const bool whole = gpu::is_whole(grad, problem.size);
    if (selection.by_rows()) {
      const auto kernel = whole && gpu::is_whole(value_grad, problem.n_value)
                              ? gather_rows_kernel<T, true>
                              : gather_rows_kernel<T, false>;
      gpu::launch(device, grid, kernel, selection, problem.size, grad, x_grad, value_grad,
                  problem.n_value);
    } else {
      const auto kernel =
          whole ? gather_elements_kernel<T, true> : gather_elements_kernel<T, false>;
      gpu::launch(device, grid, kernel, selection, grad, x_grad, value_grad, problem.n_value);
    }
  });
}

}  // namespace pco::scatter
