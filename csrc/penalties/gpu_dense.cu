// One pass in 16-byte vectors, limited by memory bandwidth. Penalties are read where they lie.
#include "common/vector_access.cuh"
#include "penalties/kernels.h"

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
                             int64_t* bad_from_end) {
  int bad = -1;
#pragma unroll
  for (int i = Vector<P>::kSize - 1; i >= 0; --i) {
    if (!is_scaling_penalty(static_cast<float>(penalties.get(i)))) bad = i;
  }
  if (bad >= 0 && start + bad < size) atomic_max(bad_from_end, size - start - bad);
}

template <typename T, typename P, bool kWhole, bool kGradient>
__global__ void __launch_bounds__(kThreads) scale_kernel(Dense work) {
  gpu::begin_kernel();
  constexpr int kWidth = Vector<T>::kSize, kPart = Vector<P>::kSize, kParts = kWidth / kPart;
  const auto start = [](int v) { return vector_start<T>(v); };
  const auto part_start = [&](int i) { return start(i / kParts) + i % kParts * kPart; };
  Vector<T> values[kVectors], logits[kVectors];
  Vector<P> penalties[kVectors * kParts] = {};
  gpu::load<kWhole>(values, static_cast<const T*>(work.values), work.size, start);
  if (kGradient) gpu::load<kWhole>(logits, static_cast<const T*>(work.logits), work.size, start);
  if (work.penalties.data) gpu::load<kWhole>(penalties, work.penalties, work.size, part_start);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (kWhole && start(v) >= work.size) break;
    float results[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float value = static_cast<float>(values[v].get(i));
      const float penalty =
          work.penalties.data ? static_cast<float>(penalties[v * kParts + i / kPart].get(i % kPart))
                              : work.number;
      results[i] = scale(value, kGradient ? static_cast<float>(logits[v].get(i)) : value, penalty);
    }
    gpu::store<kWhole>(static_cast<T*>(work.out) + start(v), gpu::round_to<T>(results),
                       work.size - start(v));
  }
  if (kGradient || !work.bad_from_end) return;
#pragma unroll
  for (int i = 0; i < kVectors * kParts; ++i) {
    check(penalties[i], part_start(i), work.size, work.bad_from_end);
  }
}

template <typename P>
__global__ void __launch_bounds__(kThreads)
    check_kernel(const P* penalties, int64_t size, int64_t* bad_from_end) {
  gpu::begin_kernel();
  Vector<P> own[kVectors];
  gpu::load<false>(own, penalties, size, [](int v) { return vector_start<P>(v); });
#pragma unroll
  for (int v = 0; v < kVectors; ++v) check(own[v], vector_start<P>(v), size, bad_from_end);
}

template <typename T, typename P>
void launch_scale(Gpu device, const Dense& work) {
  const bool whole = gpu::is_whole(static_cast<const T*>(work.values), work.size) &&
                     gpu::misalignment(work.logits) == 0 &&
                     (!work.penalties.data || gpu::is_whole<P>(work.penalties));
  visit_bool(work.logits != nullptr, [&](auto gradient) {
    constexpr bool kGradient = decltype(gradient)::value;
    gpu::launch(device, grid_for<T>(work.size),
                whole ? scale_kernel<T, P, true, kGradient> : scale_kernel<T, P, false, kGradient>,
                work);
  });
}

}  // namespace

void scale_all(Gpu device, const Dense& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    work.float32_penalties ? launch_scale<T, float>(device, work)
                           : launch_scale<T, T>(device, work);
  });
}

void check_all(Gpu device, Floats penalties, int64_t size, int64_t* bad_from_end) {
  visit_up_to_float32(penalties.type, [&](auto element) {
    using P = decltype(element);
    gpu::launch(device, grid_for<P>(size), check_kernel<P>, static_cast<const P*>(penalties.data),
                size, bad_from_end);
  });
}

}  // namespace pco::penalties
