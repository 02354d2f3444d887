// The epilogue of the kernels on quantized/tiles_gpu.cuh. Their tiles have few rows, and their
// float32 sums still lack the outer scale, so it works on single sums and rounds only once.
#pragma once

#include "gemm/schedule_gpu.cuh"

namespace pco::gemm {

struct alignas(8) ColumnTerms {
  float outer_scale, bias;
};

// A column's terms as they are stored. Only `get` waits for their loads.
template <typename T>
class StoredTerms {
 public:
  template <typename Tiled>
  __device__ StoredTerms(const Tiled& work, const Tile& tile, int column) {
    const auto from = work.source(tile, column);
    const Arrays& biases = work.epilogue.bias[from.part];
    has_outer_ = from.b.fields[formats::kOuterScales].base;
    if (has_outer_) outer_ = from.b.stored_outer_scale(tile.expert, from.row);
    if (biases.base) bias_ = biases.of<T>(tile.expert)[from.row];
  }

  __device__ ColumnTerms get() const {
    return {has_outer_ ? outer_.apply(1) : 1, static_cast<float>(bias_)};
  }

 private:
  bool has_outer_;
  formats::OuterScale outer_ = {};
  T bias_ = {};
};

template <typename T, typename Tiled>
__device__ inline ColumnTerms column_terms(const Tiled& work, const Tile& tile, int column) {
  return StoredTerms<T>(work, tile, column).get();
}

// Applies the outer scale, the bias and any activation to `sum(row, column) * factor`, and writes
// the tile's rows. `n_thread` threads share them, at least one for each column. With `kIsLoaded`,
// the kernel has fetched each column's terms earlier, so as not to wait for them here.
template <typename T, bool kIsLoaded = false, typename Tiled, typename Sum>
__device__ inline void finish_sums(const Tiled& work, const Tile& tile, float factor, int thread,
                                   int n_thread, Sum sum, const ColumnTerms* loaded = nullptr) {
  const Epilogue& epilogue = work.epilogue;
  const int n_own = work.out_columns.value();
  const int first = work.out_columns.divide_small(thread),
            step = work.out_columns.divide_small(n_thread);
  const int own = thread - first * n_own, out_column = tile.column * n_own + own;
  if (out_column >= epilogue.n_out || first >= min(step, tile.rows.count)) return;
  const auto column_of = [&](int column) {
    const ColumnTerms terms = kIsLoaded ? loaded[column] : column_terms<T>(work, tile, column);
    return [=](int row) { return sum(row, column) * factor * terms.outer_scale + terms.bias; };
  };
  T* out = epilogue.out.of<T>(0) + int64_t{tile.rows.first} * epilogue.n_out + out_column;
  if (!epilogue.gated) {
    const auto value = column_of(own);
#pragma unroll kIsLoaded ? 1 : 4
    for (int row = first; row < tile.rows.count; row += step) {
      out[int64_t{row} * epilogue.n_out] = static_cast<T>(value(row));
    }
    return;
  }
  const bool interleaved = epilogue.order == Order::kInterleaved;
  const auto gate_of = column_of(interleaved ? 2 * own : own);
  const auto up_of = column_of(interleaved ? 2 * own + 1 : own + n_own);
  T* kept = static_cast<T*>(epilogue.projections) + int64_t{tile.rows.first} * epilogue.pitch +
            (interleaved ? 2 : 1) * out_column;
  visit_activation(epilogue.activation, [&](auto kind) {
#pragma unroll 1
    for (int row = first; row < tile.rows.count; row += step) {
      const float gate = gate_of(row), up = up_of(row);
      out[int64_t{row} * epilogue.n_out] =
          static_cast<T>(activate<decltype(kind)::value>(gate, up).value);
      if (!epilogue.projections) continue;
      kept[int64_t{row} * epilogue.pitch] = static_cast<T>(gate);
      kept[int64_t{row} * epilogue.pitch + epilogue.up_offset] = static_cast<T>(up);
    }
  });
}

}  // namespace pco::gemm
