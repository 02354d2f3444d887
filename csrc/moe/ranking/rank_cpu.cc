#include "moe/ranking/rank_cpu.h"

namespace pco::moe {

int64_t scratch_bytes(Cpu, const Keys& keys) {
  return KeyParts(keys).n_counter() * sizeof(int64_t);
}

}  // namespace pco::moe
