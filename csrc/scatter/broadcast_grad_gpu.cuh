// Vectors of the output's gradient, split by the selection: what x kept is summed, and the rest
// goes to the gradient of `value`.
#pragma once

#include "gpu/vector_access.cuh"
#include "gpu/warp.cuh"
#include "scatter/selection.h"

namespace pco::scatter {

// For a selection by elements: its 32 bits from element `index` on.
__device__ inline uint32_t selected_bits(const Selection& selection, uint64_t index) {
  const uint64_t word = index / Selection::kWordCells;
  const uint64_t next = min<uint64_t>(word + 1, (selection.n_cell - 1) / Selection::kWordCells);
  return __funnelshift_r(selection.words[word], selection.words[next],
                         index % Selection::kWordCells);
}

// For a selection by elements: how many are selected before `index`. All lanes of a warp call it
// with the same index.
__device__ inline int64_t selected_before(const Selection& selection, uint64_t index) {
  constexpr int kWord = Selection::kWordCells;
  const uint64_t tile = index / Selection::kElementTileCells;
  const int cells = static_cast<int>(index % Selection::kElementTileCells) - gpu::lane() * kWord;
  const uint32_t word = selection.words[tile * Selection::kElementTileWords + gpu::lane()];
  const int own = popcount(cells >= kWord ? word : word & low_bits(max(cells, 0)));
  return selection.offsets[tile] + gpu::warp_sum(own);
}

// Each vector comes with its index, and a bit for each of its elements that is still to be summed.
template <typename T, bool kAligned, int kCount>
struct Terms {
  static constexpr int kWidth = gpu::Vector<T>::kSize;
  int64_t indices[kCount];
  uint32_t bits[kCount];
  gpu::Vector<T> vectors[kCount];

  // For a selection by rows. Writes the selected vectors to `value_grad`.
  __device__ void split_rows(const Selection& selection, const T* grad, int64_t size, T* value_grad,
                             int64_t n_value) {
    gpu::load<kAligned>(vectors, grad, size, [&](int j) { return indices[j]; });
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

  // For a selection by elements. If `stage` is null, the selected elements are only left out of the
  // sum. Otherwise the warp's vectors must be contiguous, and it also writes those elements to
  // `value_grad`, after compacting them in `stage`, which is shared memory.
  __device__ void split_elements(const Selection& selection, const T* grad, int64_t size,
                                 int64_t cutoff, T* stage, T* value_grad) {
    uint32_t selected[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) selected[j] = selected_bits(selection, indices[j]);
    gpu::load<kAligned>(vectors, grad, size, [&](int j) { return indices[j]; });
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (cutoff < size) selected[j] &= low_bits(clamp<int64_t>(cutoff - indices[j], 0, kWidth));
      const uint32_t taken = bits[j] & selected[j];
      bits[j] ^= taken;
      if (!stage || gpu::ballot(taken != 0) == 0) continue;
      compact(vectors[j], taken, stage,
              value_grad + selected_before(selection, gpu::shuffle(indices[j], 0)));
    }
  }

  __device__ void add_to(Accumulator<T> (&sums)[kWidth]) const {
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (bits[j] >> i & 1) sums[i] += static_cast<Accumulator<T>>(vectors[j].get(i));
      }
    }
  }

 private:
  __device__ static void compact(const gpu::Vector<T>& vector, uint32_t taken, T* stage, T* to) {
    const int inclusive = gpu::warp_inclusive_sum(popcount(taken));
    T* next = stage + inclusive - popcount(taken);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (taken >> i & 1) *next++ = vector.get(i);
    }
    gpu::sync_warp();
    const int count = gpu::shuffle(inclusive, gpu::kWarp - 1);
#pragma unroll
    for (int i = 0; i < kWidth * gpu::kWarp; i += gpu::kWarp) {
      if (i + gpu::lane() < count) to[i + gpu::lane()] = stage[i + gpu::lane()];
    }
    gpu::sync_warp();
  }
};

}  // namespace pco::scatter
