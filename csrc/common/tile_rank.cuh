// Counts and stable ranks of small keys within a tile: one digit's worth of a counting sort.
// A block takes a tile, each warp a run of it, and lane l of a warp items l, l + 32 and so on.
#pragma once

#include "common/warp.cuh"

namespace pco::gpu {

struct KeyTile {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kItems = 8;
  static constexpr int kSize = kThreads * kItems;
  // Each warp has a 16-bit counter for each key, which makes 32 KiB of shared memory.
  static constexpr int kMostKeys = 2048;

  // The key of an item that takes no part.
  static constexpr int kNone = -1;

  // The position of this thread's item in the whole array.
  __device__ static int64_t position(int item) {
    return int64_t{blockIdx.x} * kSize + (warp_in_block() * kItems + item) * kWarp + lane();
  }

  static int count_bytes(int n_key) { return n_key * sizeof(int); }
  static int rank_bytes(int n_key) { return kWarps * n_key * sizeof(uint16_t); }

  // Writes how often each key occurs. Integer atomics give the same sums in any order.
  __device__ static void count(const int (&keys)[kItems], int n_key, int* shared, int* counts) {
    for (int key = threadIdx.x; key < n_key; key += kThreads) shared[key] = 0;
    __syncthreads();
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (keys[item] != kNone) atomicAdd(&shared[keys[item]], 1);
    }
    __syncthreads();
    for (int key = threadIdx.x; key < n_key; key += kThreads) counts[key] = shared[key];
  }

  // For each item, how many earlier items of the tile have its key.
  __device__ static void rank(const int (&keys)[kItems], int n_key, uint16_t* shared,
                              int (&ranks)[kItems]) {
    uint16_t* seen = shared + warp_in_block() * n_key;
    for (int key = lane(); key < n_key; key += kWarp) seen[key] = 0;
    const int key_bits = 32 - __clz(n_key);  // Tells kNone from every key.
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const int key = keys[item];
      const uint32_t peers = lanes_with_key(key, key_bits);
      const int lower_peers = popcount(peers & low_bits(lane()));
      sync_warp();
      const int earlier = key == kNone ? 0 : seen[key];
      sync_warp();
      if (key != kNone && lower_peers == 0) seen[key] = earlier + popcount(peers);
      ranks[item] = earlier + lower_peers;
    }
    __syncthreads();
    for (int key = threadIdx.x; key < n_key; key += kThreads) {
      int sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const int count = shared[warp * n_key + key];
        shared[warp * n_key + key] = sum;
        sum += count;
      }
    }
    __syncthreads();
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (keys[item] != kNone) ranks[item] += seen[keys[item]];
    }
  }
};

}  // namespace pco::gpu
