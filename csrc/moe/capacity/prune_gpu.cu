#include "moe/capacity/prune.h"
#include "moe/ranking/rank_gpu.cuh"

namespace pco::moe {

template <typename T>
void prune(Gpu device, const Keys& keys, const Prune<T>& work, void* scratch) {
  rank_keys(device, keys, work, scratch);
}

template void prune(Gpu, const Keys&, const Prune<int32_t>&, void*);
template void prune(Gpu, const Keys&, const Prune<int64_t>&, void*);

}  // namespace pco::moe
