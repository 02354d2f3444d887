// The packed form of a mask, which the CPU and GPU kernels both work from.
#pragma once

#include "core/broadcast.h"

namespace pco::scatter {

// One bit for each cell of the output, and for each tile of cells the number of set bits before it.
// A cell is a row if `plan` chose rows, and otherwise one element.
struct Selection {
  static constexpr int kWordCells = 32;
  static constexpr int kElementTileWords = 32;
  static constexpr int kElementTileCells = kElementTileWords * kWordCells;

  Broadcast mask;  // Indexed by cell.
  Divisor cell_size;
  int64_t n_cell;
  int tile_words;
  int64_t n_tile;
  uint32_t* words;               // Zero past the last cell, to the end of its tile.
  int64_t* offsets;              // One for each tile, and then the total.
  void* scan_scratch = nullptr;  // On the GPU.
  size_t scan_bytes = 0;

  // `row` is 1, or the length of the mask's innermost axis if that is broadcast.
  Selection(const Broadcast& element_mask, int64_t size, int64_t row, Arena& arena)
      : mask(element_mask),
        cell_size(row),
        n_cell(size / row),
        tile_words(row > 1 ? 1 : kElementTileWords),
        n_tile(ceil_div(n_cell, tile_words * kWordCells)),
        words(arena.take<uint32_t>(n_tile * tile_words)),
        offsets(arena.take<int64_t>(n_tile + 1)) {
    if (row > 1) mask.map = mask.map.outer();
  }

  PCO_HOST_DEVICE bool by_rows() const { return tile_words == 1; }

  PCO_HOST_DEVICE bool is_set(uint64_t cell) const {
    return words[cell / kWordCells] >> (cell % kWordCells) & 1;
  }

  // The number of selected elements.
  PCO_HOST_DEVICE int64_t total() const { return offsets[n_tile] * cell_size.value(); }

  // For a selection by rows: the index in `value` of a row's first element, or -1 if not selected.
  PCO_HOST_DEVICE int64_t row_source(uint64_t row) const {
    const uint32_t earlier = words[row / kWordCells] & low_bits(row % kWordCells);
    const int64_t source = (offsets[row / kWordCells] + popcount(earlier)) * cell_size.value();
    return is_set(row) ? source : -1;
  }

  // Where `value` runs out: the index of the first selected element that gets no value. If all get
  // one, it is the output's size.
  PCO_HOST_DEVICE int64_t cutoff(int64_t n_value) const {
    if (total() <= n_value) return n_cell * cell_size.value();
    const int64_t rank = cell_size.divide(n_value);
    int64_t tile = 0;
    for (int64_t end = n_tile; end - tile > 1;) {
      const int64_t middle = (tile + end) / 2;
      (offsets[middle] <= rank ? tile : end) = middle;
    }
    int64_t cell = tile * tile_words * kWordCells;
    for (int64_t seen = offsets[tile]; (seen += is_set(cell)) <= rank;) ++cell;
    return (cell - rank) * cell_size.value() + n_value;
  }
};

// The length of the rows along which `mask` is constant, which is 1 if there are none.
inline int64_t row_length(const Broadcast& mask) {
  return mask.map.strides[0] == 0 ? mask.map.sizes[0].value() : 1;
}

}  // namespace pco::scatter
