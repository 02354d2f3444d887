// Scans, sums and ranks across a warp. All 32 lanes must call them together.
#pragma once

#include <type_traits>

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
#if PCO_PTX >= 800
  if constexpr (std::is_integral_v<T> && sizeof(T) == 4) return __reduce_add_sync(~0u, value);
#endif
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

template <typename T>
__device__ inline T warp_max(T value) {
#if PCO_PTX >= 800
  if constexpr (std::is_same_v<T, uint32_t>) return __reduce_max_sync(~0u, value);
#endif
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = greater(value, shuffle_xor(value, distance));
  }
  return value;
}

// For each key, the lanes whose key at that index equals it in its lowest `key_bits` bits.
template <int kCount>
__device__ inline void find_lanes_with_key(const int (&keys)[kCount], int key_bits,
                                           uint32_t (&peers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) peers[i] = ~0u;
  for (int bit = 0; bit < key_bits; ++bit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool set = keys[i] >> bit & 1;
      const uint32_t votes = ballot(set);
      peers[i] &= set ? votes : ~votes;
    }
  }
}

}  // namespace pco::gpu
