// One pass in 16-byte vectors, limited by memory bandwidth. Penalties are read where they lie.
// `kWhole` kernels serve arrays of whole, aligned vectors. `kPlain` says that the penalties are
// too.
#include "common/vector.cuh"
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

template <typename T, typename P, bool kWhole, bool kPlain, bool kGradient>
__global__ void __launch_bounds__(kThreads) scale_kernel(Dense work) {
  gpu::begin_kernel();
  constexpr int kWidth = Vector<T>::kSize, kPart = Vector<P>::kSize, kParts = kWidth / kPart;
  Vector<T> values[kVectors] = {}, logits[kVectors] = {};
  Vector<P> penalties[kVectors][kParts] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t start = vector_start<T>(v);
    if (start >= work.size) continue;
    values[v] = gpu::load<kWhole>(static_cast<const T*>(work.values), work.size, start);
    if (kGradient)
      logits[v] = gpu::load<kWhole>(static_cast<const T*>(work.logits), work.size, start);
  }
#pragma unroll
  for (int i = 0; i < kVectors * kParts; ++i) {
    const int64_t start = vector_start<T>(i / kParts) + i % kParts * kPart;
    if (work.penalties.data && start < work.size) {
      penalties[i / kParts][i % kParts] = gpu::load<kPlain, P>(work.penalties, work.size, start);
    }
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (vector_start<T>(v) >= work.size) return;
    float results[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float value = static_cast<float>(values[v].get(i));
      const float penalty = work.penalties.data
                                ? static_cast<float>(penalties[v][i / kPart].get(i % kPart))
                                : work.number;
      results[i] = scale(value, kGradient ? static_cast<float>(logits[v].get(i)) : value, penalty);
    }
    gpu::store<kWhole>(static_cast<T*>(work.out), work.size, vector_start<T>(v),
                       gpu::round_to<T>(results));
  }
}

template <typename P>
__global__ void __launch_bounds__(kThreads)
    check_kernel(const P* penalties, int64_t size, int64_t* bad_from_end) {
  gpu::begin_kernel();
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t start = vector_start<P>(v);
    if (start >= size) return;
    const Vector<P> own = gpu::load<false>(penalties, size, start);
    int bad = -1;
#pragma unroll
    for (int i = Vector<P>::kSize - 1; i >= 0; --i) {
      if (!is_scaling_penalty(static_cast<float>(own.get(i)))) bad = i;
    }
    if (bad >= 0 && start + bad < size) atomic_max(bad_from_end, size - start - bad);
  }
}

template <typename T, typename P>
void launch_scale(Gpu device, const Dense& work) {
  const bool whole = gpu::is_whole(static_cast<const T*>(work.values), work.size) &&
                     gpu::misalignment(work.logits) == 0;
  const bool plain = !work.penalties.data || (work.penalties.map.is_identity() &&
                                              gpu::misalignment(work.penalties.data) == 0);
  visit_bool(work.logits != nullptr, [&](auto gradient) {
    constexpr bool kGradient = decltype(gradient)::value;
    const auto kernel = !whole  ? scale_kernel<T, P, false, false, kGradient>
                        : plain ? scale_kernel<T, P, true, true, kGradient>
                                : scale_kernel<T, P, true, false, kGradient>;
    gpu::launch(device, grid_for<T>(work.size), kernel, work);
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
