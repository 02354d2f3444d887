// Scans, sums and ranks across a warp. All 32 lanes must call them together.
#pragma once

#include "common/gpu.cuh"

namespace pco::gpu {

template <typename T>
__device__ inline T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T below = shuffle_up(value, distance);
    if (lane() >= distance) value += below;
  }
  return value;
}

// Every lane gets the same bits.
template <typename T>
__device__ inline T warp_sum(T value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

// The lanes whose key equals this lane's in its lowest `key_bits` bits.
__device__ inline uint32_t lanes_with_key(uint32_t key, int key_bits) {
  uint32_t peers = ~0u;
  for (int bit = 0; bit < key_bits; ++bit) {
    const bool set = key >> bit & 1;
    const uint32_t votes = ballot(set);
    peers &= set ? votes : ~votes;
  }
  return peers;
}

}  // namespace pco::gpu
