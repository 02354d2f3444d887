#include "common/key_rank.cuh"

namespace pco {

int64_t scratch_bytes(Gpu, const Keys& keys) {
  Arena arena;
  gpu::visit_ranking(keys, arena, [](auto) {});
  return arena.used();
}

}  // namespace pco
