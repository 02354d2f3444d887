// Loads and stores of vectors in arrays of any length and alignment. Except for some broadcast
// arrays, nearly all become aligned 16-byte accesses. None touches a byte outside its array.
//
// `kWhole` promises that the array consists of whole, aligned vectors: see `is_whole`.
#pragma once

#include "common/broadcast.h"
#include "common/vector.cuh"

namespace pco::gpu {

template <typename T>
bool is_whole(const T* data, int64_t size) {
  return misalignment(data) == 0 && size % Vector<T>::kSize == 0;
}

// A broadcast array is whole if no vector crosses the end of its innermost axis.
template <typename T>
bool is_whole(const Broadcast& array) {
  return is_whole(static_cast<const T*>(array.data), array.map.sizes[0].value());
}

// The most aligned vectors that a row of a matrix touches.
template <typename T>
int64_t vectors_under_rows(const T* data, int64_t width) {
  return ceil_div(width + (is_whole(data, width) ? 0 : Vector<T>::kSize - 1), Vector<T>::kSize);
}

// The word that starts `bits` into `low`, up to 32, and goes on in `high`.
__device__ inline uint32_t join(uint32_t low, uint32_t high, int bits) {
  return (low | uint64_t{high} << 32) >> bits;
}

// The vector that starts `offset` bytes into `low`, and goes on in `high`.
template <typename T>
__device__ inline Vector<T> join(const Vector<T>& low, const Vector<T>& high, int offset) {
  uint32_t w[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) w[i] = low.words[i], w[i + 4] = high.words[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = offset & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = offset & 4 ? w[i + 1] : w[i];
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    vector.words[i] = sizeof(T) >= 4 ? w[i] : join(w[i], w[i + 1], (offset & 3) * 8);
  }
  return vector;
}

// The address of a vector if the aligned ones that it lies in are inside the array, or else null.
template <typename T>
__device__ inline const T* inside(const T* data, int64_t size, int64_t index) {
  const int lead = lead_of(data + index);
  const bool fits = index >= lead && index - lead + (lead ? 2 : 1) * Vector<T>::kSize <= size;
  return fits ? data + index : nullptr;
}

// Loads each vector whose `address(v)` is not null, and returns a bit for each of the others. All
// the loads start before any is used.
template <typename T, int kCount, typename Address>
__device__ inline uint32_t load_inside(Vector<T> (&vectors)[kCount], Address address) {
  Vector<T> high[kCount] = {};
  int offsets[kCount];
  uint32_t missing = 0;
#pragma unroll
  for (int v = 0; v < kCount; ++v) {
    const T* from = address(v);
    offsets[v] = misalignment(from);
    const T* aligned = from - offsets[v] / sizeof(T);
    vectors[v] = {};
    if (from) vectors[v] = load_aligned(aligned);
    if (offsets[v]) high[v] = load_aligned(aligned + Vector<T>::kSize);
    missing |= (from == nullptr) << v;
  }
#pragma unroll
  for (int v = 0; v < kCount; ++v) {
    if (offsets[v]) vectors[v] = join(vectors[v], high[v], offsets[v]);
  }
  return missing;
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

// Vector v gets the elements from `index_of(v)` on. Those outside the array come as zeros, so an
// index of `size` loads nothing.
template <bool kWhole, typename T, int kCount, typename IndexOf>
__device__ inline void load(Vector<T> (&vectors)[kCount], const T* data, int64_t size,
                            IndexOf index_of) {
  if constexpr (kWhole) {
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      vectors[v] = {};
      if (index_of(v) < size) vectors[v] = load_aligned(data + index_of(v));
    }
  } else {
    const uint32_t missing =
        load_inside(vectors, [&](int v) { return inside(data, size, index_of(v)); });
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      const int64_t index = index_of(v);
      if (!(missing >> v & 1) || index >= size) continue;
      vectors[v] = assemble<T>(
          [&](int i) { return index + i >= 0 && index + i < size ? data[index + i] : T{}; });
    }
  }
}

// `inside` for an array that is broadcast. A vector of one repeated element has no such address.
template <typename T>
__device__ inline const T* inside(const Broadcast& array, int64_t index) {
  const IndexMap::Run run = array.map.run(index);
  if (run.length < Vector<T>::kSize || array.map.strides[0] == 0) return nullptr;
  return inside(static_cast<const T*>(array.data), array.size, run.offset);
}

// A vector of a broadcast array, read by elements. Those from `size` on come as zeros.
template <typename T>
__device__ inline Vector<T> load_elements(const Broadcast& array, int64_t size, int64_t index) {
  const T* data = static_cast<const T*>(array.data);
  const IndexMap& map = array.map;
  if (!map.is_small_matrix || index + Vector<T>::kSize > size) {
    IndexMap::Run run{0, 0};
    return assemble<T>([&](int i) {
      if (index + i >= size) return T{};
      run.offset += map.strides[0];
      if (--run.length <= 0) run = map.run(index + i);
      return data[run.offset];
    });
  }
  const IndexMap::Run run = map.run(index);
  const int width = map.sizes[0].value(), step = map.strides[0];
  const int jump = map.strides[1] - (width - 1) * step;
  int offset = run.offset, left = run.length;
  Vector<T> vector{};
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) {
    vector.set(i, data[offset]);
    offset += left == 1 ? jump : step;
    left = left == 1 ? width : left - 1;
  }
  return vector;
}

// `load` from an array that is broadcast to `size` elements. No index is negative.
template <bool kWhole, typename T, int kCount, typename IndexOf>
__device__ inline void load(Vector<T> (&vectors)[kCount], const Broadcast& array, int64_t size,
                            IndexOf index_of) {
  const T* data = static_cast<const T*>(array.data);
  if (array.map.is_identity()) return load<kWhole>(vectors, data, size, index_of);
  uint32_t missing = 0;
  if (!kWhole && sizeof(T) > 1 && array.map.is_small_matrix) {
    // Loading single elements of a cached row is faster than shifting vectors into line.
    missing = ~0u;
#pragma unroll
    for (int v = 0; v < kCount; ++v) vectors[v] = {};
  } else if (array.map.strides[0] == 0) {
    T repeated[kCount] = {};
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      const IndexMap::Run run = array.map.run(index_of(v));
      const bool fits = index_of(v) < size && (kWhole || run.length >= Vector<T>::kSize);
      if (fits) repeated[v] = data[run.offset];
      missing |= !fits << v;
    }
#pragma unroll
    for (int v = 0; v < kCount; ++v) vectors[v] = Vector<T>::filled(repeated[v]);
  } else if constexpr (kWhole) {
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      const T* from = data + array.map(index_of(v));
      vectors[v] = {};
      if (index_of(v) < size) vectors[v] = load_aligned(from);
    }
  } else {
    missing = load_inside(vectors, [&](int v) {
      return index_of(v) < size ? inside<T>(array, index_of(v)) : nullptr;
    });
  }
#pragma unroll
  for (int v = 0; v < kCount; ++v) {
    const int64_t index = index_of(v);
    if (kWhole || !(missing >> v & 1) || index >= size) continue;
    vectors[v] = load_elements<T>(array, size, index);
  }
}

// Writes the first `n_byte` bytes of a vector in the fewest aligned pieces: growing ones up to a
// boundary, and then shrinking ones. `n_byte` is at most 16.
__device__ inline void store_pieces(uint8_t* to, const Vector<uint8_t>& vector, int n_byte) {
  uint64_t low = vector.words[0] | uint64_t{vector.words[1]} << 32;
  uint64_t high = vector.words[2] | uint64_t{vector.words[3]} << 32;
  const auto write = [&](auto piece, bool growing) {
    constexpr int kBytes = sizeof(piece), kBits = 8 * kBytes;
    if (n_byte < kBytes || (growing && !(misalignment(to) & kBytes))) return;
    *reinterpret_cast<decltype(piece)*>(to) = low;
    to += kBytes, n_byte -= kBytes;
    if constexpr (kBits == 64) {
      low = high;
    } else {
      low = low >> kBits | high << (64 - kBits), high >>= kBits;
    }
  };
  write(uint8_t{}, true), write(uint16_t{}, true), write(uint32_t{}, true);
  write(uint64_t{}, false), write(uint64_t{}, false);
  write(uint32_t{}, false), write(uint16_t{}, false), write(uint8_t{}, false);
}

// Writes element i to `to[i]`, for each i from `first` to before `past`. All 32 lanes must call it
// together: where their vectors follow each other, they pool them into aligned ones.
template <bool kWhole, typename T>
__device__ inline void store(T* to, const Vector<T>& vector, int64_t past, int first = 0) {
  constexpr int kSize = Vector<T>::kSize;
  const bool is_full = first <= 0 && past >= kSize;
  const int offset = misalignment(to);
  if (kWhole ? past > 0 : is_full && offset == 0) store_aligned(to, vector);
  if constexpr (!kWhole) {
    const bool is_left = first < past && !(is_full && offset == 0);
    if (ballot(is_left) == 0) return;
    Vector<T> below;
#pragma unroll
    for (int w = 0; w < 4; ++w) below.words[w] = shuffle_up(vector.words[w], 1);
    const uint64_t address = reinterpret_cast<uintptr_t>(to);
    const uint64_t end_below = shuffle_up(is_full ? address + kVectorBytes : 0, 1);
    const bool pools = is_left && is_full && end_below == address;
    const int lead = offset / sizeof(T);
    if (pools) store_aligned(to - lead, join(below, vector, kVectorBytes - offset));
    const bool above_pools = ballot(pools) >> lane() >> 1 & 1;
    const int begin = pools ? kSize - lead : first;
    const int end = !is_left ? 0 : above_pools ? kSize - lead : lesser<int64_t>(past, kSize);
    if constexpr (sizeof(T) == 1) {
      if (begin < end) store_pieces(to + begin, join(vector, {}, begin), end - begin);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (i >= begin && i < end) to[i] = vector.get(i);
      }
    }
  }
}

}  // namespace pco::gpu
