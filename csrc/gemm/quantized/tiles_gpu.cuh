// What the GPU's three kernels share. A block multiplies a tile of rows of `a` by a few rows of the
// weights, which are the tile's columns.
#pragma once

#include "core/broadcast.h"
#include "gemm/schedule_gpu.cuh"
#include "gpu/vector.cuh"
#include "quantization/product.h"

namespace pco::quantization {

using gemm::Tile;

// On tensor cores, the scales of this many columns are fetched at once: one, or NVFP4's two.
constexpr int kScaledColumns = 2 * kRun;

void multiply_fma(Gpu, const GpuProduct&);
void multiply_mma(Gpu, const GpuProduct&);
void multiply_sm90(Gpu, GpuProduct);

// A product, cut into tiles of `plan.tile_rows` by `columns`.
struct Tiled : GpuProduct {
  int columns;
  Divisor out_columns;  // Half as many if they are gated.
  Divisor group_size, block_rows;
  Divisor column_tiles, row_tiles;

  Tiled(const GpuProduct& product, int columns)
      : GpuProduct(product),
        columns(columns),
        out_columns(epilogue.gated ? columns / 2 : columns),
        group_size(weights[0].group_size),
        block_rows(weights[0].block_rows),
        column_tiles(ceil_div(epilogue.width, out_columns.value())),
        row_tiles(plan.tiles ? plan.max_tiles : ceil_div(epilogue.n_row, plan.tile_rows)) {}

  int64_t n_tile() const { return column_tiles.value() * row_tiles.value(); }

  // It may have no rows. Without experts, tiles that share their weights are neighbours, so that
  // all but the first find them in the L2 cache. With experts, the busy tiles come first.
  __device__ Tile tile(int index) const {
    if (!plan.tiles) {
      const int column = row_tiles.divide_small(index);
      const int first = (index - column * static_cast<int>(row_tiles.value())) * plan.tile_rows;
      return {0, {first, min(static_cast<int>(epilogue.n_row) - first, plan.tile_rows)}, column};
    }
    const int row_tile = column_tiles.divide_small(index), n_row_tile = *plan.n_tile;
    const gemm::RowTile own = plan.tiles[row_tile];
    return {own.expert,
            {own.rows.first, row_tile < n_row_tile ? own.rows.count : 0},
            index - row_tile * static_cast<int>(column_tiles.value())};
  }

  // Which row of which weights a tile's column is. Past the edge, it is the last.
  struct Source {
    const Weights& weights;
    int part, row;
  };

  __device__ Source source(const Tile& tile, int column) const {
    const auto [part, row] = gemm::weight_column(*this, tile, columns, column);
    return {weights[part], part, min(row, weights[0].n_row - 1)};
  }

  // From the start of an expert's scales to those of a row.
  __device__ int64_t scale_offset(ScaleType type, int row) const {
    const uint32_t block = type == ScaleType::kFloat32 ? block_rows.divide_small(row) : row;
    return uint64_t{block} * static_cast<uint32_t>(weights[0].row_groups * size_of(type));
  }

  __device__ const uint8_t* scales_of(const Tile& tile, const Source& from) const {
    return from.weights.scales.of<uint8_t>(tile.expert) +
           scale_offset(weights[0].scale_type, from.row);
  }

  // A row that has no token, or lies past the tile's last, reads another one's input.
  template <typename T>
  __device__ const T* input(const Tile& tile, int i) const {
    const int row = tile.rows.first + min(i, tile.rows.count - 1);
    return static_cast<const T*>(a) + int64_t{sources ? max(token_of(row), 0) : row} * depth;
  }

  // Applies the outer scale, the bias and any activation to `sum(row, column) * factor`, and writes
  // the tile's rows. `n_thread` threads share them, at least one for each column.
  template <typename T, typename Sum>
  __device__ void finish(const Tile& tile, float factor, int thread, int n_thread, Sum sum) const {
    const int n_out = out_columns.value();
    const int first = out_columns.divide_small(thread), step = out_columns.divide_small(n_thread);
    const int own = thread - first * n_out, out_column = tile.column * n_out + own;
    if (out_column >= epilogue.width || first >= min(step, tile.rows.count)) return;
    const auto column_of = [&](int column) {
      const Source from = source(tile, column);
      const gemm::Matrices& biases = epilogue.bias[from.part];
      const float scale = from.weights.outer_scale(tile.expert, from.row);
      const float bias = biases.base ? static_cast<float>(biases.of<T>(tile.expert)[from.row]) : 0;
      return [=](int row) { return sum(row, column) * factor * scale + bias; };
    };
    T* out = epilogue.out.of<T>(0) + int64_t{tile.rows.first} * epilogue.width + out_column;
    if (!epilogue.gated) {
      const auto value = column_of(own);
#pragma unroll 4
      for (int row = first; row < tile.rows.count; row += step) {
        out[int64_t{row} * epilogue.width] = static_cast<T>(value(row));
      }
      return;
    }
    const bool interleaved = epilogue.order == gemm::Order::kInterleaved;
    const auto gate_of = column_of(interleaved ? 2 * own : own);
    const auto up_of = column_of(interleaved ? 2 * own + 1 : own + n_out);
    T* kept = static_cast<T*>(epilogue.projections) + int64_t{tile.rows.first} * epilogue.pitch +
              (interleaved ? 2 : 1) * out_column;
    gemm::visit_activation(epilogue.activation, [&](auto kind) {
      for (int row = first; row < tile.rows.count; row += step) {
        const float gate = gate_of(row), up = up_of(row);
        out[int64_t{row} * epilogue.width] =
            static_cast<T>(gemm::activate<decltype(kind)::value>(gate, up).value);
        if (!epilogue.projections) continue;
        kept[int64_t{row} * epilogue.pitch] = static_cast<T>(gate);
        kept[int64_t{row} * epilogue.pitch + epilogue.up_offset] = static_cast<T>(up);
      }
    });
  }
};

}  // namespace pco::quantization
