#include "cpu/for_each.h"
#include "moe/capacity/indices.h"
#include "moe/ranking/rank_cpu.h"

namespace pco::moe {

void count_keys(Cpu, const Keys& keys, Integers ids, int64_t* counts) {
  for (int64_t i = 0; i < keys.n_item; ++i) {
    const int key = keys.key_of(ids[i]);
    if (key == kNoKey) {
      keys.validate(ids[i], i);
    } else {
      ++counts[key];
    }
  }
}

void assign_pos(Cpu device, const Keys& keys, const AssignPos& work, void* scratch) {
  rank_keys(device, keys, work, scratch);
}

}  // namespace pco::moe

template void pco::for_each(Cpu, int64_t, const moe::RandomRouting&);
