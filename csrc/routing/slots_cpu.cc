#include <numeric>

#include "common/for_each_cpu.h"
#include "common/key_rank_cpu.h"
#include "routing/slots.h"

namespace pco::routing {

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

void count_keys(Cpu, const Keys& keys, Integers ids, int64_t* counts) {
  for (int64_t i = 0; i < keys.n_item; ++i) {
    const int key = keys.key_of(ids[i]);
    if (key == kNoKey) {
      keys.report_if_bad(ids[i], i);
    } else {
      ++counts[key];
    }
  }
}

template <typename Visitor>
void place(Cpu device, const Keys& keys, const Visitor& visitor, void* scratch) {
  rank_keys(device, keys, visitor, scratch);
}

template void place(Cpu, const Keys&, const Assign&, void*);
template void place(Cpu, const Keys&, const AssignPos&, void*);

}  // namespace pco::routing

template void pco::for_each(Cpu, int64_t, const routing::ZeroDropped&);
template void pco::for_each(Cpu, int64_t, const routing::RandomRouting&);
