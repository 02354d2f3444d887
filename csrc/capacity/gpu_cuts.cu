// A cut is found from the expert's counts, and then from the stashed keys of one span. Latency is
// the limit, so loads go out in large batches.
#include "capacity/gpu_cuts.cuh"
#include "common/warp.cuh"

namespace pco::capacity {
namespace {

// The token with `rank` others before it in a bin.
struct Found {
  int bin;
  int64_t rank;
};

// Where the token of some rank is, among the bins from `first` to before `past`, which hold
// `count(bin)` each. Past the last token, that is bin -1. A warp calls it, and narrows the bins
// down to one lane's until one is left.
template <typename Count>
__device__ Found find_rank(int64_t rank, int first, int past, Count count) {
  for (;;) {
    const int step = (past - first + gpu::kWarp - 1) / gpu::kWarp;
    const int begin = first + gpu::lane() * step;
    int64_t sum = 0;
#pragma unroll 4
    for (int bin = begin; bin < lesser(begin + step, past); ++bin) sum += count(bin);
    const int64_t through = gpu::warp_inclusive_sum(sum);
    const int owner = popcount(gpu::ballot(through <= rank));
    if (owner == gpu::kWarp) return {-1, 0};
    rank -= gpu::shuffle(through - sum, owner);
    first += owner * step;
    if (step == 1) return {first, rank};
    past = lesser(first + step, past);
  }
}

// The position of one of an expert's tokens in a span. A warp calls it.
__device__ inline int64_t find_in_span(const Cuts& work, int expert, Found span) {
  constexpr int kRuns = Cuts::kWarps, kTilesInFlight = 2;
  static_assert(Cuts::kMostSpanTiles % kTilesInFlight == 0);
  __shared__ int of_warps[Cuts::kWarps][Cuts::kMostSpanTiles * kRuns];
  int* of_runs = of_warps[gpu::warp_in_block()];
  const int first_tile = work.first_tile(span.bin), n_tile = work.tiles_of(span.bin);
  const auto stashed = [&](int tile, int run) {
    return work.stashed(first_tile + lesser(tile, n_tile - 1), run * gpu::kWarp + gpu::lane());
  };
  for (int tile = 0; tile < n_tile; tile += kTilesInFlight) {
    Cuts::Packed runs[kTilesInFlight * kRuns];
#pragma unroll
    for (int r = 0; r < kTilesInFlight * kRuns; ++r) runs[r] = stashed(tile + r / kRuns, r % kRuns);
#pragma unroll
    for (int r = 0; r < kTilesInFlight * kRuns; ++r) {
      const int count = gpu::warp_sum(runs[r].count(expert));
      if (gpu::lane() == 0) of_runs[tile * kRuns + r] = count;
    }
  }
  gpu::sync_warp();
  const Found run = find_rank(span.rank, 0, n_tile * kRuns, [&](int r) { return of_runs[r]; });

  // A position is earlier if at most `run.rank` of the run's tokens up to it have this expert.
  const Cuts::Packed experts = stashed(run.bin / kRuns, run.bin % kRuns);
  int earlier = 0, left = run.rank;
#pragma unroll
  for (int i = 0; i < Cuts::kItems; ++i) {
    const uint32_t lanes = gpu::ballot(experts[i] == expert);
    earlier += popcount(gpu::ballot(popcount(lanes << (gpu::kWarp - 1 - gpu::lane())) <= left));
    left -= popcount(lanes);
  }
  return int64_t{first_tile} * Cuts::kSize + run.bin * Cuts::kRun + earlier;
}

// An expert's tokens in the spans from `first` to before `past`.
__device__ inline int64_t sum_counts(const Cuts& work, int expert, int first, int past) {
  constexpr int kInFlight = 32;
  int64_t sum = 0;
  for (int span = first; span < past; span += kInFlight) {
    int counts[kInFlight], part = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      counts[i] = span + i < past ? work.count(span + i, expert) : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) part += counts[i];
    sum += part;
  }
  return sum;
}

// A warp takes an expert. First its block adds up the counts of its experts in 32 stretches of
// spans. It does that together, since the counts of a span lie side by side.
__global__ void PCO_LAUNCH_BOUNDS(Cuts::kThreads, 1) find_cuts_kernel(Cuts work, Integers budgets) {
  gpu::begin_kernel();
  __shared__ int64_t sums[gpu::kWarp][Cuts::kWarps];
  const int length = (work.n_span + gpu::kWarp - 1) / gpu::kWarp;
  const auto start = [&](int stretch) { return lesser(stretch * length, work.n_span); };
  const auto expert_of = [&](int warp) {
    return lesser<int>(blockIdx.x * Cuts::kWarps + warp, work.keys.n_key - 1);
  };
  const int warp = gpu::warp_in_block(), expert = expert_of(warp);
  const int64_t budget = greater<int64_t>(budgets[expert], 0);
  const int own = threadIdx.x / Cuts::kWarps, column = threadIdx.x % Cuts::kWarps;
  sums[own][column] = sum_counts(work, expert_of(column), start(own), start(own + 1));
  __syncthreads();
  if (gpu::warp_in_grid() != expert) return;

  const Found stretch = find_rank(budget, 0, gpu::kWarp, [&](int s) { return sums[s][warp]; });
  int64_t cut = work.keys.n_item;
  if (stretch.bin >= 0) {
    const Found span = find_rank(stretch.rank, start(stretch.bin), start(stretch.bin + 1),
                                 [&](int s) { return work.count(s, expert); });
    cut = find_in_span(work, expert, span);
  }
  if (gpu::lane() == 0) work.cuts[expert] = cut;
}

}  // namespace

void find_cuts(Gpu device, const Cuts& work, Integers budgets) {
  gpu::launch(device, {ceil_div(work.keys.n_key, Cuts::kWarps), Cuts::kThreads}, find_cuts_kernel,
              work, budgets);
}

}  // namespace pco::capacity
