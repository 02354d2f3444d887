// The first blocks of a kernel that spreads tokens zero the unused rows, while the others copy.
#pragma once

#include "common/vector_access.cuh"
#include "routing/move.h"

namespace pco::routing {

// A lane checks a row, and its warp zeroes it. Few rows get a warp each.
inline int64_t zeroing_blocks(const Spread& work, int threads) {
  constexpr int64_t kWarpsToFillGpu = 4096;
  const int64_t warps =
      greater(ceil_div(work.n_row, gpu::kWarp), lesser(work.n_row, kWarpsToFillGpu));
  return ceil_div(warps * gpu::kWarp, threads);
}

// Unused rows come in runs, so neighbours go to different warps.
template <typename T, bool kWhole>
__device__ inline void zero_unused_rows(const Spread& work, int64_t n_block) {
  constexpr int kWidth = gpu::Vector<T>::kSize;
  const int64_t n_warp = n_block * (blockDim.x / gpu::kWarp);
  const int64_t own = gpu::warp_in_grid() + gpu::lane() * n_warp;
  uint32_t unused = gpu::ballot(own < work.n_row && !work.is_used(own));
  for (; unused != 0; unused &= unused - 1) {
    const int64_t row = gpu::warp_in_grid() + (__ffs(unused) - 1) * n_warp;
    for (int64_t start = 0; start < work.hidden; start += gpu::kWarp * kWidth) {
      const int64_t column = start + gpu::lane() * kWidth;
      gpu::store<kWhole>(static_cast<T*>(work.by_row) + row * work.hidden + column, {},
                         work.hidden - column);
    }
  }
}

}  // namespace pco::routing
