// What the GPU's three kernels share. A block multiplies a tile of rows of `a` by a few rows of the
// weights, which are the tile's columns.
#pragma once

#include "core/broadcast.h"
#include "gemm/epilogue/sums_gpu.cuh"
#include "gpu/vector.cuh"

namespace pco::gemm::quantized {

using formats::Codec;

// A product, cut into tiles of `plan.tile_m` by `tile_n`.
struct Tiled : Product {
  Plan plan;  // Without groups, it has only its `tile_m`.
  int tile_n;
  Divisor out_columns;  // Of a tile's output: half of `tile_n` if it is gated.
  Divisor group_size, block_rows;
  Divisor column_tiles, row_tiles;

  Tiled(const Product& product, const Plan& plan, int tile_n)
      : Product(product),
        plan(plan),
        tile_n(tile_n),
        out_columns(epilogue.gated ? tile_n / 2 : tile_n),
        group_size(b[0].group_size),
        block_rows(b[0].block_rows),
        column_tiles(ceil_div(epilogue.n_out, out_columns.value())),
        row_tiles(plan.tiles ? plan.max_tiles : ceil_div(m, plan.tile_m)) {}

  int64_t n_tile() const { return column_tiles.value() * row_tiles.value(); }

  // It may have no rows. Without experts, tiles that share their weights are neighbours, so that
  // all but the first find them in the L2 cache. With experts, the busy tiles come first.
  __device__ Tile tile(int index) const {
    if (!plan.tiles) {
      const int column = row_tiles.divide_small(index);
      const int first = (index - column * static_cast<int>(row_tiles.value())) * plan.tile_m;
      return {0, {first, min(m - first, plan.tile_m)}, column};
    }
    const int row_tile = column_tiles.divide_small(index), n_row_tile = *plan.n_tile;
    const RowTile own = plan.tiles[row_tile];
    return {own.expert,
            {own.rows.first, row_tile < n_row_tile ? own.rows.count : 0},
            index - row_tile * static_cast<int>(column_tiles.value())};
  }

  // The part and the row of `b` that a tile's column reads. Columns past N read the last row.
  struct Source {
    const Operand& b;
    int part, row;
  };

  __device__ Source source(const Tile& tile, int column) const {
    const auto [part, row] = weight_column(*this, tile, tile_n, column);
    return {b[part], part, min(row, n - 1)};
  }

  // From the start of an expert's scales to those of a row.
  __device__ int64_t scale_offset(ScaleType type, int row) const {
    const uint32_t block = type == ScaleType::kFloat32 ? block_rows.divide_small(row) : row;
    return uint64_t{block} * static_cast<uint32_t>(b[0].row_groups * size_of(type));
  }

  __device__ const uint8_t* scales_of(const Tile& tile, const Source& from) const {
    return from.b.scales().of<uint8_t>(tile.expert) + scale_offset(b[0].scale_type, from.row);
  }

  // A row that has no token, or lies past the tile's last, reads another one's input.
  template <typename T>
  __device__ const T* input(const Tile& tile, int i) const {
    const int row = tile.rows.first + min(i, tile.rows.count - 1);
    return a_data<T>() + int64_t{sources ? max(token_of(row), 0) : row} * k;
  }
};

}  // namespace pco::gemm::quantized
