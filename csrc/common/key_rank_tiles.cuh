// Pass 1 counts the keys of each tile of items. A scan down each key's column of counts gives the
// rank that each tile starts from, and pass 2 ranks within the tiles. At usual sizes the launches
// cost more than the memory traffic. To save traffic at larger ones, pass 1 stashes the keys, and
// pass 2 starts with the last tiles, whose keys are still in the cache.
// Scratch: the stash, and 12 bytes a tile and key, so at most 8 bytes an item.
#pragma once

#include "common/column_scan.cuh"
#include "common/key_stash.cuh"
#include "common/warp.cuh"

namespace pco::gpu {

struct KeyTiles : KeyStash {
  // In shared memory, a key has a first rank, a start, and a counter for each warp: 32 KiB in all.
  static constexpr int kMostKeys = 1024;
  static constexpr int kSharedBytesPerKey = 2 * sizeof(int64_t) + kWarps * sizeof(uint16_t);
  static_assert(kMostKeys * kSharedBytesPerKey <= kSharedBytes);
  // Up to here, it is faster for each block to add up the counts than to launch the scan.
  static constexpr int kMostTilesUnscanned = 16;

  int* counts;      // [n_tile, n_key]
  int64_t* before;  // [n_tile + 1, n_key], if scanned.
  ColumnScan scan;

  KeyTiles(const Keys& keys, Arena& arena)
      : KeyStash(keys, arena),
        counts(arena.take<int>(n_tile * keys.n_key)),
        before(arena.take<int64_t>(is_scanned() ? (n_tile + 1) * keys.n_key : 0)),
        scan(n_tile, keys.n_key, arena) {}

  // Whether one block does it all, with no pass 1.
  PCO_HOST_DEVICE bool is_alone() const { return n_tile == 1 && keys.n_blank <= 4 * kSize; }

  PCO_HOST_DEVICE bool is_scanned() const { return n_tile > kMostTilesUnscanned; }

  // How often a key occurs in the tiles before `own`, and with `kTotal` in all tiles.
  template <bool kTotal>
  __device__ void sum_counts(int own, int key, int64_t& earlier, int64_t& total) const {
    if (is_scanned()) {
      earlier = before[own * keys.n_key + key];
      total = kTotal ? before[n_tile * keys.n_key + key] : 0;
      return;
    }
    const int n_read = kTotal && !is_alone() ? n_tile : own;
    int sums[2] = {};
#pragma unroll
    for (int tile = 0; tile < kMostTilesUnscanned; ++tile) {
      const int count = tile < n_read ? counts[tile * static_cast<int>(keys.n_key) + key] : 0;
      sums[0] += tile < own ? count : 0;
      sums[1] += count;
    }
    earlier = sums[0], total = sums[1];
  }

  // As the column scan's `load` and `store`.
  __device__ uint64_t operator()(int64_t tile, int64_t key) const {
    return counts[tile * keys.n_key + key];
  }
  __device__ void operator()(int64_t tile, int64_t key, int64_t earlier, int64_t count) const {
    before[tile * keys.n_key + key] = earlier;
    if (tile == n_tile - 1) before[n_tile * keys.n_key + key] = earlier + count;
  }
};

// Integer atomics give the same sums in any order. Blocks past the last tile only fill the blank.
template <typename Visitor>
__global__ void __launch_bounds__(KeyTiles::kThreads)
    count_keys_kernel(KeyTiles tiles, Visitor visitor) {
  begin_kernel();
  extern __shared__ int counts[];
  const int n_key = tiles.keys.n_key;
  int keys[KeyTiles::kItems];
  tiles.load(visitor, blockIdx.x, keys);
  for (int key = threadIdx.x; key < n_key; key += KeyTiles::kThreads) counts[key] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < KeyTiles::kItems; ++i) {
    const int64_t position = tiles.position(blockIdx.x, i);
    if (position < tiles.keys.n_blank) tiles.keys.blank[position] = -1;
    if (keys[i] != kNoKey) atomicAdd(&counts[keys[i]], 1);
  }
  __syncthreads();
  if (blockIdx.x >= tiles.n_tile) return;
  tiles.put_in_stash(blockIdx.x, keys);
  for (int key = threadIdx.x; key < n_key; key += KeyTiles::kThreads) {
    tiles.counts[blockIdx.x * int64_t{n_key} + key] = counts[key];
  }
}

// For each of this lane's items, the earlier ones of its warp with its key. Leaves the warp's count
// of each key in `seen`.
__device__ inline void rank_in_warp(const int (&keys)[KeyTiles::kItems], int n_key, uint16_t* seen,
                                    int (&ranks)[KeyTiles::kItems]) {
  for (int key = lane(); key < n_key; key += kWarp) seen[key] = 0;
  uint32_t peers[KeyTiles::kItems];
  find_lanes_with_key(keys, 32 - __clz(n_key), peers);  // Enough bits to tell kNoKey from any key.
#pragma unroll
  for (int i = 0; i < KeyTiles::kItems; ++i) {
    const int lower_peers = popcount(peers[i] & low_bits(lane()));
    sync_warp();
    const int earlier = keys[i] == kNoKey ? 0 : seen[keys[i]];
    sync_warp();
    if (keys[i] != kNoKey && lower_peers == 0) seen[keys[i]] = earlier + popcount(peers[i]);
    ranks[i] = earlier + lower_peers;
  }
}

// Turns totals into starts. One warp does it, each lane for a run of the keys.
__device__ inline void scan_totals(int64_t* totals, int n_key) {
  const int run = (n_key + kWarp - 1) / kWarp, first = lane() * run,
            past = lesser(first + run, n_key);
  int64_t sum = 0;
  for (int key = first; key < past; ++key) sum += totals[key];
  int64_t start = warp_inclusive_sum(sum) - sum;
  for (int key = first; key < past; ++key) {
    const int64_t count = totals[key];
    totals[key] = start;
    start += count;
  }
}

template <typename Visitor>
__global__ void PCO_LAUNCH_BOUNDS(KeyTiles::kThreads, 4)
    rank_keys_kernel(KeyTiles tiles, Visitor visitor) {
  begin_kernel();
  extern __shared__ int64_t shared[];
  const int n_key = tiles.keys.n_key;
  int64_t *first_ranks = shared, *starts = shared + n_key;
  uint16_t* warp_counts = reinterpret_cast<uint16_t*>(shared + 2 * n_key);
  uint16_t* own_counts = warp_counts + warp_in_block() * n_key;

  const int tile = gridDim.x - 1 - blockIdx.x;
  int keys[KeyTiles::kItems], ranks[KeyTiles::kItems];
  if (tiles.is_alone()) {
    tiles.load(visitor, tile, keys);
    for (int i = threadIdx.x; i < tiles.keys.n_blank; i += KeyTiles::kThreads) {
      tiles.keys.blank[i] = -1;
    }
  } else {
    const KeyTiles::Packed stashed = tiles.stashed(tile, threadIdx.x);
#pragma unroll
    for (int i = 0; i < KeyTiles::kItems; ++i) keys[i] = stashed[i];
  }
  for (int key = threadIdx.x; key < n_key; key += KeyTiles::kThreads) {
    tiles.sum_counts<Visitor::kTotals>(tile, key, first_ranks[key], starts[key]);
  }
  rank_in_warp(keys, n_key, own_counts, ranks);
  __syncthreads();
  for (int key = threadIdx.x; key < n_key; key += KeyTiles::kThreads) {
    int sum = 0;
#pragma unroll
    for (int warp = 0; warp < KeyTiles::kWarps; ++warp) {
      const int count = warp_counts[warp * n_key + key];
      warp_counts[warp * n_key + key] = sum;
      sum += count;
    }
    if constexpr (Visitor::kTotals) {
      if (tiles.is_alone()) starts[key] = sum;
      if (blockIdx.x == 0) visitor.total(key, starts[key]);
    }
  }
  __syncthreads();
  if constexpr (Visitor::kTotals) {
    if (warp_in_block() == 0) scan_totals(starts, n_key);
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < KeyTiles::kItems; ++i) {
    if (!tiles.has(tile, i)) break;
    const int key = keys[i];
    visitor.visit(tiles.position(tile, i),
                  key == kNoKey
                      ? Ranked{kNoKey, 0, 0}
                      : Ranked{key, first_ranks[key] + own_counts[key] + ranks[i], starts[key]});
  }
}

template <typename Visitor>
void rank_keys(Gpu device, const KeyTiles& tiles, const Visitor& visitor) {
  const Keys& keys = tiles.keys;
  // Claiming shared memory keeps a few blocks from crowding onto one multiprocessor. On an H100,
  // that takes a seventh off the time of `route`.
  constexpr int kFewBlocks = 64;
  const auto grid = [&](int64_t blocks, int bytes_per_key) {
    const int needed = keys.n_key * bytes_per_key;
    return Grid{blocks, KeyTiles::kThreads,
                blocks > 1 && blocks <= kFewBlocks ? kSharedBytes : needed};
  };
  if (!tiles.is_alone()) {
    const int64_t blocks = greater(tiles.n_tile, ceil_div(keys.n_blank, KeyTiles::kSize));
    launch(device, grid(blocks, sizeof(int)), count_keys_kernel<Visitor>, tiles, visitor);
  }
  if (tiles.is_scanned() && keys.n_key > 0) scan_columns(device, tiles.scan, tiles, tiles);
  launch(device, grid(tiles.n_tile, KeyTiles::kSharedBytesPerKey), rank_keys_kernel<Visitor>, tiles,
         visitor);
}

}  // namespace pco::gpu
