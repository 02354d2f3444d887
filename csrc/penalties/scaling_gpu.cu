// One pass in 16-byte vectors, limited by memory bandwidth. Penalties are never expanded.
#include "gpu/vector_access.cuh"
#include "penalties/scaling.h"

namespace pco::penalties {
namespace {

using gpu::Vector;
constexpr int kThreads = 128;
constexpr int kVectors = 2;

template <typename T>
__device__ inline int64_t vector_start(int v) {
  return ((int64_t{blockIdx.x} * kVectors + v) * kThreads + threadIdx.x) * Vector<T>::kSize;
}

template <typename T>
gpu::Grid grid_for(int64_t size) {
  return {ceil_div(size, kThreads * kVectors * Vector<T>::kSize), kThreads};
}

template <typename P>
__device__ inline void check(const Vector<P>& penalties, int64_t start, int64_t size,
                             FirstInvalid invalid) {
  int bad = -1;
#pragma unroll
  for (int i = Vector<P>::kSize - 1; i >= 0; --i) {
    if (!is_scaling_penalty(static_cast<float>(penalties.get(i)))) bad = i;
  }
  if (bad >= 0 && start + bad < size) invalid.report(start + bad);
}

// The penalties of a thread's vectors, of type P.
template <typename T, typename P, bool kAligned>
struct ByElement {
  static constexpr int kPart = Vector<P>::kSize, kParts = Vector<T>::kSize / kPart;
  static constexpr bool kLoadsFirst = false;
  Vector<P> parts[kVectors * kParts] = {};

  __device__ static int64_t start(int i) {
    return vector_start<T>(i / kParts) + i % kParts * kPart;
  }

  __device__ void load(const Scaling& work) {
    gpu::load<kAligned>(parts, work.penalties, work.size, [](int i) { return start(i); });
  }

  __device__ float get(int v, int i) const {
    return static_cast<float>(parts[v * kParts + i / kPart].get(i % kPart));
  }

  __device__ void check_all(const Scaling& work) const {
#pragma unroll
    for (int i = 0; i < kVectors * kParts; ++i) check(parts[i], start(i), work.size, work.invalid);
  }
};

// The same for one number, or for a penalty for each row. A vector may straddle two rows, as with a
// vocabulary of odd size, but not three.
template <typename T, bool kAligned>
struct ByRow {
  static constexpr bool kLoadsFirst = true;  // Nothing waits for these loads until `get`.
  bool are_float32;
  uint32_t first[kVectors], second[kVectors];
  int splits[kVectors];

  __device__ void load(const Scaling& work) {
    const void* data = work.penalties.data;
    const IndexMap& map = work.penalties.map;
    are_float32 = !data || work.float32_penalties;
    const auto at = [&](int64_t offset) -> uint32_t {
      if (are_float32) return static_cast<const uint32_t*>(data)[offset];
      return static_cast<const Unsigned<sizeof(T)>*>(data)[offset];
    };
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int64_t start = vector_start<T>(v);
      first[v] = second[v] = bit_cast<uint32_t>(work.number), splits[v] = Vector<T>::kSize;
      if (!data || start >= work.size) continue;
      const IndexMap::Segment segment = map.segment(start);
      first[v] = at(segment.offset);
      if (kAligned || segment.length >= Vector<T>::kSize || start + segment.length >= work.size)
        continue;
      second[v] = at(map(start + segment.length)), splits[v] = segment.length;
    }
  }

  __device__ float get(int v, int i) const {
    const auto number = [&](uint32_t bits) {
      return are_float32 ? bit_cast<float>(bits) : static_cast<float>(Vector<T>{{bits}}.get(0));
    };
    const float own = number(first[v]), next = number(second[v]);
    return kAligned || i < splits[v] ? own : next;
  }

  // Only penalties of the logits' size are checked in this pass.
  __device__ void check_all(const Scaling&) const {}
};

template <typename T, typename Penalties, bool kAligned, bool kGradient>
__global__ void __launch_bounds__(kThreads) scale_kernel(Scaling work) {
  gpu::wait_for_previous_kernel();
  constexpr int kWidth = Vector<T>::kSize;
  const auto start = [](int v) { return vector_start<T>(v); };
  Vector<T> values[kVectors], logits[kVectors];
  Penalties penalties;
  if (Penalties::kLoadsFirst) penalties.load(work);
  gpu::load<kAligned>(values, static_cast<const T*>(work.values), work.size, start);
  if (kGradient) gpu::load<kAligned>(logits, static_cast<const T*>(work.logits), work.size, start);
  if (!Penalties::kLoadsFirst) penalties.load(work);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (kAligned && start(v) >= work.size) break;
    float results[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float value = static_cast<float>(values[v].get(i));
      results[i] = scale(value, kGradient ? static_cast<float>(logits[v].get(i)) : value,
                         penalties.get(v, i));
    }
    gpu::store<kAligned>(static_cast<T*>(work.out) + start(v), gpu::round_to<T>(results),
                         work.size - start(v));
  }
  if (!kGradient && work.invalid) penalties.check_all(work);
}

template <typename P>
__global__ void __launch_bounds__(kThreads)
    check_kernel(const P* penalties, int64_t size, FirstInvalid invalid) {
  gpu::wait_for_previous_kernel();
  Vector<P> own[kVectors];
  gpu::load<false>(own, penalties, size, [](int v) { return vector_start<P>(v); });
#pragma unroll
  for (int v = 0; v < kVectors; ++v) check(own[v], vector_start<P>(v), size, invalid);
}

template <typename T, bool kAligned, bool kGradient>
auto kernel_for(const Scaling& work) {
  const IndexMap& map = work.penalties.map;
  if (!work.penalties.data || (map.strides[0] == 0 && map.sizes[0].value() >= Vector<T>::kSize)) {
    return &scale_kernel<T, ByRow<T, kAligned>, kAligned, kGradient>;
  }
  return work.float32_penalties
             ? &scale_kernel<T, ByElement<T, float, kAligned>, kAligned, kGradient>
             : &scale_kernel<T, ByElement<T, T, kAligned>, kAligned, kGradient>;
}

}  // namespace

void scale_all(Gpu device, const Scaling& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    // Rows that are full vectors of T are also full vectors of float32.
    const bool aligned = gpu::is_vector_aligned(static_cast<const T*>(work.values), work.size) &&
                         gpu::misalignment(work.logits) == 0 &&
                         (!work.penalties.data || gpu::is_vector_aligned<T>(work.penalties));
    visit_bool(work.logits != nullptr, [&](auto gradient) {
      constexpr bool kGradient = decltype(gradient)::value;
      gpu::launch(
          device, grid_for<T>(work.size),
          aligned ? kernel_for<T, true, kGradient>(work) : kernel_for<T, false, kGradient>(work),
          work);
    });
  });
}

void check_all(Gpu device, Floats penalties, int64_t size, FirstInvalid invalid) {
  visit_up_to_float32(penalties.type, [&](auto element) {
    using P = decltype(element);
    gpu::launch(device, grid_for<P>(size), check_kernel<P>, static_cast<const P*>(penalties.data),
                size, invalid);
  });
}

}  // namespace pco::penalties
