// A team of lanes takes some heads of one token, and each lane one run of them, whose turns it
// computes once. The two channels of a pair meet in shared memory.
#include "transformer/append.h"
#include "transformer/runs_gpu.cuh"

namespace pco::transformer {
namespace {

constexpr int kThreads = 128;

struct Teams {
  int size, n_head;  // The lanes and the heads of each.
  uint32_t per_token;
};

// Calls `function` with a typed pointer into the array.
template <typename Function>
__device__ inline void visit(Floats array, int64_t offset, Function function) {
  if (array.type == FloatType::kFloat32) return function(static_cast<float*>(array.data) + offset);
  if (array.type == FloatType::kFloat16)
    return function(static_cast<Float16*>(array.data) + offset);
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
__global__ void __launch_bounds__(kThreads) append_kernel(Append work, Teams teams) {
  __shared__ float channels[kRun * kThreads];  // A thread's i-th is at i * kThreads + the thread.
  const uint32_t team = blockIdx.x * (kThreads / teams.size) + threadIdx.x / teams.size;
  const uint32_t n_row = work.n_batch * work.n_token, row = min(team / teams.per_token, n_row - 1);
  const int batch = row / work.n_token, token = row % work.n_token;
  const int first_head = team % teams.per_token * teams.n_head;
  const int n_head =
      team / teams.per_token < n_row ? min(teams.n_head, work.n_all() - first_head) : 0;
  const int member = threadIdx.x % teams.size, first = member * kRun, size = work.qkv.size;
  const int64_t from = work.qkv.offset(batch, token, first_head) + first;
  gpu::wait_for_previous_kernel();
  if (kAligned && member == 0 && n_head > 0) {
    visit(work.qkv.values, from,
          [&](auto* heads) { gpu::prefetch(heads, n_head * size * sizeof(*heads)); });
  }

  // A pair's second channel is its first with the opposite angle.
  const int position = work.position(batch, token), n = work.n_pair;
  Turn turns[kRun];
  int partners[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int own = first + i;
    const bool is_second = work.is_interleaved ? own % 2 : own >= n;
    const uint32_t other = work.is_interleaved ? own ^ 1 : is_second ? own - n : own + n;
    const int pair = work.is_interleaved ? own / 2 : min<int>(own, other);
    partners[i] = other % kRun * kThreads + threadIdx.x - member + other / kRun;
    turns[i] = turn_at(position, own < 2 * n ? work.frequencies[pair] : 0, work.scale);
    if (is_second) turns[i].sin = -turns[i].sin;
  }

  for (int h = 0; h < teams.n_head; ++h) {
    const int count = h < n_head ? size - first : 0;
    float x[kRun], squares = 0;
    load<kAligned>(work.qkv.values, from + h * size, count, x);
    const Append::Head head = work.head(batch, token, position, first_head + h);
#pragma unroll
    for (int i = 0; i < kRun; ++i) squares += x[i] * x[i];
    for (int distance = teams.size / 2; distance > 0; distance /= 2) {
      squares += gpu::shuffle_xor(squares, distance);
    }
    if (head.weight.data) {
      float weight[kRun];
      load<kAligned>(head.weight, first, count, weight);
      const float factor = work.norm_factor(squares);
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] = x[i] * factor * weight[i];
    }
    gpu::sync_warp();
#pragma unroll
    for (int i = 0; i < kRun; ++i) channels[i * kThreads + threadIdx.x] = x[i];
    gpu::sync_warp();
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (head.turns && first + i < 2 * n) x[i] = turns[i].first(x[i], channels[partners[i]]);
    }
    visit(head.to, head.offset + first, [&](auto* to) {
      Run<std::remove_pointer_t<decltype(to)>, kAligned> run;
      run.fill([&](int i) { return position < 0 ? 0 : x[i]; });
      run.store(to, head.to.data ? count : 0);
    });
  }
}

}  // namespace

void append(Gpu device, const Append& work) {
  // Few tokens need a team for each head. With many, longer loops share the cost of the turns.
  constexpr int64_t kEnoughTeams = 8192, kMaxHeads = 20;
  const int64_t n_row = int64_t{work.n_batch} * work.n_token;
  Teams teams{1 << bit_width(ceil_div(work.qkv.size, kRun) - 1)};
  teams.per_token =
      ceil_div(work.n_all(), clamp<int64_t>(n_row * work.n_all() / kEnoughTeams, 1, kMaxHeads));
  teams.n_head = ceil_div(work.n_all(), teams.per_token);
  const bool is_aligned =
      has_aligned_runs(work.qkv.size, {work.qkv.values.data, work.k.values.data, work.v.values.data,
                                       work.weights[0].data, work.weights[1].data});
  gpu::launch(device, {ceil_div(n_row * teams.per_token * teams.size, kThreads), kThreads},
              is_aligned ? append_kernel<true> : append_kernel<false>, work, teams);
}

}  // namespace pco::transformer
