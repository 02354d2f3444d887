// A block takes heads of one token, and works out that token's turns once. A team of lanes takes a
// head, and each lane one run of it. The two channels of a pair meet in shared memory.
#include "transformer/append.h"
#include "transformer/runs_gpu.cuh"

namespace pco::transformer {
namespace {

constexpr int kThreads = 128;

struct Teams {
  int shift, n_round;  // A team has 2^shift lanes, and takes a head in each round.
  Divisor token_blocks, n_token;
};

// Calls `function` with a typed pointer into the array.
template <typename Function>
__device__ inline void visit(Floats array, int64_t offset, Function function) {
  if (array.type == FloatType::kFloat32) return function(static_cast<float*>(array.data) + offset);
  if (array.type == FloatType::kFloat16)
    return function(static_cast<Float16*>(array.data) + offset);
  function(static_cast<BFloat16*>(array.data) + offset);
}

// What all heads share of one channel. A pair's second channel is its first with the opposite
// angle.
struct alignas(16) Channel {
  Turn turn;
  float weights[2];
};

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) append_kernel(Append work, Teams teams) {
  __shared__ Channel shared[kRun][kMaxAttentionHeadSize / kRun + 1];  // Padded for the banks.
  __shared__ float values[kRun * kThreads];  // A thread's i-th is at i * kThreads + the thread.
  const int row = teams.token_blocks.divide_small(blockIdx.x),
            batch = teams.n_token.divide_small(row);
  const int token = row - batch * work.n_token, n_team = kThreads >> teams.shift;
  const int member = threadIdx.x & low_bits(teams.shift), first = member * kRun;
  const int size = work.qkv.size, n = work.n_pair;
  int index = (blockIdx.x - row * int(teams.token_blocks.value())) * n_team * teams.n_round +
              (threadIdx.x >> teams.shift);
  const auto count_of = [&](int head) { return head < work.n_all() ? size - first : 0; };
  const auto partner_of = [&](int own) -> uint32_t {
    return work.is_interleaved ? own ^ 1 : own >= n ? own - n : own + n;
  };
  int partners[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const uint32_t other = partner_of(first + i);
    partners[i] = other % kRun * kThreads + threadIdx.x - member + other / kRun;
  }
#pragma unroll
  for (const Floats weight : {work.weights[0], work.weights[1]}) {
    if (weight.data && first < size)
      visit(weight, first, [](auto* own) { gpu::prefetch_line(own); });
  }
  const T* from = work.qkv.at<T>(work.qkv.offset(batch, token, index) + first);
  gpu::wait_for_previous_kernel();

  Run<T, kAligned> next;
  next.load(from, count_of(index));
  const int position = work.position(batch, token);
#pragma unroll 1
  for (uint32_t own = threadIdx.x; own < size; own += kThreads) {
    const uint32_t other = partner_of(own);
    const float frequency =
        own < 2 * n ? work.frequencies[work.is_interleaved ? own / 2 : min(own, other)] : 0;
    Channel channel{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (work.weights[i].data)
        visit(work.weights[i], own, [&](auto* weight) { channel.weights[i] = float(*weight); });
    }
    channel.turn = turn_at(position, frequency, work.scale);
    if (other < own) channel.turn.sin = -channel.turn.sin;
    shared[own % kRun][own / kRun] = channel;
  }
  __syncthreads();
  Channel channels[kRun] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (first + i < size) channels[i] = shared[i][member];
  }

#pragma unroll 1
  for (int round = 1; round <= teams.n_round; ++round, index += n_team) {
    float x[kRun], squares = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = next[i], squares += x[i] * x[i];
    next.load(from += n_team * size, round < teams.n_round ? count_of(index + n_team) : 0);
#pragma unroll
    for (int shift = 4; shift >= 0; --shift) {
      if (shift < teams.shift) squares += gpu::shuffle_xor(squares, 1 << shift);
    }
    const Append::Head head = work.head(batch, token, position, index);
    if (head.weight.data) {
      const float factor = work.norm_factor(squares);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        x[i] =
            x[i] * factor * (index < work.n_head ? channels[i].weights[0] : channels[i].weights[1]);
      }
    }
    gpu::sync_warp();
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i * kThreads + threadIdx.x] = x[i];
    gpu::sync_warp();
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (head.turns && first + i < 2 * n) x[i] = channels[i].turn.first(x[i], values[partners[i]]);
    }
    visit(head.to, head.offset + first, [&](auto* to) {
      Run<std::remove_pointer_t<decltype(to)>, kAligned> run;
      run.fill([&](int i) { return position < 0 ? 0 : x[i]; });
      run.store(to, head.to.data ? count_of(index) : 0);
    });
  }
}

}  // namespace

void append(Gpu device, const Append& work) {
  // Few tokens need a team for each head. With many, more rounds share the cost of the turns.
  constexpr int64_t kEnoughBlocks = 1024;
  const int64_t n_row = int64_t{work.n_batch} * work.n_token;
  Teams teams{bit_width(ceil_div(work.qkv.size, kRun) - 1)};
  const int64_t all_rounds = ceil_div(work.n_all(), kThreads >> teams.shift);
  teams.token_blocks = Divisor(min(all_rounds, ceil_div(kEnoughBlocks, n_row)));
  teams.n_round = ceil_div(all_rounds, teams.token_blocks.value());
  teams.n_token = Divisor(work.n_token);
  visit_runs(work.qkv.values.type, work.qkv.size,
             {work.qkv.values.data, work.k.values.data, work.v.values.data},
             [&](auto element, auto aligned) {
               gpu::launch(device, {n_row * teams.token_blocks.value(), kThreads},
                           append_kernel<decltype(element), decltype(aligned)::value>, work, teams);
             });
}

}  // namespace pco::transformer
