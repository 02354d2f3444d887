// Ranking by key on the GPU: by tiles where a block's counters fit in shared memory, or by a sort.
#pragma once

#include "common/key_rank_sort.cuh"
#include "common/key_rank_tiles.cuh"

namespace pco {
namespace gpu {

template <typename Function>
void visit_ranking(const Keys& keys, Arena& arena, Function function) {
  if (keys.n_key <= KeyTiles::kMostKeys) return function(KeyTiles(keys, arena));
  function(KeySort(keys, arena));
}

}  // namespace gpu

template <typename Visitor>
void rank_keys(Gpu device, const Keys& keys, const Visitor& visitor, void* scratch) {
  Arena arena(scratch);
  gpu::visit_ranking(keys, arena, [&](auto method) { rank_keys(device, method, visitor); });
}

}  // namespace pco
