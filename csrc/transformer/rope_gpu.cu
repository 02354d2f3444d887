// Memory is the limit. A thread takes the same 8 pairs of several heads, so that their turns cost
// little, and computes those while its loads are in flight.
#include "transformer/rope.h"
#include "transformer/runs_gpu.cuh"

namespace pco::transformer {
namespace {

constexpr int kThreads = 128, kHeads = 4;

// A unit is two runs of a head. The first units turn, and the others are copied.
struct Units {
  int n_turned, count;
  int64_t n_group;  // Of kHeads heads, in each token.

  explicit Units(const Rope& work)
      : n_turned(ceil_div(work.n_pair, kRun)),
        count(n_turned + ceil_div(work.size - 2 * work.n_pair, 2 * kRun)),
        n_group(ceil_div(work.n_head, kHeads)) {}
};

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) rope_kernel(Rope work, Units units) {
  gpu::wait_for_previous_kernel();
  const int64_t group = gpu::thread_in_grid() / units.count, token = group / units.n_group;
  if (token >= work.n_token) return;
  const int unit = gpu::thread_in_grid() - group * units.count;
  const int64_t first_head = (group - token * units.n_group) * kHeads;

  // Where the two runs start in a head, and the channels at which they must end.
  const int n = work.n_pair;
  const bool turns = unit < units.n_turned, is_split = turns && !work.is_interleaved;
  const int start = !turns     ? 2 * n + (unit - units.n_turned) * 2 * kRun
                    : is_split ? unit * kRun
                               : unit * 2 * kRun;
  const int starts[] = {start, start + (is_split ? n : kRun)};
  const int last_end = turns ? 2 * n : work.size, ends[] = {is_split ? n : last_end, last_end};
  const auto offset = [&](int h, int r) {
    return (token * work.n_head + first_head + h) * work.size + starts[r];
  };
  const auto count = [&](int h, int r) {
    return first_head + h < work.n_head ? ends[r] - starts[r] : 0;
  };

  Run<T, kAligned> runs[kHeads][2];
#pragma unroll
  for (int i = 0; i < 2 * kHeads; ++i) {
    runs[i / 2][i % 2].load(static_cast<const T*>(work.x) + offset(i / 2, i % 2),
                            count(i / 2, i % 2));
  }
  if (turns) {
    const float position = work.positions[token];
    Turn own[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) own[i] = work.turn(position, min(unit * kRun + i, n - 1));
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const Run<T, kAligned> x[] = {runs[h][0], runs[h][1]};
      if (is_split) {
        runs[h][0].fill([&](int i) { return own[i].first(x[0][i], x[1][i]); });
        runs[h][1].fill([&](int i) { return own[i].second(x[0][i], x[1][i]); });
        continue;
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        runs[h][r].fill([&](int i) {
          const Turn turn = own[(r * kRun + i) / 2];
          return i % 2 ? turn.second(x[r][i & ~1], x[r][i]) : turn.first(x[r][i], x[r][i | 1]);
        });
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kHeads; ++i) {
    runs[i / 2][i % 2].store(static_cast<T*>(work.out) + offset(i / 2, i % 2), count(i / 2, i % 2));
  }
}

}  // namespace

void rotate(Gpu device, const Rope& work) {
  const Units units(work);
  const gpu::Grid grid{ceil_div(work.n_token * units.n_group * units.count, kThreads), kThreads};
  visit_runs(work.type, work.size | work.n_pair, {work.x}, [&](auto element, auto aligned) {
    gpu::launch(device, grid, rope_kernel<decltype(element), decltype(aligned)::value>, work,
                units);
  });
}

}  // namespace pco::transformer
