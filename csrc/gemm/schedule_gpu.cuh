// Cuts a product into tiles, and puts them in an order that reuses both operands in the L2 cache.
#pragma once

#include "gemm/kernels.h"
#include "gemm/plan_gpu.cuh"

namespace pco::gemm {

// What a block multiplies at a time. Tiles 2i and 2i + 1 have the same `column` and `k_range`.
struct Tile {
  int expert;
  Rows rows;     // Of the result. There may be none.
  int column;    // Counted in tiles.
  Rows k_range;  // The range that the product sums over.
};

// A tile's row and column, counted in tiles.
struct Place {
  int row, column;
};

// The order goes down each column of a band of row tiles, and then on to the next band.
__device__ inline Place place_in_bands(uint32_t index, uint32_t band, uint32_t n_row,
                                       uint32_t n_column) {
  const uint32_t top = index / (band * n_column) * band, within = index - top * n_column;
  const uint32_t height = min(band, n_row - top);
  return {int(top + within % height), int(within / height)};
}

class Schedule {
 public:
  Schedule(const Product& product, const Plan& plan, int tile_n)
      : plan_(plan),
        m_(product.m),
        k_(product.k),
        n_column_(ceil_div(product.epilogue.n_out, tile_n / (product.activates() ? 2 : 1))),
        per_expert_(product.form == Form::kWeightGrad ? 2 * ceil_div(m_, 2 * dense::kManyRows) : 0),
        band_(plan.tile_m == dense::kManyRows && n_column_ > kMaxFewColumns ? kBand : 2) {
    if (max_tiles() > INT32_MAX / 2) throw DeviceError("the product is too large for one launch");
  }

  int64_t max_tiles() const {
    return (per_expert_ ? int64_t{plan_.groups.n_expert} * per_expert_ : plan_.max_tiles) *
           n_column_;
  }

  // The tiles in a column.
  __device__ int n_row_tile() const {
    return per_expert_ ? plan_.groups.n_expert * per_expert_ : *plan_.n_tile;
  }

  __device__ int n_tile(int n_row_tile) const { return n_row_tile * n_column_; }

  // These two are `at` for a block with one tile of a forward product. The first reads no memory,
  // and the second also takes a plan that is not written.
  __device__ Place own_place() const {
    return place_in_bands(blockIdx.x, band_, plan_.max_tiles, n_column_);
  }
  __device__ Tile at(Place place) const {
    const RowTile own = row_tile(plan_, place.row);
    return {own.expert, own.rows, place.column, {0, k_}};
  }

  __device__ Tile at(uint32_t index, int n_row_tile) const {
    const auto [row_tile, column] = place_in_bands(index, band_, n_row_tile, n_column_);
    if (per_expert_ == 0) {
      const RowTile own = plan_.tiles[row_tile];
      return {own.expert, own.rows, column, {0, k_}};
    }
    const int expert = row_tile / per_expert_, first = row_tile % per_expert_ * dense::kManyRows;
    return {
        expert, {first, clamp(m_ - first, 0, int{dense::kManyRows})}, column, plan_.rows[expert]};
  }

 private:
  // With 16, the tiles that run together on an H100 cover a square of the result.
  static constexpr int kBand = 16;
  // With so few columns they cover whole rows anyway. Low bands then keep a row's tiles together.
  static constexpr int kMaxFewColumns = 12;

  Plan plan_;
  int m_, k_;
  uint32_t n_column_, per_expert_, band_;
};

// Where a column of a tile lies in the weights. A gated tile's first half holds gate columns and
// its second half the matching up columns, so that one block has both.
struct WeightColumn {
  int part, column;
};

__device__ inline WeightColumn weight_column(const Product& product, const Tile& tile, int tile_n,
                                             int column) {
  const Order order = product.epilogue.order;
  if (!product.activates() || order == Order::kInterleaved) {
    return {0, tile.column * tile_n + column};
  }
  const int half = tile_n / 2, is_up = column >= half;
  const int within = (tile.column - is_up) * half + column;
  if (order == Order::kSeparate) return {is_up, within};
  return {0, within + is_up * product.epilogue.n_out};
}

// Calls `function` with the form as a compile-time constant.
template <typename Function>
void visit_form(Form form, Function function) {
  if (form == Form::kPlain) return function(std::integral_constant<Form, Form::kPlain>{});
  if (form == Form::kTransposed) return function(std::integral_constant<Form, Form::kTransposed>{});
  function(std::integral_constant<Form, Form::kWeightGrad>{});
}

}  // namespace pco::gemm
