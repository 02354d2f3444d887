// Vectors of the output's gradient, split by the selection: what x kept is summed, and the rest
// goes to the gradient of `value`.
#pragma once

#include "common/vector_access.cuh"
#include "common/warp.cuh"
#include "scatter/selection.h"

namespace pco::scatter {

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

// The number of selected elements before `index`, which is the same in every lane.
__device__ inline int64_t selected_before(const Selection& selection, uint64_t index) {
  constexpr int kWord = Selection::kWordCells;
  if (selection.by_rows()) {
    const uint64_t row = selection.cell_size.divide(index), width = selection.cell_size.value();
    return selection.rows_before(row) * width + (selection.is_set(row) ? index - row * width : 0);
  }
  const uint64_t tile = index / Selection::kElementTileCells;
  const int cells = static_cast<int>(index % Selection::kElementTileCells) - gpu::lane() * kWord;
  const uint32_t word = selection.words[tile * Selection::kElementTileWords + gpu::lane()];
  const int own = popcount(cells >= kWord ? word : word & low_bits(greater(cells, 0)));
  return selection.offsets[tile] + gpu::warp_sum(own);
}

// Each vector comes with its index, and a bit for each of its elements that is still to be summed.
template <typename T, bool kWhole, int kCount>
struct Terms {
  static constexpr int kWidth = gpu::Vector<T>::kSize;
  int64_t indices[kCount];
  uint32_t bits[kCount];
  gpu::Vector<T> vectors[kCount];

  // For a selection of rows that consist of whole vectors.
  __device__ void split_rows(const Selection& selection, const T* grad, int64_t size, T* value_grad,
                             int64_t n_value) {
    gpu::load<kWhole>(vectors, grad, size, [&](int j) { return indices[j]; });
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

  // For any selection. With a `stage` for a warp's vectors, which must then follow each other, it
  // packs the selected elements there and writes them. Without one it only drops them.
  __device__ void split(const Selection& selection, const T* grad, int64_t size, int64_t cutoff,
                        T* stage, T* value_grad) {
    uint32_t selected[kCount];
    if (selection.by_rows()) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) selected[j] = selected_bits<true>(selection, indices[j]);
    } else {
#pragma unroll
      for (int j = 0; j < kCount; ++j) selected[j] = selected_bits<false>(selection, indices[j]);
    }
    gpu::load<kWhole>(vectors, grad, size, [&](int j) { return indices[j]; });
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (cutoff < size) selected[j] &= low_bits(clamp<int64_t>(cutoff - indices[j], 0, kWidth));
      const uint32_t taken = bits[j] & selected[j];
      bits[j] ^= taken;
      if (!stage || gpu::ballot(taken != 0) == 0) continue;
      pack(vectors[j], taken, stage,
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
  __device__ static void pack(const gpu::Vector<T>& vector, uint32_t taken, T* stage, T* to) {
    const int through = gpu::warp_inclusive_sum(popcount(taken));
    T* next = stage + through - popcount(taken);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (taken >> i & 1) *next++ = vector.get(i);
    }
    gpu::sync_warp();
    const int count = gpu::shuffle(through, gpu::kWarp - 1);
#pragma unroll
    for (int i = 0; i < kWidth * gpu::kWarp; i += gpu::kWarp) {
      if (i + gpu::lane() < count) to[i + gpu::lane()] = stage[i + gpu::lane()];
    }
    gpu::sync_warp();
  }
};

}  // namespace pco::scatter
