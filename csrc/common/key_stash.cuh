// Items in tiles, and a stash that carries their keys from one launch to the next in a byte or two
// each. A block takes a tile at a time, each warp a run of it, and lane l of a warp items l, l + 32
// and so on.
#pragma once

#include "common/gpu.cuh"
#include "common/key_rank.h"

namespace pco::gpu {

struct KeyStash {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kItems = 8;
  static constexpr int kRun = kWarp * kItems;
  static constexpr int kSize = kWarps * kRun;

  Keys keys;  // `n_key` is below 2^16.
  int64_t n_tile;
  int key_bytes;
  uint64_t* stash;  // [n_tile, key_bytes, kThreads]: a byte of each of a thread's keys, plus 1.

  KeyStash(const Keys& keys, Arena& arena)
      : keys(keys),
        n_tile(greater<int64_t>(ceil_div(keys.n_item, kSize), 1)),
        key_bytes(keys.n_key < 256 ? 1 : 2),
        stash(arena.take<uint64_t>(n_tile * key_bytes * kThreads)) {}

  __device__ static int in_tile(int item) { return warp_in_block() * kRun + item * kWarp + lane(); }

  __device__ static int64_t position(int tile, int item) {
    return int64_t{tile} * kSize + in_tile(0) + item * kWarp;
  }

  // Whether one of this lane's items exists.
  __device__ bool has(int tile, int item) const {
    return item * kWarp <
           static_cast<int>(clamp<int64_t>(keys.n_item - position(tile, 0), 0, kSize));
  }

  // This lane's keys, from `items.id(position)`.
  template <typename Items>
  __device__ void load(const Items& items, int tile, int (&own)[kItems]) const {
    int64_t ids[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) ids[i] = has(tile, i) ? items.id(position(tile, i)) : -1;
#pragma unroll
    for (int i = 0; i < kItems; ++i) own[i] = keys.key_of(ids[i]);
    if (!keys.bad_from_end) return;
    int bad = -1;
#pragma unroll
    for (int i = kItems - 1; i >= 0; --i) bad = keys.is_bad(ids[i]) ? i : bad;
    if (bad >= 0) keys.report_bad(position(tile, bad));
  }

  __device__ void put_in_stash(int tile, const int (&own)[kItems]) const {
#pragma unroll
    for (int byte = 0; byte < 2; ++byte) {
      if (byte == key_bytes) break;
      uint64_t bytes = 0;
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        bytes |= uint64_t{uint8_t((own[i] + 1) >> 8 * byte)} << 8 * i;
      word(tile, byte, threadIdx.x) = bytes;
    }
  }

  // A thread's keys as they are stashed.
  struct Packed {
    uint64_t low, high;

    __device__ int operator[](int item) const {
      return (uint8_t(low >> 8 * item) | uint8_t(high >> 8 * item) << 8) - 1;
    }

    __device__ int count(int key) const {
      constexpr uint64_t kOnes = 0x0101010101010101, kLow7 = 0x7f * kOnes;
      const uint64_t differs = (low ^ uint8_t(key + 1) * kOnes) | (high ^ ((key + 1) >> 8) * kOnes);
      // Adding 0x7f to a byte's low bits carries into its top one, unless they are zeros.
      return __popcll(~(((differs & kLow7) + kLow7) | differs | kLow7));
    }
  };

  __device__ Packed stashed(int tile, int thread) const {
    return {word(tile, 0, thread), key_bytes > 1 ? word(tile, 1, thread) : 0};
  }

 private:
  __device__ uint64_t& word(int tile, int byte, int thread) const {
    return stash[(int64_t{tile} * key_bytes + byte) * kThreads + thread];
  }
};

}  // namespace pco::gpu
