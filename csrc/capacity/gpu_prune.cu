// A token stays if it comes before its expert's cut (gpu_cuts.cuh), so no token needs a rank. The
// first pass counts and stashes, a small launch finds the cuts, and the second pass compares
// positions. Memory bandwidth is the limit. Ids and results stream past the cache, and the second
// pass starts with the last spans, so that some of the stash never leaves the cache.
// Scratch: the stash, 4 bytes a span and expert, and 8 an expert.
#include "capacity/gpu_cuts.cuh"
#include "capacity/kernels.h"
#include "common/key_rank.cuh"

namespace pco::capacity {
namespace {

constexpr int kThreads = Cuts::kThreads;
constexpr int kMostExpertsToCut = 8192;  // Each has an int in shared memory.

// Ranking does the rest. It can sort, for any number of experts, and is faster for few tokens: up
// to where it needs its scan, or where its sort outgrows one block.
bool suits_cutting(const Keys& keys) {
  using gpu::KeyTiles;
  const int few_tiles = keys.n_key <= KeyTiles::kMostKeys ? KeyTiles::kMostTilesUnscanned : 2;
  return keys.n_item > few_tiles * Cuts::kSize && keys.n_key > 0 && keys.n_key <= kMostExpertsToCut;
}

template <typename T>
struct StreamedIds {
  const T* ids;

  __device__ int64_t id(int64_t token) const { return gpu::load_streaming(ids + token); }
};

// Integer atomics give the same sums in any order.
template <typename T>
__global__ void __launch_bounds__(kThreads) count_spans_kernel(Cuts work, StreamedIds<T> ids) {
  gpu::begin_kernel();
  extern __shared__ int of_experts[];
  const int n_expert = work.keys.n_key, span = blockIdx.x;
  for (int e = threadIdx.x; e < n_expert; e += kThreads) of_experts[e] = 0;
  __syncthreads();
  for (int t = 0; t < work.tiles_of(span); ++t) {
    int experts[Cuts::kItems];
    work.load(ids, work.first_tile(span) + t, experts);
    work.put_in_stash(work.first_tile(span) + t, experts);
#pragma unroll
    for (const int expert : experts) {
      if (expert != kNoKey) atomicAdd(&of_experts[expert], 1);
    }
  }
  __syncthreads();
  for (int e = threadIdx.x; e < n_expert; e += kThreads) {
    work.count(span, e) = of_experts[e];
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) cut_kernel(Cuts work, T* kept) {
  gpu::begin_kernel();
  extern __shared__ int of_experts[];  // The cuts, from the start of this span.
  const int span = gridDim.x - 1 - blockIdx.x, first_tile = work.first_tile(span);
  Cuts::Packed next = work.stashed(first_tile, threadIdx.x);
  for (int e = threadIdx.x; e < work.keys.n_key; e += kThreads) {
    of_experts[e] = clamp<int64_t>(work.cuts[e] - int64_t{first_tile} * Cuts::kSize, 0, INT32_MAX);
  }
  __syncthreads();
  for (int t = 0; t < work.tiles_of(span); ++t) {
    const Cuts::Packed experts = next;
    if (t + 1 < work.tiles_of(span)) next = work.stashed(first_tile + t + 1, threadIdx.x);
#pragma unroll
    for (int i = 0; i < Cuts::kItems; ++i) {
      const int expert = experts[i];
      // kNoKey is -1, whether it stays or not.
      const bool stays = t * Cuts::kSize + work.in_tile(i) < of_experts[greater(expert, 0)];
      if (work.has(first_tile + t, i)) {
        gpu::store_streaming<T>(kept + work.position(first_tile + t, i), stays ? expert : -1);
      }
    }
  }
}

}  // namespace

int64_t prune_scratch_bytes(Gpu device, const Keys& keys) {
  if (!suits_cutting(keys)) return scratch_bytes(device, keys);
  Arena arena;
  const Cuts cuts(keys, arena);
  return arena.used();
}

template <typename T>
void prune(Gpu device, const Keys& keys, const Prune<T>& work, void* scratch) {
  if (!suits_cutting(keys)) return rank_keys(device, keys, work, scratch);
  Arena arena(scratch);
  const Cuts cuts(keys, arena);
  const gpu::Grid spans{cuts.n_span, kThreads, static_cast<int>(keys.n_key * sizeof(int))};
  gpu::launch(device, spans, count_spans_kernel<T>, cuts, StreamedIds<T>{work.ids});
  find_cuts(device, cuts, work.budgets);
  gpu::launch(device, spans, cut_kernel<T>, cuts, work.kept);
}

template void prune(Gpu, const Keys&, const Prune<int32_t>&, void*);
template void prune(Gpu, const Keys&, const Prune<int64_t>&, void*);

}  // namespace pco::capacity
