#include "moe/ranking/rank_gpu.cuh"

namespace pco::moe {

int64_t scratch_bytes(Gpu, const Keys& keys) {
  Arena arena;
  visit_ranking(keys, arena, [](auto) {});
  return arena.used();
}

}  // namespace pco::moe
