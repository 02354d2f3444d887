// Ranking in three launches: a histogram of each tile, a scan down each key's counts, which gives
// the rank that each tile starts from, and a pass that ranks within the tiles. A single tile, as in
// decoding, needs only the last. At usual sizes the launches cost more than the memory traffic.
// Scratch: 12 bytes a tile and key, so at most 6 bytes an item.
#pragma once

#include "moe/ranking/column_scan_gpu.cuh"
#include "moe/ranking/histogram_gpu.cuh"

namespace pco::moe {

struct TileRanking : Tiles {
  // In shared memory, a key has a first rank, a start, and a counter for each warp: 32 KiB in all.
  static constexpr int kMaxKeys = 1024;
  static constexpr int kSharedBytesPerKey = 2 * sizeof(int64_t) + kWarps * sizeof(uint16_t);
  static_assert(kMaxKeys * kSharedBytesPerKey <= gpu::kSharedBytes);
  // One block would take longer to prefill more than the other two launches take.
  static constexpr int kMaxOneLaunchPrefill = 4 * kSize;

  bool is_one_launch;
  int64_t* scanned;  // [n_tile + 1, n_key]: each key's items in the earlier tiles.

  TileRanking(const Keys& keys, Arena& arena)
      : Tiles(keys, arena),
        is_one_launch(n_tile == 1 && keys.n_prefill <= kMaxOneLaunchPrefill),
        scanned(arena.take<int64_t>((n_tile + 1) * keys.n_key)) {}

  // For `scan_columns`.
  __device__ void operator()(int64_t tile, int64_t key, int64_t earlier, int64_t count) const {
    scanned[tile * keys.n_key + key] = earlier;
    if (tile == n_tile - 1) scanned[n_tile * keys.n_key + key] = earlier + count;
  }
};

// Ranks each of this lane's items among those of its warp, and leaves the warp's histogram in
// `seen`. Lanes with equal keys find each other with one ballot for each bit of a key.
__device__ inline void rank_in_warp(const int (&keys)[Tiles::kItems], int n_key, uint16_t* seen,
                                    int (&ranks)[Tiles::kItems]) {
  for (int key = gpu::lane(); key < n_key; key += gpu::kWarp) seen[key] = 0;
  uint32_t peers[Tiles::kItems];
#pragma unroll
  for (uint32_t& lanes : peers) lanes = ~0u;
  const int key_bits = 32 - __clz(n_key);  // Enough to tell kNoKey from any key.
  for (int bit = 0; bit < key_bits; ++bit) {
#pragma unroll
    for (int i = 0; i < Tiles::kItems; ++i) {
      const bool set = keys[i] >> bit & 1;
      const uint32_t votes = gpu::ballot(set);
      peers[i] &= set ? votes : ~votes;
    }
  }
#pragma unroll
  for (int i = 0; i < Tiles::kItems; ++i) {
    const int lower_peers = popcount(peers[i] & low_bits(gpu::lane()));
    gpu::sync_warp();
    const int earlier = keys[i] == kNoKey ? 0 : seen[keys[i]];
    gpu::sync_warp();
    if (keys[i] != kNoKey && lower_peers == 0) seen[keys[i]] = earlier + popcount(peers[i]);
    ranks[i] = earlier + lower_peers;
  }
}

// An exclusive scan in place, by one warp. Each lane takes a contiguous part of the keys.
__device__ inline void scan_totals(int64_t* totals, int n_key) {
  const int length = (n_key + gpu::kWarp - 1) / gpu::kWarp;
  const int first = gpu::lane() * length, end = min(first + length, n_key);
  int64_t sum = 0;
  for (int key = first; key < end; ++key) sum += totals[key];
  int64_t start = gpu::warp_inclusive_sum(sum) - sum;
  for (int key = first; key < end; ++key) {
    const int64_t count = totals[key];
    totals[key] = start;
    start += count;
  }
}

template <typename Visitor>
__global__ void PCO_LAUNCH_BOUNDS(Tiles::kThreads, 4)
    rank_keys_kernel(TileRanking tiles, Visitor visitor) {
  gpu::wait_for_previous_kernel();
  extern __shared__ int64_t shared[];
  const int n_key = tiles.keys.n_key;
  int64_t *first_ranks = shared, *starts = shared + n_key;
  uint16_t* warp_counts = reinterpret_cast<uint16_t*>(shared + 2 * n_key);
  uint16_t* own_counts = warp_counts + gpu::warp_in_block() * n_key;

  for (int key = threadIdx.x; key < n_key; key += Tiles::kThreads) {
    first_ranks[key] = tiles.is_one_launch ? 0 : tiles.scanned[blockIdx.x * int64_t{n_key} + key];
    if (Visitor::kTotals && !tiles.is_one_launch)
      starts[key] = tiles.scanned[tiles.n_tile * n_key + key];
  }
  int keys[Tiles::kItems], ranks[Tiles::kItems];
  tiles.load(visitor, keys);
  if (tiles.is_one_launch) {
    for (int i = threadIdx.x; i < tiles.keys.n_prefill; i += Tiles::kThreads)
      tiles.keys.prefill[i] = -1;
  }
  rank_in_warp(keys, n_key, own_counts, ranks);
  __syncthreads();
  for (int key = threadIdx.x; key < n_key; key += Tiles::kThreads) {
    int sum = 0;
#pragma unroll
    for (int warp = 0; warp < Tiles::kWarps; ++warp) {
      const int count = warp_counts[warp * n_key + key];
      warp_counts[warp * n_key + key] = sum;
      sum += count;
    }
    if constexpr (Visitor::kTotals) {
      if (tiles.is_one_launch) starts[key] = sum;
      if (blockIdx.x == 0) visitor.total(key, starts[key]);
    }
  }
  __syncthreads();
  if constexpr (Visitor::kTotals) {
    if (gpu::warp_in_block() == 0) scan_totals(starts, n_key);
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < Tiles::kItems; ++i) {
    if (!tiles.has(i)) break;
    const int key = keys[i];
    visitor.visit(tiles.position(i),
                  key == kNoKey
                      ? Ranked{kNoKey, 0, 0}
                      : Ranked{key, first_ranks[key] + own_counts[key] + ranks[i], starts[key]});
  }
}

template <typename Visitor>
void rank_keys(Gpu device, const TileRanking& tiles, const Visitor& visitor) {
  if (!tiles.is_one_launch) {
    count_tiles(device, tiles, visitor);
    scan_columns(device, tiles.counts, tiles.n_tile, tiles.keys.n_key, tiles);
  }
  const int shared_bytes = tiles.keys.n_key * TileRanking::kSharedBytesPerKey;
  gpu::launch(device, {tiles.n_tile, Tiles::kThreads, shared_bytes}, rank_keys_kernel<Visitor>,
              tiles, visitor);
}

}  // namespace pco::moe
