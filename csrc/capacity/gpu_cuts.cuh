// An expert's cut is the position of the first token that its budget does not cover. To find it,
// each expert's tokens are counted in spans of a few tiles.
#pragma once

#include "common/key_stash.cuh"
#include "common/numbers.h"

namespace pco::capacity {

struct Cuts : gpu::KeyStash {
  static constexpr int kMostSpanTiles = 16;

  int span_tiles;
  int n_span;
  int* counts;    // [n_span, n_key]
  int64_t* cuts;  // [n_key], and `n_item` where the budget covers all.

  Cuts(const Keys& keys, Arena& arena)
      : KeyStash(keys, arena),
        span_tiles(span_tiles_for(n_tile * greater<int64_t>(keys.n_key, 64))),
        n_span(ceil_div(n_tile, span_tiles)),
        counts(arena.take<int>(n_span * keys.n_key)),
        cuts(arena.take<int64_t>(keys.n_key)) {}

  // Long spans have fewer counts, but make fewer blocks and a longer search. On an H100, the best
  // length goes with the cube root of the number of counts that single tiles would have.
  static int span_tiles_for(int64_t n_count) {
    return lesser(1 << greater(bit_width(n_count) - 17, 0) / 3, kMostSpanTiles);
  }

  __device__ int& count(int span, int expert) const { return counts[span * keys.n_key + expert]; }

  __device__ int first_tile(int span) const { return span * span_tiles; }

  __device__ int tiles_of(int span) const {
    return lesser<int>(span_tiles, n_tile - first_tile(span));
  }
};

// Fills `cuts`, from the stash and the counts.
void find_cuts(Gpu, const Cuts&, Integers budgets);

}  // namespace pco::capacity
