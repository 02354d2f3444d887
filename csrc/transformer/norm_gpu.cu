// Memory is the limit, so a team of threads reads a row once, into its registers. A team is a
// block, or for a short row, such as one head, a part of a warp.
#include "transformer/norm.h"
#include "transformer/runs_gpu.cuh"

namespace pco::transformer {
namespace {

using gpu::kWarp;
constexpr int kRuns = 2;  // For each thread.
constexpr int kMaxThreads = kMaxNormWidth / (kRuns * kRun), kThreadsOfShortRows = 128;
// The backward pass has enough registers only with this many threads on a multiprocessor.
constexpr int kGradThreads = 512;
// Those of an H100. More parts than run at once would only add sums.
constexpr int64_t kMultiprocessors = 132;

struct Teams {
  int size, per_block;

  explicit Teams(int width) {
    const int needed = ceil_div(width, kRuns * kRun);
    size = needed > kWarp ? ceil_div(needed, kWarp) * kWarp : 1 << bit_width(needed - 1);
    per_block = size > kWarp ? 1 : kThreadsOfShortRows / size;
  }

  gpu::Grid grid(int64_t count) const { return {ceil_div(count, per_block), size * per_block}; }

  __device__ int64_t own() const { return int64_t{blockIdx.x} * per_block + threadIdx.x / size; }

  // Where this thread's run starts in a row.
  __device__ int column(int run) const { return (run * size + threadIdx.x % size) * kRun; }

  // Replaces each value with its sum over the team. The whole block must call it.
  template <int kCount>
  __device__ void sum(float (&values)[kCount]) const {
    __shared__ float of_warps[kCount][kWarp];
    butterfly(values, min(size, int{kWarp}));
    if (size <= kWarp) return;
    __syncthreads();  // The previous call may still be reading.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (gpu::lane() == 0) of_warps[i][gpu::warp_in_block()] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = gpu::lane() < size / kWarp ? of_warps[i][gpu::lane()] : 0;
    }
    butterfly(values, kWarp);
  }

 private:
  template <int kCount>
  __device__ static void butterfly(float (&values)[kCount], int n_lane) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance >= n_lane) continue;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] += gpu::shuffle_xor(values[i], distance);
    }
  }
};

// It comes from the cache, so choosing its type at run time costs little.
template <bool kAligned>
__device__ inline void load_weight(const NormRows& work, int column, float (&weight)[kRun]) {
  const auto load = [&](auto element) {
    using W = decltype(element);
    Run<W, kAligned> run;
    run.load(static_cast<const W*>(work.weight.data) + column, work.width - column);
#pragma unroll
    for (int i = 0; i < kRun; ++i) weight[i] = run[i];
  };
  if (work.weight.type == FloatType::kBFloat16) return load(BFloat16{});
  work.weight.type == FloatType::kFloat16 ? load(Float16{}) : load(float{});
}

// A thread's runs of one row. A row past the end has no elements.
template <typename T, bool kAligned>
struct Share {
  Run<T, kAligned> runs[kRuns];
  Teams teams;
  int64_t start;
  int width;

  __device__ Share(const NormRows& work, const Teams& teams, int64_t row)
      : teams(teams), start(row * work.width), width(row < work.n_row ? work.width : 0) {}

  // From null, it reads zeros.
  __device__ void load(const void* rows) {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const int column = teams.column(r);
      runs[r].load(static_cast<const T*>(rows) + start + column, rows ? width - column : 0);
    }
  }

  __device__ void store(void* rows) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      runs[r].store(static_cast<T*>(rows) + start + teams.column(r), width - teams.column(r));
    }
  }
};

// With few rows latency is the limit, so the weight is loaded along with them.
template <typename T, bool kAligned, bool kHasFewRows>
__global__ void __launch_bounds__(kMaxThreads) norm_kernel(Norm work, Teams teams) {
  Share<T, kAligned> x(work, teams, teams.own()), residual = x;
#pragma unroll
  for (int r = 0; r < kRuns && kHasFewRows; ++r) {
    gpu::prefetch_line(static_cast<const char*>(work.weight.data) +
                       min(teams.column(r), work.width - 1) * size_of(work.weight.type));
  }
  gpu::wait_for_previous_kernel();
  x.load(work.x);
  residual.load(work.residual);
  float weights[kRuns][kRun];
#pragma unroll
  for (int r = 0; r < kRuns && kHasFewRows; ++r)
    load_weight<kAligned>(work, teams.column(r), weights[r]);
  float squares[1] = {};
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    if (work.residual) x.runs[r].fill([&](int i) { return x.runs[r][i] + residual.runs[r][i]; });
#pragma unroll
    for (int i = 0; i < kRun; ++i) squares[0] += x.runs[r][i] * x.runs[r][i];
  }
  if (work.residual) x.store(work.sum);
  teams.sum(squares);
  const float factor = work.factor(squares[0]);
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    if (!kHasFewRows) load_weight<kAligned>(work, teams.column(r), weights[r]);
    x.runs[r].fill([&](int i) { return x.runs[r][i] * factor * weights[r][i]; });
  }
  x.store(work.out);
}

// A team is a part, and takes every n_part-th row. It loads the next while it sums.
template <typename T, bool kAligned>
__global__ void PCO_LAUNCH_BOUNDS(kAligned ? kGradThreads : kMaxThreads, 1)
    norm_grad_kernel(NormGrad work, Teams teams) {
  gpu::wait_for_previous_kernel();
  const int64_t part = teams.own();
  float shares[kRuns][kRun] = {}, weights[kRuns][kRun];
#pragma unroll
  for (int r = 0; r < kRuns; ++r) load_weight<kAligned>(work, teams.column(r), weights[r]);
  const auto row_from = [&](int64_t first) {
    return part < work.n_part ? first + part : work.n_row;
  };
  Share<T, kAligned> next_x(work, teams, row_from(0)), next_grad = next_x;
  next_x.load(work.sum);
  next_grad.load(work.out_grad);
  for (int64_t first = 0; first < work.n_row; first += work.n_part) {
    Share<T, kAligned> x = next_x, grad = next_grad, added = x;
    added.load(work.sum_grad);
    next_x = next_grad = {work, teams, row_from(first + work.n_part)};
    next_x.load(work.sum);
    next_grad.load(work.out_grad);
    float sums[2] = {};
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        sums[0] += x.runs[r][i] * x.runs[r][i];
        sums[1] += grad.runs[r][i] * weights[r][i] * x.runs[r][i];
      }
    }
    teams.sum(sums);
    // Without a row, and with an epsilon of 0, the factor would be infinite.
    const float factor = x.width ? work.factor(sums[0]) : 0, pull = sums[1] * factor / work.width;
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      added.runs[r].fill([&](int i) {
        const float normalized = x.runs[r][i] * factor;
        shares[r][i] += grad.runs[r][i] * normalized;
        return factor * (grad.runs[r][i] * weights[r][i] - normalized * pull) + added.runs[r][i];
      });
    }
    added.store(work.grads[0]);
    if (work.grads[1]) added.store(work.grads[1]);
  }
  if (!work.parts || part >= work.n_part) return;
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    Run<float, kAligned> share;
    share.fill([&](int i) { return shares[r][i]; });
    share.store(work.parts + part * work.width + teams.column(r), work.width - teams.column(r));
  }
}

// A block takes 32 columns. Each warp adds up every 32nd part, and the first then adds their sums.
__global__ void __launch_bounds__(kWarp* kWarp) sum_parts_kernel(NormGrad work) {
  gpu::wait_for_previous_kernel();
  __shared__ float of_warps[kWarp][kWarp];
  const int column = blockIdx.x * kWarp + gpu::lane();
  float sum = 0;
#pragma unroll 8
  for (int64_t part = gpu::warp_in_block(); part < work.n_part; part += kWarp) {
    if (column < work.width) sum += work.parts[part * work.width + column];
  }
  of_warps[gpu::warp_in_block()][gpu::lane()] = sum;
  __syncthreads();
  if (gpu::warp_in_block() > 0 || column >= work.width) return;
  for (int warp = 1; warp < kWarp; ++warp) sum += of_warps[warp][gpu::lane()];
  work.weight_grad.set(column, sum);
}

}  // namespace

void normalize(Gpu device, const Norm& work) {
  const Teams teams(work.width);
  visit_runs(work.type, work.width, {work.x, work.residual, work.weight.data},
             [&](auto element, auto aligned) {
               using T = decltype(element);
               constexpr bool kAligned = decltype(aligned)::value;
               const gpu::Grid grid = teams.grid(work.n_row);
               gpu::launch(device, grid,
                           grid.blocks <= kMultiprocessors ? norm_kernel<T, kAligned, kAligned>
                                                           : norm_kernel<T, kAligned, false>,
                           work, teams);
             });
}

int64_t parts_for(Gpu, const NormRows& work) {
  constexpr int64_t kMaxParts = 4096;  // `sum_parts_kernel` has few blocks for short rows.
  return min(work.n_row,
             min(kMultiprocessors * max(kGradThreads / Teams(work.width).size, 1), kMaxParts));
}

void normalize_grad(Gpu device, const NormGrad& work) {
  const Teams teams(work.width);
  // A row that needs more threads goes to the kernel for unaligned rows, which allows them.
  const int length = teams.size <= kGradThreads ? work.width : 1;
  visit_runs(work.type, length, {work.sum, work.out_grad, work.sum_grad, work.weight.data},
             [&](auto element, auto aligned) {
               gpu::launch(device, teams.grid(work.n_part),
                           norm_grad_kernel<decltype(element), decltype(aligned)::value>, work,
                           teams);
             });
  if (work.parts) {
    gpu::launch(device, {ceil_div(work.width, kWarp), kWarp * kWarp}, sum_parts_kernel, work);
  }
}

}  // namespace pco::transformer
