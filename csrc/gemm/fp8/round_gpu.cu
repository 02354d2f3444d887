// Eight lanes share a group. Memory is the limit, or with few rows the launch.
#include "gemm/fp8/round.h"
#include "gpu/vector_access.cuh"

namespace pco::gemm::fp8 {
namespace {

constexpr int kThreads = 256, kLanes = 8, kOwn = kGroup / kLanes;

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) round_kernel(Round work, Divisor row_groups) {
  using Vector = gpu::Vector<T>;
  constexpr int kSize = Vector::kSize;
  const int64_t group = gpu::thread_in_grid() / kLanes, row = row_groups.divide(group);
  const int64_t column = (group - row * row_groups.value()) * kGroup + threadIdx.x % kLanes * kOwn;
  const int64_t first = row * work.width + column;
  const int count = row < work.n_row ? min<int64_t>(work.width - column, kOwn) : 0;
  gpu::wait_for_previous_kernel();
  Vector x[kOwn / kSize];
  gpu::load<kAligned>(x, [&](int v) {
    return gpu::Span<T>{static_cast<const T*>(work.x) + first + v * kSize, count - v * kSize};
  });
  const auto element = [&](int i) { return static_cast<float>(x[i / kSize].get(i % kSize)); };
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) amax = max(amax, formats::magnitude_bits(element(i)));
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    amax = max(amax, gpu::shuffle_xor(amax, distance));
  if (count <= 0) return;
  const Rounder rounder(work.codec, amax);
  if (work.scales) {
    if (threadIdx.x % kLanes == 0) work.scales[group] = rounder.scale();
    gpu::Vector<uint8_t> codes = {};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) codes.set(i, rounder.code(element(i)));
    return gpu::store_aligned(static_cast<uint8_t*>(work.out) + first, codes);
  }
#pragma unroll
  for (int v = 0; v < kOwn / kSize; ++v) {
    float values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = rounder.value<T>(element(v * kSize + i));
    gpu::store<kAligned>(static_cast<T*>(work.out) + first + v * kSize, gpu::round_to<T>(values),
                         count - v * kSize);
  }
}

}  // namespace

void round(Gpu device, const Round& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    const bool is_aligned = gpu::is_vector_aligned(static_cast<const T*>(work.x), work.width);
    gpu::launch(device, {ceil_div(work.n_row * work.row_groups() * kLanes, kThreads), kThreads},
                is_aligned ? round_kernel<T, true> : round_kernel<T, false>, work,
                Divisor(work.row_groups()));
  });
}

}  // namespace pco::gemm::fp8
