// What the GPU's kernels for a `b` of [N, K] share. A block multiplies a tile of rows of `a` by a
// few rows of the weights, which are the tile's columns.
#pragma once

#include "core/broadcast.h"
#include "gemm/epilogue/sums_gpu.cuh"
#include "gpu/vector.cuh"

namespace pco::gemm::quantized {

using formats::Codec;

// Where a row's scales start, and its zero points if it has any.
struct RowScales {
  const uint8_t *scales, *zeros;
};

// A product, cut into tiles of `plan.tile_m` by `tile_n`.
struct Tiled : Product {
  Plan plan;  // Without groups, it has only its `tile_m`.
  int tile_n;
  Divisor out_columns;  // Of a tile's output: half of `tile_n` if it is gated.
  Divisor group_size, block_rows;
  Divisor column_tiles, row_tiles;
  // What `weight_column` works out, in a form without branches. In rows of `b`: the step from one
  // tile to the next, the gap between a tile's halves, and where each joined part starts.
  int tile_step = tile_n, half_gap = 0;
  int part_starts[kMaxParts] = {0, INT32_MAX, INT32_MAX};

  Tiled(const Product& product, const Plan& plan, int tile_n)
      : Product(product),
        plan(plan),
        tile_n(tile_n),
        out_columns(activates() ? tile_n / 2 : tile_n),
        group_size(max(b[0].group_size, 1)),
        block_rows(max(b[0].block_rows, 1)),
        column_tiles(ceil_div(epilogue.n_out, out_columns.value())),
        row_tiles(n_expert ? plan.max_tiles : ceil_div(m, plan.tile_m)) {
    if (activates() && epilogue.order != Order::kInterleaved) {
      tile_step = tile_n / 2;
      half_gap = (epilogue.order == Order::kHalves ? epilogue.n_out : 0) - tile_step;
    }
    if (is_joined()) part_starts[1] = widths[0], part_starts[2] = widths[0] + widths[1];
  }

  int64_t n_tile() const { return column_tiles.value() * row_tiles.value(); }

  // It may have no rows. Without experts, tiles that share their weights are neighbours, so that
  // all but the first find them in the L2 cache. A written plan puts the busy tiles first.
  // Whole warps must call it.
  __device__ Tile tile(int index) const {
    if (n_expert == 0) {
      const int column = row_tiles.divide_small(index);
      const int first = (index - column * static_cast<int>(row_tiles.value())) * plan.tile_m;
      return {0, {first, min(m - first, plan.tile_m)}, column};
    }
    const int row = column_tiles.divide_small(index);
    const RowTile own = row_tile(plan, row);
    return {own.expert, own.rows, index - row * static_cast<int>(column_tiles.value())};
  }

  // The part and the row of `b` that a tile's column reads. Columns past N read the last row.
  struct Source {
    const Operand& b;
    int part, row;
  };

  __device__ Source source(const Tile& tile, int column) const {
    const bool is_second = column >= tile_n / 2;
    const int row = min(tile.column * tile_step + is_second * half_gap + column, n - 1);
    const int joined = (row >= part_starts[1]) + (row >= part_starts[2]);
    const int part = joined + (is_second && n_part == 2);
    return {b[part], part, row - part_starts[joined]};
  }

  template <bool kIsInteger>
  __device__ RowScales scales_of(const Tile& tile, const Operand& part, uint32_t row,
                                 ScaleType type) const {
    const bool has_blocks = !kIsInteger && type == ScaleType::kFloat32;
    const uint64_t block = has_blocks ? static_cast<uint32_t>(block_rows.divide_small(row)) : row;
    const uint32_t row_groups = b[0].row_groups;
    RowScales own{part.scales().of<uint8_t>(tile.expert) + block * (row_groups * size_of(type))};
    if constexpr (kIsInteger) {
      own.zeros = part.fields[formats::kZeros].of<uint8_t>(tile.expert) + block * row_groups;
#if PCO_PTX  // Or the compiler would work both out again in each step along K.
      asm volatile("" : "+l"(own.scales), "+l"(own.zeros));
#endif
    }
    return own;
  }

  __device__ bool has_zeros() const { return b[0].fields[formats::kZeros].base; }

  // A row that has no token, or lies past the tile's last, reads another one's input.
  template <typename T>
  __device__ const T* input(const Tile& tile, int i) const {
    const int row = tile.rows.first + min(i, tile.rows.count - 1);
    return a_data<T>() + int64_t{sources ? max(token_of(row), 0) : row} * k;
  }
};

}  // namespace pco::gemm::quantized
