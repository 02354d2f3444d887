#include "moe/capacity/prune.h"
#include "moe/ranking/rank_cpu.h"

namespace pco::moe {

template <typename T>
void prune(Cpu device, const Keys& keys, const Prune<T>& work, void* scratch) {
  rank_keys(device, keys, work, scratch);
}

template void prune(Cpu, const Keys&, const Prune<int32_t>&, void*);
template void prune(Cpu, const Keys&, const Prune<int64_t>&, void*);

}  // namespace pco::moe
