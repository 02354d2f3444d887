// Attention without tensor cores, for float32, for odd head sizes, and for any GPU.
//
// A block passes 32 keys and then their values through one float32 tile in shared memory. Each warp
// has a few rows. For the scores a lane is a key, and for the sums it is a few channels. So a lane
// multiplies what it reads with all the warp's rows, which are broadcast.
#include "gpu/warp.cuh"
#include "transformer/attention/kernels.h"
#include "transformer/runs_gpu.cuh"

namespace pco::transformer {
namespace {

using gpu::kWarp;
constexpr int kWarps = 4, kThreads = kWarps * kWarp, kKeys = kWarp;

// The padding puts the lanes' rows into different banks.
template <int kSize>
using Tile = float[kKeys][kSize + 4];

// Copies `count` heads that are `step` apart, and fills the rest with zeros.
template <typename T, int kSize>
__device__ __noinline__ void stage_as(Tile<kSize>& tile, const T* from, int64_t step, int count,
                                      int size) {
  constexpr int kRuns = kSize / kRun, kAtOnce = kThreads / kRuns;
  const int first = threadIdx.x / kRuns, channel = threadIdx.x % kRuns * kRun;
  Run<T, false> runs[kKeys / kAtOnce];
  Run<T, false>::load_all(runs, [&](int i) {
    const int key = first + i * kAtOnce;
    return gpu::Span<T>{from + key * step + channel, key < count ? size - channel : 0};
  });
#pragma unroll
  for (int i = 0; i < kKeys / kAtOnce; ++i) {
    Pack<kRun> widened;
#pragma unroll
    for (int j = 0; j < kRun; ++j) widened.values[j] = runs[i][j];
    *reinterpret_cast<Pack<kRun>*>(&tile[first + i * kAtOnce][channel]) = widened;
  }
}

template <int kSize>
__device__ inline void stage(Tile<kSize>& tile, const Heads& cache, const Task& task, int first) {
  const auto copy = [&](auto element) {
    using T = decltype(element);
    stage_as<T, kSize>(tile, cache.at<T>(cache.offset(task.batch, first, task.kv_head)),
                       cache.token_step, task.keys.end - first, cache.size);
  };
  __syncthreads();
  if (cache.values.type == FloatType::kFloat32) {
    copy(float{});
  } else {
    cache.values.type == FloatType::kFloat16 ? copy(Float16{}) : copy(BFloat16{});
  }
  __syncthreads();
}

template <int kSize, int kRows>
__global__ void __launch_bounds__(kThreads) fma_kernel(Attention work, Splits splits) {
  constexpr int kChannels = kSize / kWarp;
  __shared__ __align__(16) Tile<kSize> tile;
  __shared__ __align__(16) float q[kWarps][kRows][kSize], weights[kWarps][kRows][kKeys];
  gpu::wait_for_previous_kernel();
  const Task task = Task::at(work, splits, kWarps * kRows, blockIdx.x);
  if (task.part >= task.n_part) return;
  const int warp = gpu::warp_in_block(), lane = gpu::lane(), first_row = warp * kRows;
#pragma unroll 2
  for (int r = 0; r < kRows; ++r) {
    const int64_t offset = task.offset(work, work.q, first_row + r);
    for (int i = lane; i < kSize; i += kWarp) {
      q[warp][r][i] = i < work.q.size ? work.q.values.get<float>(offset + i) : 0;
    }
  }
  // Lane r keeps the bounds of row r.
  const Keys own = task.seen_by(work, first_row + lane);
  const int64_t mask_row = task.mask_row(work, first_row + lane);
  float tops[kRows], totals[kRows] = {}, sums[kRows][kChannels] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) tops[r] = kHidden;

  for (int first = task.keys.first; first < task.keys.end; first += kKeys) {
    stage<kSize>(tile, work.k, task, first);
    if (first_row < task.n_row) {
      float scores[kRows][2] = {};  // Two sums are more exact than one.
#pragma unroll 4
      for (int i = 0; i < work.k.size; i += 4) {
        const auto key = Pack<4>::at(&tile[lane][i]);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const auto query = Pack<4>::at(&q[warp][r][i]);
#pragma unroll
          for (int j = 0; j < 4; ++j) scores[r][j % 2] += query[j] * key[j];
        }
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int key = first + lane, from = gpu::shuffle(own.first, r);
        const bool is_seen = key < min(gpu::shuffle(own.end, r), task.keys.end) && key >= from;
        float bias = is_seen ? 0 : kHidden;
        if (work.mask) {
          const int64_t row = gpu::shuffle(static_cast<long long>(mask_row), r);
          if (is_seen) bias = work.mask.bias(row, key);
        }
        const float score =
            bias == kHidden ? kHidden : (scores[r][0] + scores[r][1]) * work.scale + bias;
        const float top = fmaxf(tops[r], gpu::warp_max(score));
        const float decay = exp2f(tops[r] - shift_for(top)), weight = exp2f(score - shift_for(top));
        tops[r] = top, totals[r] = totals[r] * decay + weight, weights[warp][r][lane] = weight;
#pragma unroll
        for (int c = 0; c < kChannels; ++c) sums[r][c] *= decay;
      }
    }
    stage<kSize>(tile, work.v, task, first);
    if (first_row >= task.n_row) continue;
    float terms[kRows][kChannels] = {};
#pragma unroll 2
    for (int key = 0; key < kKeys; key += 4) {
      Pack<kChannels> values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = Pack<kChannels>::at(&tile[key + j][lane * kChannels]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto weight = Pack<4>::at(&weights[warp][r][key]);
#pragma unroll
        for (int i = 0; i < 4 * kChannels; ++i) {
          terms[r][i % kChannels] += weight[i / kChannels] * values[i / kChannels][i % kChannels];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kRows * kChannels; ++i) {
      sums[i / kChannels][i % kChannels] += terms[i / kChannels][i % kChannels];
    }
  }

  // Through shared memory, so that one short loop stores all the rows.
  gpu::sync_warp();
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float total = gpu::warp_sum(totals[r]);
    if (lane < 2) weights[warp][r][lane] = lane == 0 ? tops[r] : total;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) q[warp][r][lane * kChannels + c] = sums[r][c];
  }
  gpu::sync_warp();
#pragma unroll 1
  for (int r = 0; r < min(kRows, task.n_row - first_row); ++r) {
    const Destination to(work, splits, task, first_row + r,
                         {weights[warp][r][0], weights[warp][r][1]}, lane == 0);
    for (int i = lane; i < work.v.size; i += kWarp) to.set(i, q[warp][r][i]);
  }
}

template <int kSize, int kRows>
void launch(Gpu device, const Attention& work, const Splits& splits) {
  gpu::launch(device, {Task::count(work, splits, kWarps * kRows), kThreads},
              fma_kernel<kSize, kRows>, work, splits);
}

}  // namespace

void attend_fma(Gpu device, const Attention& work, const Splits& splits) {
  const int size = max(work.k.size, work.v.size);
  const bool is_few = work.n_row() <= 16;
  const auto run = size > 128  ? launch<256, 2>  // More rows would not fit into shared memory.
                   : size > 64 ? (is_few ? launch<128, 2> : launch<128, 8>)
                               : (is_few ? launch<64, 2> : launch<64, 8>);
  run(device, work, splits);
}

}  // namespace pco::transformer
