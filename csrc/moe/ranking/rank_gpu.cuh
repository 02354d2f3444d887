// Ranking on the GPU: by tiles if a block's counters fit in shared memory, and otherwise by a sort.
#pragma once

#include "moe/ranking/rank_sort_gpu.cuh"
#include "moe/ranking/rank_tiles_gpu.cuh"

namespace pco::moe {

template <typename Function>
void visit_ranking(const Keys& keys, Arena& arena, Function function) {
  if (keys.n_key <= TileRanking::kMaxKeys) return function(TileRanking(keys, arena));
  function(SortRanking(keys, arena));
}

template <typename Visitor>
void rank_keys(Gpu device, const Keys& keys, const Visitor& visitor, void* scratch) {
  Arena arena(scratch);
  visit_ranking(keys, arena, [&](auto method) { rank_keys(device, method, visitor); });
}

}  // namespace pco::moe
