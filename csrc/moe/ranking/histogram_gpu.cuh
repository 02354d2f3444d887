// A histogram of the keys for each tile of items, which is the first pass of ranking.
// A block takes a tile. Each warp takes a contiguous part of it, and lane l of the warp takes that
// part's items l, l + 32 and so on, so loads are coalesced.
#pragma once

#include "gpu/launch.cuh"
#include "moe/ranking/rank.h"

namespace pco::moe {

struct Tiles {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * gpu::kWarp;
  static constexpr int kItems = 8;  // For each thread.
  static constexpr int kSize = kThreads * kItems;

  Keys keys;
  int64_t n_tile;
  int* counts;  // [n_tile, n_key]

  Tiles(const Keys& keys, Arena& arena)
      : keys(keys),
        n_tile(max<int64_t>(ceil_div(keys.n_item, kSize), 1)),
        counts(arena.take<int>(n_tile * keys.n_key)) {}

  // The position of one of this thread's items.
  __device__ static int64_t position(int item) {
    return gpu::warp_in_grid() * (gpu::kWarp * kItems) + gpu::lane() + item * gpu::kWarp;
  }

  // Whether that item exists. It compares 32-bit numbers, which takes fewer instructions.
  __device__ bool has(int item) const {
    return item * gpu::kWarp <
           static_cast<int>(clamp<int64_t>(keys.n_item - position(0), 0, kSize));
  }

  // This thread's keys, from `items.id(position)`. It reports invalid ids.
  template <typename Items>
  __device__ void load(const Items& items, int (&own)[kItems]) const {
    int64_t ids[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) ids[i] = has(i) ? items.id(position(i)) : -1;
#pragma unroll
    for (int i = 0; i < kItems; ++i) own[i] = keys.key_of(ids[i]);
    if (!keys.invalid) return;
    int first = -1;
#pragma unroll
    for (int i = kItems - 1; i >= 0; --i) first = keys.is_invalid(ids[i]) ? i : first;
    if (first >= 0) keys.invalid.report(position(first));
  }
};

// Integer atomics give the same sums in any order. Blocks past the last tile only prefill.
template <typename Items>
__global__ void __launch_bounds__(Tiles::kThreads) histogram_kernel(Tiles tiles, Items items) {
  gpu::wait_for_previous_kernel();
  extern __shared__ int counts[];
  const int n_key = tiles.keys.n_key;
  int keys[Tiles::kItems];
  tiles.load(items, keys);
  for (int key = threadIdx.x; key < n_key; key += Tiles::kThreads) counts[key] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Tiles::kItems; ++i) {
    if (tiles.position(i) < tiles.keys.n_prefill) tiles.keys.prefill[tiles.position(i)] = -1;
    if (keys[i] != kNoKey) atomicAdd(&counts[keys[i]], 1);
  }
  __syncthreads();
  if (blockIdx.x >= tiles.n_tile) return;
  for (int key = threadIdx.x; key < n_key; key += Tiles::kThreads) {
    tiles.counts[blockIdx.x * int64_t{n_key} + key] = counts[key];
  }
}

// Fills `tiles.counts`. An int for each key must fit in shared memory.
template <typename Items>
void count_tiles(Gpu device, const Tiles& tiles, const Items& items) {
  const int64_t blocks = max(tiles.n_tile, ceil_div(tiles.keys.n_prefill, Tiles::kSize));
  const int shared_bytes = tiles.keys.n_key * sizeof(int);
  gpu::launch(device, {blocks, Tiles::kThreads, shared_bytes}, histogram_kernel<Items>, tiles,
              items);
}

}  // namespace pco::moe
