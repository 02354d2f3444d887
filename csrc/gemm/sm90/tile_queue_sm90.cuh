// Hands out tiles to blocks that stay on their multiprocessors. Experts' tiles differ in height, so
// a block takes whichever is next. That changes no result.
#pragma once

#include "gemm/schedule_gpu.cuh"
#include "gemm/sm90/pipeline_sm90.cuh"

namespace pco::gemm {

__device__ inline Tile uniform(const Tile& tile) {
  return {uniform(tile.expert),
          {uniform(tile.rows.first), uniform(tile.rows.count)},
          uniform(tile.column)};
}

class TileQueue {
 public:
  using Shared = int[2];  // For a block's producers.

  // There are `n_column` tiles across, of `tile_n` columns each.
  TileQueue(const Product& product, const Plan& plan, int n_column, int tile_n)
      : plan_(plan),
        m_(product.m),
        n_column_(n_column),
        band_(int64_t{n_column} * tile_n > kMaxFewColumns ? kBandRows / plan.tile_m : 1) {
    if (!plan.tiles) plan_.max_tiles = ceil_div(m_, plan.tile_m);
    if (max_tiles() > INT32_MAX / 2) throw DeviceError("the product is too large for one launch");
  }

  int64_t blocks() const { return min<int64_t>(max_tiles(), gpu::multiprocessors()); }

  // The first warpgroups call this. `load` gets each of the block's tiles that has rows,
  // and a function that it must call once, shortly before its end.
  template <int kWarpgroups = 1, typename Load>
  __device__ void for_each(Shared& shared, Load load) const {
    const int n_row_tile = plan_.tiles ? *plan_.n_tile : plan_.max_tiles;
    const int n_tile = n_row_tile * n_column_;
    const bool draws = plan_.tiles && threadIdx.x == 0;
    for (int index = blockIdx.x, turn = 0; index < n_tile; index += gridDim.x, turn ^= 1) {
      // Each tile draws once, so the count is back at 0 for the plan's next product.
      int drawn;
      const auto draw = [&] { drawn = draws ? atomicInc(plan_.n_drawn, n_tile - 1) : 0; };
      const auto [row, column] = place_in_bands(index, band_, n_row_tile, n_column_);
      const int first = row * plan_.tile_m;
      const RowTile own =
          plan_.tiles ? plan_.tiles[row] : RowTile{0, {first, min(m_ - first, plan_.tile_m)}};
      own.rows.count > 0 ? load(Tile{own.expert, own.rows, column}, draw) : draw();
      if (!plan_.tiles) continue;
      if (draws) shared[turn] = drawn;
      sync_warpgroups(kWarpgroups, 0);
      index = shared[turn];
    }
  }

 private:
  // Bands of this height keep the tiles that run together near a square. With few columns those
  // cover whole rows anyway.
  static constexpr int kBandRows = 2048, kMaxFewColumns = 4096;

  int64_t max_tiles() const { return plan_.max_tiles * n_column_; }

  Plan plan_;
  int m_, n_column_, band_;
};

}  // namespace pco::gemm
