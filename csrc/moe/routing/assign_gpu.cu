#include "gpu/for_each.cuh"
#include "moe/ranking/rank_gpu.cuh"
#include "moe/routing/assign.h"

namespace pco::moe {
namespace {

constexpr int kScoreBits = 32;

struct ListScores {
  ScoreOrder order;
  uint32_t* keys;
  int64_t* choices;

  __device__ void operator()(int64_t choice) const {
    keys[choice] = order.key(choice);
    choices[choice] = choice;
  }
};

}  // namespace

int64_t scratch_bytes(Gpu, const ScoreOrder& work) {
  Arena arena;
  const gpu::PairSort sort(work.n_choice, kScoreBits, arena);
  return arena.used();
}

const int64_t* sort_by_score(Gpu device, const ScoreOrder& work, void* scratch) {
  Arena arena(scratch);
  gpu::PairSort sort(work.n_choice, kScoreBits, arena);
  for_each(device, work.n_choice, ListScores{work, sort.keys[0], sort.values[0]});
  sort.run(device);
  return sort.values[0];
}

void assign(Gpu device, const Keys& keys, const Assign& work, void* scratch) {
  rank_keys(device, keys, work, scratch);
}

}  // namespace pco::moe

template void pco::for_each(Gpu, int64_t, const moe::ZeroDropped&);
