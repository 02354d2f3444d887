// A block takes some heads of one token, and computes its turns once. A team of lanes has a head,
// and each lane one run of it. The two channels of a pair meet in shared memory.
#include "transformer/append.h"
#include "transformer/runs_gpu.cuh"

namespace pco::transformer {
namespace {

constexpr int kThreads = 256, kMaxPairs = kMaxAttentionHeadSize / 2;

// Calls `function` with a typed pointer into the array.
template <typename Function>
__device__ inline void visit(Floats array, int64_t offset, Function function) {
  if (array.type == FloatType::kFloat32) return function(static_cast<float*>(array.data) + offset);
  if (array.type == FloatType::kFloat16) return function(static_cast<Float16*>(array.data) + offset);
  function(static_cast<BFloat16*>(array.data) + offset);
}

template <bool kAligned>
__device__ inline void load(Floats array, int64_t offset, int count, float (&x)[kRun]) {
  visit(array, offset, [&](auto* from) {
    Run<std::remove_pointer_t<decltype(from)>, kAligned> run;
    run.load(from, count);
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = run[i];
  });
}

template <bool kAligned>
__global__ void __launch_bounds__(kThreads) append_kernel(Append work, int team, uint32_t n_group) {
  // Both are indexed [i % kRun][i / kRun], so that adjacent lanes use adjacent banks.
  __shared__ float channels[kRun][kThreads];
  __shared__ Turn turns[kRun][kMaxPairs / kRun];
  gpu::wait_for_previous_kernel();
  const uint32_t row = blockIdx.x / n_group;
  const int batch = row / work.n_token, token = row % work.n_token;
  const int index = blockIdx.x % n_group * (kThreads / team) + threadIdx.x / team;
  const int member = threadIdx.x % team, first = member * kRun;
  const int count = index < work.n_all() ? work.qkv.size - first : 0;
  const int position = work.position(batch, token);
  const float frequency = threadIdx.x < work.n_pair ? work.frequencies[threadIdx.x] : 0;
  float x[kRun];
  load<kAligned>(work.qkv.values, work.qkv.offset(batch, token, index) + first, count, x);
  if (threadIdx.x < work.n_pair) {
    turns[threadIdx.x % kRun][threadIdx.x / kRun] = turn_at(position, frequency, work.scale);
  }

  const Append::Head head = work.head(batch, token, position, index);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) squares += x[i] * x[i];
  for (int distance = team / 2; distance > 0; distance /= 2) {
    squares += gpu::shuffle_xor(squares, distance);
  }
  if (head.weight.data) {
    float weight[kRun];
    load<kAligned>(head.weight, first, count, weight);
    const float factor = work.norm_factor(squares);
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = x[i] * factor * weight[i];
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) channels[i][threadIdx.x] = x[i];
  __syncthreads();

  if (!head.to.data) return;
  const uint32_t n = head.turns ? work.n_pair : 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint32_t own = first + i;
    if (own >= 2 * n) break;
    const bool is_second = work.is_interleaved ? own % 2 : own >= n;
    const uint32_t other = work.is_interleaved ? own ^ 1 : is_second ? own - n : own + n;
    const uint32_t pair = work.is_interleaved ? own / 2 : min(own, other);
    const float partner = channels[other % kRun][threadIdx.x - member + other / kRun];
    const Turn turn = turns[pair % kRun][pair / kRun];
    x[i] = is_second ? turn.second(partner, x[i]) : turn.first(x[i], partner);
  }
  visit(head.to, head.offset + first, [&](auto* to) {
    Run<std::remove_pointer_t<decltype(to)>, kAligned> run;
    run.fill([&](int i) { return position < 0 ? 0 : x[i]; });
    run.store(to, count);
  });
}

}  // namespace

void append(Gpu device, const Append& work) {
  const int team = 1 << bit_width(ceil_div(work.qkv.size, kRun) - 1);
  const int64_t n_group = ceil_div(work.n_all(), kThreads / team);
  const bool is_aligned = has_aligned_runs(
      work.qkv.size, {work.qkv.values.data, work.k.values.data, work.v.values.data,
                      work.weights[0].data, work.weights[1].data});
  gpu::launch(device, {n_group * work.n_batch * work.n_token, kThreads},
              is_aligned ? append_kernel<true> : append_kernel<false>, work, team, n_group);
}

}  // namespace pco::transformer
