// A run is 8 adjacent elements of a row: one vector in 16 bits, and two in float32.
#pragma once

#include <initializer_list>

#include "gpu/vector_access.cuh"

namespace pco::transformer {

constexpr int kRun = 8;

// With `kAligned`, every run is whole or absent, and starts at a multiple of 16 bytes.
template <typename T, bool kAligned>
class Run {
 public:
  // Of its elements, only the first `count` exist, and the others read as 0. It may be negative.
  __device__ void load(const T* from, int count) {
    gpu::load<kAligned>(vectors_,
                        [&](int v) { return gpu::Span<T>{from + v * kSize, count - v * kSize}; });
  }

  // Loads run i from `span_of(i)`, with all of them in flight together.
  template <int kCount, typename SpanOf>
  __device__ static void load_all(Run (&runs)[kCount], SpanOf span_of) {
    constexpr int kVectors = kRun / kSize;
    gpu::Vector<T> vectors[kCount * kVectors];
    gpu::load<kAligned>(vectors, [&](int v) {
      const gpu::Span<T> run = span_of(v / kVectors);
      return gpu::Span<T>{run.data + v % kVectors * kSize, run.count - v % kVectors * kSize};
    });
#pragma unroll
    for (int v = 0; v < kCount * kVectors; ++v)
      runs[v / kVectors].vectors_[v % kVectors] = vectors[v];
  }

  __device__ void store(T* to, int count) const {
#pragma unroll
    for (int v = 0; v < kRun / kSize; ++v) {
      gpu::store<kAligned>(to + v * kSize, vectors_[v], count - v * kSize);
    }
  }

  __device__ float operator[](int i) const { return float(vectors_[i / kSize].get(i % kSize)); }

  // Sets each element to `value(i)`, rounded to T.
  template <typename Value>
  __device__ void fill(Value value) {
#pragma unroll
    for (int v = 0; v < kRun / kSize; ++v) {
      float values[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = value(v * kSize + i);
      vectors_[v] = gpu::round_to<T>(values);
    }
  }

 private:
  static constexpr int kSize = gpu::Vector<T>::kSize;
  gpu::Vector<T> vectors_[kRun / kSize];
};

// Adjacent floats at an aligned address.
template <int kCount>
struct alignas(min(4 * kCount, 16)) Pack {
  float values[kCount];

  __device__ static Pack at(const float* first) { return *reinterpret_cast<const Pack*>(first); }
  __device__ float operator[](int i) const { return values[i]; }
};

// Whether all these arrays have aligned runs, if each row is cut into runs at multiples of
// `length`. An array may be null.
inline bool has_aligned_runs(int length, std::initializer_list<const void*> arrays) {
  for (const void* array : arrays) {
    if (gpu::misalignment(array) != 0) return false;
  }
  return length % kRun == 0;
}

// Calls `function` with a value of the type, and with whether the runs are aligned.
template <typename Function>
void visit_runs(FloatType type, int length, std::initializer_list<const void*> arrays,
                Function function) {
  const bool is_aligned = has_aligned_runs(length, arrays);
  visit_up_to_float32(type, [&](auto element) {
    visit_bool(is_aligned, [&](auto aligned) { function(element, aligned); });
  });
}

}  // namespace pco::transformer
