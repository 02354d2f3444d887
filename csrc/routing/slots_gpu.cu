#include "common/for_each.cuh"
#include "common/key_rank.cuh"
#include "routing/slots.h"

namespace pco::routing {
namespace {

constexpr int kThreads = 256;
constexpr int kScoreBits = 32;
constexpr int kCountedItems = 16;
constexpr int kMostSharedCounts = 4096;

struct ListScores {
  ScoreOrder order;
  uint32_t* keys;
  int64_t* choices;

  __device__ void operator()(int64_t choice) const {
    keys[choice] = order.key(choice);
    choices[choice] = choice;
  }
};

__device__ inline void add_count(int64_t* count, int amount) {
  atomicAdd(reinterpret_cast<unsigned long long*>(count), static_cast<unsigned long long>(amount));
}

// A block counts the lowest keys in shared memory first. Integer atomics commute.
template <typename T>
__global__ void __launch_bounds__(kThreads) count_kernel(Keys keys, const T* ids, int64_t* counts) {
  gpu::begin_kernel();
  __shared__ int shared[kMostSharedCounts];
  const int n_shared = lesser<int64_t>(keys.n_key, kMostSharedCounts);
  const int64_t first = int64_t{blockIdx.x} * kThreads * kCountedItems + threadIdx.x;
  T own[kCountedItems];
#pragma unroll
  for (int i = 0; i < kCountedItems; ++i) {
    own[i] = first + i * kThreads < keys.n_item ? ids[first + i * kThreads] : -1;
  }
  for (int key = threadIdx.x; key < n_shared; key += kThreads) shared[key] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCountedItems; ++i) {
    const int key = keys.key_of(own[i]);
    if (key == kNoKey) {
      keys.report_if_bad(own[i], first + i * kThreads);
    } else if (key < n_shared) {
      atomicAdd(&shared[key], 1);
    } else {
      add_count(counts + key, 1);
    }
  }
  __syncthreads();
  for (int key = threadIdx.x; key < n_shared; key += kThreads) {
    if (shared[key] > 0) add_count(counts + key, shared[key]);
  }
}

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

void count_keys(Gpu device, const Keys& keys, Integers ids, int64_t* counts) {
  if (keys.n_item == 0) return;
  ids.visit([&](auto* data) {
    gpu::launch(device, {ceil_div(keys.n_item, kThreads * kCountedItems), kThreads},
                count_kernel<std::decay_t<decltype(*data)>>, keys, data, counts);
  });
}

template <typename Visitor>
void place(Gpu device, const Keys& keys, const Visitor& visitor, void* scratch) {
  rank_keys(device, keys, visitor, scratch);
}

template void place(Gpu, const Keys&, const Assign&, void*);
template void place(Gpu, const Keys&, const AssignPos&, void*);

}  // namespace pco::routing

template void pco::for_each(Gpu, int64_t, const routing::ZeroDropped&);
template void pco::for_each(Gpu, int64_t, const routing::RandomRouting&);
