// Reads a plan's tiles, or works them out where the plan was not written.
#pragma once

#include "gemm/plan.h"
#include "gpu/warp.cuh"

namespace pco::gemm {

// The tile may have no rows. All lanes of a warp must ask for the same one.
__device__ inline RowTile row_tile(const Plan& plan, int index) {
  if (plan.tiles) {
    const int n_tile = *plan.n_tile;
    const RowTile own = plan.tiles[index];
    return {own.expert, {own.rows.first, index < n_tile ? own.rows.count : 0}};
  }
  // Tile i is the one that starts at row i, if any does. Each lane looks at adjacent experts.
  constexpr int kShare = Plan::kFewExperts / gpu::kWarp;
  const int n_row = plan.groups.n_row, first = gpu::lane() * kShare;
  const auto* given = static_cast<const int64_t*>(plan.groups.counts.data) + first;
  int counts[kShare], own = 0, found = 0;
#pragma unroll
  for (int i = 0; i < kShare; ++i) {
    own += counts[i] = clamp<int64_t>(first + i < plan.groups.n_expert ? given[i] : 0, 0, n_row);
  }
  uint32_t within = index - (gpu::warp_inclusive_sum(own) - own);
#pragma unroll
  for (int i = 0; i < kShare; within -= counts[i++]) {
    if (within < counts[i] && (within & (plan.tile_m - 1)) == 0) {
      found = (first + i) << 8 | (counts[i] - within);
    }
  }
  found = gpu::warp_max(found);
  return {found >> 8, {index, min(min(found & 0xff, plan.tile_m), n_row - index)}};
}

}  // namespace pco::gemm
