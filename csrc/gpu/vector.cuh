// 16-byte accesses, the widest that a thread has.
#pragma once

#include "core/numbers.h"
#include "gpu/launch.cuh"

namespace pco::gpu {

constexpr int kVectorBytes = 16;

// Index it only with compile-time constants. A run-time index would move it to local memory.
template <typename T>
struct alignas(kVectorBytes) Vector {
  static constexpr int kSize = kVectorBytes / sizeof(T);
  uint32_t words[4];

  __device__ T get(int i) const {
    if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(words[2 * i] | uint64_t{words[2 * i + 1]} << 32);
    } else {
      return bit_cast<T>(static_cast<Bits>(words[i / kPerWord] >> shift(i)));
    }
  }

  __device__ void set(int i, T value) {
    const Bits bits = bit_cast<Bits>(value);
    if constexpr (sizeof(T) == 8) {
      words[2 * i] = bits;
      words[2 * i + 1] = bits >> 32;
    } else {
      const uint32_t field = uint32_t{static_cast<Bits>(~0u)} << shift(i);
      words[i / kPerWord] = (words[i / kPerWord] & ~field) | uint32_t{bits} << shift(i);
    }
  }

  __device__ static Vector filled(T value) {
    Vector vector{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) vector.set(i, value);
    return vector;
  }

 private:
  using Bits = Unsigned<sizeof(T)>;
  static constexpr int kPerWord = max<int>(4 / sizeof(T), 1);
  __device__ static int shift(int i) { return i % kPerWord * 8 * sizeof(T); }
};

// The bytes by which an address is past a multiple of 16.
PCO_HOST_DEVICE int misalignment(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes;
}

// A vector of these numbers, each rounded to T.
template <typename T>
__device__ inline Vector<T> round_to(const Accumulator<T> (&values)[Vector<T>::kSize]) {
  Vector<T> vector{};
#if PCO_PTX >= 800
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const float low = values[2 * w], high = values[2 * w + 1];
      if (std::is_same_v<T, BFloat16>) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(vector.words[w]) : "f"(high), "f"(low));
      } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(vector.words[w]) : "f"(high), "f"(low));
      }
    }
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < Vector<T>::kSize; ++i) vector.set(i, static_cast<T>(values[i]));
  }
  return vector;
}

template <typename T>
__device__ inline Vector<T> load_aligned(const T* from) {
  return bit_cast<Vector<T>>(*reinterpret_cast<const uint4*>(from));
}

// From Hopper on, asks for aligned vectors to be brought into the L2 cache.
__device__ inline void prefetch([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if PCO_PTX >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The same for the bytes around one address. It is much quicker to issue.
__device__ inline void prefetch_line([[maybe_unused]] const void* address) {
#if PCO_PTX >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

template <typename T>
__device__ inline void store_aligned(T* to, const Vector<T>& vector) {
  *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(vector);
}

}  // namespace pco::gpu
