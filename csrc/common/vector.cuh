// 16-byte accesses, the widest that a thread has, for arrays of any length and alignment.
#pragma once

#include "common/broadcast.h"
#include "common/gpu.cuh"
#include "common/numbers.h"

namespace pco::gpu {

constexpr int kVectorBytes = 16;

// Index it with constants only, or it leaves the registers.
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

 private:
  using Bits = Unsigned<sizeof(T)>;
  static constexpr int kPerWord = greater<int>(4 / sizeof(T), 1);
  __device__ static int shift(int i) { return i % kPerWord * 8 * sizeof(T); }
};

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
    return vector;
  }
#endif
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) vector.set(i, static_cast<T>(values[i]));
  return vector;
}

// Whether an array consists of whole, aligned vectors, as the `kWhole` forms below assume.
template <typename T>
bool is_whole(const T* data, int64_t size) {
  return misalignment(data) == 0 && size % Vector<T>::kSize == 0;
}

template <typename T>
__device__ inline Vector<T> load_aligned(const T* from) {
  return bit_cast<Vector<T>>(*reinterpret_cast<const uint4*>(from));
}

template <typename T>
__device__ inline void store_aligned(T* to, const Vector<T>& vector) {
  *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(vector);
}

// Two aligned loads and a shift. Reads up to 15 bytes on either side of the vector.
template <typename T>
__device__ inline Vector<T> load_shifted(const T* from) {
  const int offset = misalignment(from);
  const auto* aligned =
      reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(from) - offset);
  const uint4 low = aligned[0], high = aligned[offset != 0];
  uint32_t w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = offset & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = offset & 4 ? w[i + 1] : w[i];
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    vector.words[i] = sizeof(T) >= 4 ? w[i] : (w[i] | uint64_t{w[i + 1]} << 32) >> offset % 4 * 8;
  }
  return vector;
}

// A vector of `element(0)`, `element(1)` and so on. For rare cases: it is built by shifting, in a
// loop that is not unrolled, to keep it out of the way of the common ones.
template <typename T, typename Element>
__device__ inline Vector<T> assemble(Element element) {
  constexpr int kBits = 8 * sizeof(T);
  uint64_t low = 0, high = 0;
#pragma unroll 1
  for (int i = 0; i < Vector<T>::kSize; ++i) {
    const uint64_t next = bit_cast<Unsigned<sizeof(T)>>(static_cast<T>(element(i)));
    if constexpr (kBits == 64) {
      low = high, high = next;
    } else {
      low = low >> kBits | high << (64 - kBits), high = high >> kBits | next << (64 - kBits);
    }
  }
  return {{uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)}};
}

// Elements `index` and after of an array. Those outside it come as zeros.
template <bool kWhole, typename T>
__device__ inline Vector<T> load(const T* data, int64_t size, int64_t index) {
  constexpr int kSize = Vector<T>::kSize;
  if (kWhole) return load_aligned(data + index);
  if (index >= kSize && index + 2 * kSize <= size) return load_shifted(data + index);
  return assemble<T>(
      [&](int i) { return index + i >= 0 && index + i < size ? data[index + i] : T{}; });
}

// The same from an array broadcast to `size` elements. `kWhole` also says that it is not broadcast.
template <bool kWhole, typename T>
__device__ inline Vector<T> load(const Broadcast& array, int64_t size, int64_t index) {
  const T* data = static_cast<const T*>(array.data);
  if (kWhole) return load_aligned(data + index);
  const IndexMap::Run run = array.map.run(index);
  if (run.length < Vector<T>::kSize) {
    return assemble<T>([&](int i) { return index + i < size ? data[array.map(index + i)] : T{}; });
  }
  if (array.map.strides[0] != 0) return load<false>(data, array.size, run.offset);
  const T repeated = data[run.offset];
  Vector<T> vector{};
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) vector.set(i, repeated);
  return vector;
}

// Writes the elements that fall inside the array. `index` is not negative.
template <bool kWhole, typename T>
__device__ inline void store(T* data, int64_t size, int64_t index, const Vector<T>& vector) {
  if (kWhole || (misalignment(data + index) == 0 && index + Vector<T>::kSize <= size)) {
    return store_aligned(data + index, vector);
  }
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) {
    if (index + i < size) data[index + i] = vector.get(i);
  }
}

}  // namespace pco::gpu
