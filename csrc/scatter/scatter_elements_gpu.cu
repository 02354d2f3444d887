// Pass 2 for a mask of single elements. A warp takes a chunk of 2 KiB of the output. The values
// that the chunk needs are contiguous, and pass through shared memory, where each lane finds its
// own by the ranks of its mask bits. So global memory sees 16-byte accesses, and its bandwidth is
// the limit.
#include "gpu/warp.cuh"
#include "scatter/scatter_gpu.cuh"

namespace pco::scatter {
namespace {

using gpu::kWarp;
using gpu::Vector;

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarp;
// Vectors for each thread. Tuned on an H200.
constexpr int kChunkVectors = 4;

// A warp's part of a tile, with the mask bits and ranks of this lane's vectors.
template <typename T>
struct Chunk {
  static constexpr int kWidth = Vector<T>::kSize;
  static constexpr int kSize = min(kChunkVectors * kWarp * kWidth, Selection::kElementTileCells);
  static constexpr int kVectors = kSize / (kWarp * kWidth);
  // The chunk's values start anywhere in an aligned vector, and so may touch one more.
  static constexpr int kStageVectors = kVectors * kWarp + 1;
  static constexpr uint32_t kAll = low_bits(kWidth);

  int64_t source;  // The index of the chunk's first element of `value`.
  int count;       // The number of its selected elements.
  uint32_t bits[kVectors];
  int ranks[kVectors];

  __device__ static int64_t first_of_warp() { return gpu::warp_in_grid() * kSize; }

  __device__ Chunk(const Selection& selection, int64_t n_value) {
    constexpr int kWord = Selection::kWordCells;
    const uint64_t begin = first_of_warp();
    const int64_t tile = begin / Selection::kElementTileCells;
    const int start = begin % Selection::kElementTileCells;
    uint32_t word = selection.words[tile * Selection::kElementTileWords + gpu::lane()];
    const int64_t tile_source = selection.offsets[tile];
    int inclusive = gpu::warp_inclusive_sum(popcount(word));
    int exclusive = inclusive - popcount(word);
    if (tile_source + inclusive > n_value) {
      // `value` runs out: drop the bits that get no value, from the top.
      const int available = max<int64_t>(n_value - tile_source, 0);
      exclusive = min(exclusive, available);
      for (inclusive = exclusive + popcount(word); inclusive > available; --inclusive) {
        word &= ~(0x80000000u >> __clz(word));
      }
    }
    const int skipped = gpu::shuffle(exclusive, start / kWord);
    source = tile_source + skipped;
    count = gpu::shuffle(inclusive, (start + kSize) / kWord - 1) - skipped;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int cell = start + (v * kWarp + gpu::lane()) * kWidth;
      const uint32_t own_word = gpu::shuffle(word, cell / kWord);
      bits[v] = own_word >> cell % kWord & kAll;
      ranks[v] = gpu::shuffle(exclusive, cell / kWord) - skipped +
                 popcount(own_word & low_bits(cell % kWord));
    }
  }

  __device__ static int64_t index(int v) {
    return first_of_warp() + (v * kWarp + gpu::lane()) * kWidth;
  }
};

// A warp's copy of up to `kMax` vectors a lane into shared memory. Other loads can be issued
// between `start` and `finish`. From Ampere on it uses cp.async, which needs no registers.
template <typename T, int kMax>
struct Staging {
  Vector<T>* to;
  int count;
  Vector<T> held[kMax];

  __device__ void start(const T* from) {
#pragma unroll
    for (int v = 0; v < kMax; ++v) {
      const int slot = v * kWarp + gpu::lane();
      if (slot >= count) break;
#if PCO_PTX >= 800
      const uint32_t shared = __cvta_generic_to_shared(to + slot);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared),
                   "l"(from + slot * Vector<T>::kSize)
                   : "memory");
#else
      held[v] = gpu::load_aligned(from + slot * Vector<T>::kSize);
#endif
    }
  }

  __device__ void finish() const {
#if PCO_PTX >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#else
#pragma unroll
    for (int v = 0; v < kMax; ++v) {
      if (v * kWarp + gpu::lane() < count) to[v * kWarp + gpu::lane()] = held[v];
    }
#endif
    gpu::sync_warp();
  }
};

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    scatter_elements_kernel(Selection selection, Broadcast x, const T* value, int64_t n_value,
                            T* out) {
  gpu::wait_for_previous_kernel();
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

  Vector<T>* stage = stages[gpu::warp_in_block()];
  // Shared memory mirrors the alignment of `value`, so the first value lies `skew` elements in.
  const int skew = gpu::misalignment(value + chunk.source) / sizeof(T);
  const int n_staged = chunk.count > 0 ? ceil_div(skew + chunk.count, Part::kWidth) : 0;
  const int64_t first = chunk.source - skew;
  const bool is_inside = first >= 0 && first + n_staged * Part::kWidth <= n_value;
  Staging<T, Part::kVectors + 1> staging{stage, is_inside ? n_staged : 0};
  staging.start(value + first);
  if (!is_inside) {
    for (int i = gpu::lane(); i < chunk.count; i += kWarp) {
      reinterpret_cast<T*>(stage)[skew + i] = value[chunk.source + i];
    }
  }
  Vector<T> vectors[Part::kVectors];
  gpu::load<kAligned>(vectors, x, size, [&](int v) {
    return is_written(v) && chunk.bits[v] != Part::kAll ? chunk.index(v) : size;
  });
  staging.finish();

#pragma unroll
  for (int v = 0; v < Part::kVectors; ++v) {
    const T* next = reinterpret_cast<const T*>(stage) + skew + chunk.ranks[v];
#pragma unroll
    for (int i = 0; i < Part::kWidth; ++i) {
      if (chunk.bits[v] >> i & 1) vectors[v].set(i, *next++);
    }
    gpu::store<kAligned>(out + chunk.index(v), vectors[v],
                         is_written(v) ? size - chunk.index(v) : 0);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    gather_elements_kernel(Selection selection, const T* grad, T* x_grad, T* value_grad,
                           int64_t n_value) {
  gpu::wait_for_previous_kernel();
  using Part = Chunk<T>;
  __shared__ Vector<T> stages[kWarps][Part::kStageVectors];
  const int64_t size = selection.n_cell, used = selection.total();
  if (Part::first_of_warp() < size) {
    Vector<T> vectors[Part::kVectors];
    gpu::load<false>(vectors, grad, size, [](int v) { return Part::index(v); });
    const Part chunk(selection, n_value);

    Vector<T>* stage = stages[gpu::warp_in_block()];
    T* staged = reinterpret_cast<T*>(stage);
    const int skew = static_cast<uint64_t>(chunk.source) % Part::kWidth;
#pragma unroll
    for (int v = 0; v < Part::kVectors; ++v) {
      T* next = staged + skew + chunk.ranks[v];
#pragma unroll
      for (int i = 0; i < Part::kWidth; ++i) {
        if (chunk.bits[v] >> i & 1) {
          *next++ = vectors[v].get(i);
          vectors[v].set(i, 0);
        }
      }
      if (x_grad) gpu::store<false>(x_grad + chunk.index(v), vectors[v], size - chunk.index(v));
    }
    gpu::sync_warp();

    // The first and last vectors are shared with other warps, so those are written by elements.
    T* to = value_grad + (chunk.source - skew);
    const int end = skew + chunk.count, first_full = skew > 0, end_full = end / Part::kWidth;
#pragma unroll
    for (int v = 0; v < Part::kVectors; ++v) {
      const int slot = v * kWarp + gpu::lane();
      if (slot >= first_full && slot < end_full) {
        gpu::store_aligned(to + slot * Part::kWidth, stage[slot]);
      }
    }
    const bool is_head = gpu::lane() < Part::kWidth;
    const int i = is_head ? gpu::lane()
                          : max(end_full, first_full) * Part::kWidth + gpu::lane() - Part::kWidth;
    if (i >= skew && i < end && (!is_head || skew > 0)) to[i] = staged[i];
  }
  zero_surplus(used, value_grad, n_value);
}

template <typename T>
gpu::Grid grid_for(int64_t size) {
  return {ceil_div(size, kWarps * Chunk<T>::kSize), kThreads};
}

}  // namespace

void scatter(Gpu device, const Problem& problem, const Selection& selection, const Broadcast& x,
             const void* value, void* out) {
  if (selection.by_rows()) return scatter_rows(device, problem, selection, x, value, out);
  visit_size(problem.element_bytes, [&](auto element) {
    using T = decltype(element);
    const bool aligned = gpu::is_vector_aligned<T>(x);
    gpu::launch(device, grid_for<T>(problem.size),
                aligned ? scatter_elements_kernel<T, true> : scatter_elements_kernel<T, false>,
                selection, x, value, problem.n_value, out);
  });
}

void gather(Gpu device, const Problem& problem, const Selection& selection, const void* grad,
            void* x_grad, void* value_grad) {
  if (selection.by_rows()) return gather_rows(device, problem, selection, grad, x_grad, value_grad);
  visit_size(problem.element_bytes, [&](auto element) {
    using T = decltype(element);
    gpu::launch(device, grid_for<T>(max(problem.size, problem.n_value)), gather_elements_kernel<T>,
                selection, grad, x_grad, value_grad, problem.n_value);
  });
}

}  // namespace pco::scatter
