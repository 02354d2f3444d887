// The rows of a grouped product come in groups, one for each expert. A plan says where each group
// lies. A kernel writes it, so that nothing waits for the counts. With few rows it stays unwritten,
// and each block of the product works out its own part.
#pragma once

#include "core/numbers.h"

namespace pco::gemm {

struct Rows {
  int first, count;
};

constexpr int64_t kNoCapacity = -1;

// Which rows belong to which expert. With a capacity, each expert owns that many rows and uses
// the first of them. Without one, each expert's rows follow the previous one's.
struct Groups {
  Integers counts;  // Without data, there is one expert, which has all the rows.
  int n_expert;
  int64_t n_row;
  int64_t capacity;

  PCO_HOST_DEVICE int64_t count(int expert) const { return counts.data ? counts[expert] : n_row; }

  // Clamps a wrong count, so that it cannot lead out of the matrix.
  PCO_HOST_DEVICE int64_t cut(int64_t count) const {
    return clamp<int64_t>(count, 0, capacity == kNoCapacity ? n_row : capacity);
  }

  // `earlier` is the sum of the earlier experts' counts, after `cut`.
  PCO_HOST_DEVICE Rows rows(int expert, int64_t count, int64_t earlier) const {
    const int64_t first = capacity == kNoCapacity ? min(earlier, n_row) : expert * capacity;
    return {static_cast<int>(first), static_cast<int>(min(cut(count), n_row - first))};
  }

  // Without a capacity: the rows that follow the last expert's.
  PCO_HOST_DEVICE Rows rest(int64_t n_used) const {
    const int end = min(n_used, n_row);
    return {end, static_cast<int>(n_row - end)};
  }
};

// Some of an expert's rows, which one block multiplies.
struct alignas(16) RowTile {
  int expert;
  Rows rows;
};

// The kernel for tiles of this height pays only for the rows that they have, in steps of kRowStep.
// So an expert's steps are shared evenly among its tiles.
constexpr int kTallRows = 256, kRowStep = 32;

// Where each expert's rows lie, and the tiles that they are cut into. The arrays are on the device.
struct Plan {
  static constexpr int kFewRows = 64, kFewExperts = 128;

  // Whether kernels are faster at finding their own tiles than one more launch would be.
  static bool can_be_unwritten(const Groups& groups) {
    return groups.n_row <= kFewRows && groups.n_expert <= kFewExperts && groups.counts.wide &&
           groups.capacity == kNoCapacity;
  }

  // One that is not written, or that has no groups. Its arrays are null.
  Plan(const Groups& groups, int tile_m)
      : groups(groups), tile_m(tile_m), max_tiles(groups.n_row) {}

  Plan(const Groups& groups, int tile_m, Arena& arena) : groups(groups), tile_m(tile_m) {
    max_tiles = ceil_div(min(groups.n_row, groups.n_row / tile_m + groups.n_expert), 2) * 2;
    n_tile = arena.take<int>(1);
    n_drawn = arena.take<unsigned>(1);
    tiles = arena.take<RowTile>(max_tiles);
    rows = arena.take<Rows>(groups.n_expert + 1);
  }

  Groups groups{};
  int tile_m = 0;  // A power of two.
  int64_t max_tiles = 0;
  int first_expert = 0, end_expert = INT32_MAX;  // Only these get tiles.
  int* n_tile = nullptr;                         // Even. The last tile may have no rows.
  unsigned* n_drawn = nullptr;  // For sm90/tile_queue_sm90.cuh. It is 0 between products.
  RowTile* tiles = nullptr;
  Rows* rows = nullptr;  // Each expert's, and then those that follow the last expert's.
};

// Reports the first expert whose count does not fit. The CPU makes no tiles.
void plan(Cpu, const Groups&, const Plan&, FirstInvalid);
void plan(Gpu, const Groups&, const Plan&, FirstInvalid);

// Zeroes the rows that follow the last expert's.
void zero_rest(Cpu, const Plan&, void* matrix, int64_t n_row, int64_t row_bytes);
void zero_rest(Gpu, const Plan&, void* matrix, int64_t n_row, int64_t row_bytes);

}  // namespace pco::gemm
