// Loads and stores of vectors in arrays of any length and alignment. A full, aligned vector is one
// 16-byte access, and any other is accessed by elements. No byte outside the array is touched.
//
// With `kAligned`, the caller promises `is_vector_aligned`, and the second case is not compiled.
#pragma once

#include "core/broadcast.h"
#include "gpu/vector.cuh"

namespace pco::gpu {

// Whether an array starts and ends at multiples of 16 bytes.
template <typename T>
bool is_vector_aligned(const T* data, int64_t size) {
  return misalignment(data) == 0 && size % Vector<T>::kSize == 0;
}

// For a broadcast array, it is the innermost axis that must consist of full vectors.
template <typename T>
bool is_vector_aligned(const Broadcast& array) {
  return is_vector_aligned(static_cast<const T*>(array.data), array.map.sizes[0].value());
}

// Where a vector starts, and how many elements may be read from there. The count may be negative.
template <typename T>
struct Span {
  const T* data;
  int64_t count;
};

// Loads vector v from `span_of(v)`, and pads it with zeros. All 16-byte loads are issued first, so
// that they are in flight together.
template <bool kAligned, typename T, int kCount, typename SpanOf>
__device__ inline void load(Vector<T> (&vectors)[kCount], SpanOf span_of) {
  const auto is_one_load = [](Span<T> span) {
    return kAligned ? span.count > 0
                    : span.count >= Vector<T>::kSize && misalignment(span.data) == 0;
  };
#pragma unroll
  for (int v = 0; v < kCount; ++v) {
    vectors[v] = {};
    if (is_one_load(span_of(v))) vectors[v] = load_aligned(span_of(v).data);
  }
#pragma unroll
  for (int v = 0; v < kCount; ++v) {
    const Span<T> span = span_of(v);
    if (kAligned || span.count <= 0 || is_one_load(span)) continue;
    const int count = min<int64_t>(span.count, Vector<T>::kSize);
    vectors[v] = {};
#pragma unroll
    for (int i = 0; i < Vector<T>::kSize; ++i) vectors[v].set(i, i < count ? span.data[i] : T{});
  }
}

// Loads vector v from `data + index_of(v)`. An index of `size` or more gives zeros.
template <bool kAligned, typename T, int kCount, typename IndexOf>
__device__ inline void load(Vector<T> (&vectors)[kCount], const T* data, int64_t size,
                            IndexOf index_of) {
  load<kAligned>(vectors, [&](int v) { return Span<T>{data + index_of(v), size - index_of(v)}; });
}

// For a vector that crosses the end of a broadcast array's innermost axis. That is rare, so the
// loop is not unrolled. It shifts each element in from the top, to need no run-time index.
template <typename T>
__device__ inline Vector<T> load_across_rows(const Broadcast& array, int64_t size, int64_t index) {
  unsigned __int128 bits = 0;
#pragma unroll 1
  for (int64_t i = index; i < index + Vector<T>::kSize; ++i) {
    const auto next =
        i < size ? static_cast<const Unsigned<sizeof(T)>*>(array.data)[array.map(i)] : 0;
    bits = bits >> 8 * sizeof(T) | static_cast<unsigned __int128>(next) << (128 - 8 * sizeof(T));
  }
  return bit_cast<Vector<T>>(bits);
}

// Loads vector v from index `index_of(v)` of an array that is broadcast to `size` elements.
template <bool kAligned, typename T, int kCount, typename IndexOf>
__device__ inline void load(Vector<T> (&vectors)[kCount], const Broadcast& array, int64_t size,
                            IndexOf index_of) {
  const T* data = static_cast<const T*>(array.data);
  if (array.map.is_identity()) return load<kAligned>(vectors, data, size, index_of);
  Span<T> spans[kCount];
#pragma unroll
  for (int v = 0; v < kCount; ++v) {
    const IndexMap::Segment segment = array.map.segment(index_of(v));
    const bool in_one_row = index_of(v) < size && (kAligned || segment.length >= Vector<T>::kSize);
    spans[v] = {data + segment.offset, in_one_row ? Vector<T>::kSize : 0};
  }
  if (array.map.strides[0] == 0) {
    T repeated[kCount];
#pragma unroll
    for (int v = 0; v < kCount; ++v) repeated[v] = spans[v].count > 0 ? *spans[v].data : T{};
#pragma unroll
    for (int v = 0; v < kCount; ++v) vectors[v] = Vector<T>::filled(repeated[v]);
  } else {
    load<kAligned>(vectors, [&](int v) { return spans[v]; });
  }
#pragma unroll
  for (int v = 0; v < kCount; ++v) {
    if (kAligned || spans[v].count > 0 || index_of(v) >= size) continue;
    vectors[v] = load_across_rows<T>(array, size, index_of(v));
  }
}

// Writes a vector's first `count` elements, or all if it has fewer. The count may be negative.
template <bool kAligned, typename T>
__device__ inline void store(T* to, const Vector<T>& vector, int64_t count) {
  if (kAligned ? count > 0 : count >= Vector<T>::kSize && misalignment(to) == 0) {
    store_aligned(to, vector);
  } else if (!kAligned && count > 0) {
    const int n = min<int64_t>(count, Vector<T>::kSize);
#pragma unroll
    for (int i = 0; i < Vector<T>::kSize; ++i) {
      if (i < n) to[i] = vector.get(i);
    }
  }
}

}  // namespace pco::gpu
