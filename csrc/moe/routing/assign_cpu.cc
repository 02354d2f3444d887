#include <numeric>

#include "cpu/for_each.h"
#include "moe/ranking/rank_cpu.h"
#include "moe/routing/assign.h"

namespace pco::moe {

int64_t scratch_bytes(Cpu, const ScoreOrder& work) {
  return work.n_choice * (sizeof(int64_t) + sizeof(uint32_t));
}

const int64_t* sort_by_score(Cpu, const ScoreOrder& work, void* scratch) {
  int64_t* choices = static_cast<int64_t*>(scratch);
  uint32_t* keys = reinterpret_cast<uint32_t*>(choices + work.n_choice);
  for (int64_t choice = 0; choice < work.n_choice; ++choice) keys[choice] = work.key(choice);
  std::iota(choices, choices + work.n_choice, int64_t{0});
  std::stable_sort(choices, choices + work.n_choice,
                   [keys](int64_t a, int64_t b) { return keys[a] < keys[b]; });
  return choices;
}

void assign(Cpu device, const Keys& keys, const Assign& work, void* scratch) {
  rank_keys(device, keys, work, scratch);
}

}  // namespace pco::moe

template void pco::for_each(Cpu, int64_t, const moe::ZeroDropped&);
