// What the warps of wgmma_sm90.cu share, and how its producer fills the ring of stages.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "gemm/quantized/tiles_gpu.cuh"
#include "gemm/sm90/gather_sm90.cuh"
#include "gemm/sm90/tile_queue_sm90.cuh"

namespace pco::gemm::fp8 {

using gpu::kWarp;
using quantized::Tiled;

constexpr int kStages = 4, kWarps = kWarpgroup / kWarp;
static_assert(kConsumers * kBox == kTileM && kWarps * kBox == kTileN);

// Vector v of row r lies at v ^ (r % 8). For the low-rank product, `b` has boxes of 64 ranks by 64
// columns.
struct Stage {
  uint4 a[kTileM][8], b[kTileN][8];
};

struct Scales {
  float a[kTileM], b[kTileN];
};

// Among 16 columns, the four scales of a consumer's thread are neighbours.
__device__ inline int place_of_scale(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

using WarpRows = uint4[16][8];  // A part of a warp's result, on its way out.

struct alignas(1024) Shared {
  Stage stages[kStages];
  WarpRows results[kConsumers * kWarps];
  Scales scales[kStages];
  Tile tiles[kStages];  // In a tile's first step. One without rows ends the work.
  Ring<kStages> ring;
  TileQueue::Shared queue;
};

// Where the weights' scales are applied.
enum class Scaled {
  kByHalves,  // Each half of a tile has one for a step. It joins that of `a`, at no cost.
  kAtTheEnd,  // Each column has one for all of K.
  kByColumns,
};

struct Parameters {
  CUtensorMap a, b[kMaxParts], low_rank_a, low_rank_b[2];
  Tiled work;
  TileQueue queue;
  int n_step, low_rank_steps;
};

__device__ inline void copy_scale(const float* from, float& to) {
  cute::SM80_CP_ASYNC_CACHEALWAYS<float>::copy(*from, to);
}

// Each warp loads a quarter of both operands.
template <Scaled kScaled>
__device__ inline void produce(const Parameters& given, Shared& shared) {
  constexpr int kRows = kTileM / kWarps;
  const Tiled& work = given.work;
  const int warp = uniform(gpu::warp_in_block()), n_step = uniform(given.n_step);
  const bool gathers = work.sources;
  const int place = warp * kBox + place_of_scale(gpu::lane());
  Cursor at;
  given.queue.for_each(shared.queue, [&](const Tile& tile, auto draw_next) {
    RowGather<kTileM> gather(work, tile, work.k);
    const Tiled::Source own = work.source(tile, warp * kBox);
    const int matrix = own.b.elements().index_of(tile.expert);
    const bool loads_rows = !gathers && warp * kRows < tile.rows.count;

    const int row = gathers ? gather.token_for(work, tile, threadIdx.x)
                            : min<int>(tile.rows.first + threadIdx.x, work.m - 1);
    const float* a_scales = work.a.scales().of<float>(0) + int64_t{row} * n_step;
    const float* b_scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Tiled::Source from = work.source(tile, warp * kBox + i * kWarp + gpu::lane());
      b_scales[i] = reinterpret_cast<const float*>(
          work.scales_of<false>(tile, from.b, from.row, ScaleType::kFloat32).scales);
    }

    const auto load_step = [&](int step, int in_run) {
      Stage& stage = shared.stages[at.stage];
      Scales& scales = shared.scales[at.stage];
      const int group =
          kScaled == Scaled::kAtTheEnd ? 0 : work.group_size.divide_small(step * kGroup);
      shared.ring.wait_until_empty(at);
      if (cute::elect_one_sync()) {
        shared.ring.load(at.stage, given.b[own.part], {step * kBox, own.row, matrix},
                         stage.b[warp * kBox]);
        if (loads_rows) {
          shared.ring.load(at.stage, given.a, {step * kBox, tile.rows.first + warp * kRows, 0},
                           stage.a[warp * kRows]);
        }
      }
      if (gathers) gather.copy(in_run, stage.a);
      copy_scale(a_scales + in_run, scales.a[threadIdx.x]);
      if (kScaled == Scaled::kByHalves) {
        if (gpu::lane() == 0) copy_scale(b_scales[0] + group, scales.b[place]);
      } else if (kScaled == Scaled::kByColumns || step == n_step - 1) {
        for (int i = 0; i < 2; ++i) copy_scale(b_scales[i] + group, scales.b[place + i * kWarp]);
      }
      if (in_run == 0 && step == 0 && threadIdx.x == 0) shared.tiles[at.stage] = tile;
      shared.ring.arrive_as_warp(at.stage, (kBox + loads_rows * kRows) * kGroup, true);
      at.advance(kStages);
    };
    for (int first = 0; first < n_step; first += kRunSteps, a_scales += kRunSteps) {
      if (first + kRunSteps >= n_step) draw_next();
#pragma unroll
      for (int i = 0; i < kRunSteps; ++i) {
        if (i == 0 || first + i < n_step) load_step(first + i, i);
      }
      if (gathers) gather.start_next_run();
    }

    for (int step = 0; step < given.low_rank_steps; ++step, at.advance(kStages)) {
      Stage& stage = shared.stages[at.stage];
      shared.ring.wait_until_empty(at);
      if (cute::elect_one_sync()) {
        shared.ring.load(at.stage, given.low_rank_b[own.part],
                         {own.row / 8 * 8, step * kBox, tile.expert}, stage.b[warp * kBox]);
        shared.ring.load(at.stage, given.low_rank_a,
                         {step * kBox, tile.rows.first + warp * kRows, 0}, stage.a[warp * kRows]);
      }
      shared.ring.arrive_as_warp(at.stage, sizeof(stage) / kWarps, true);
    }
  });
  shared.ring.wait_until_empty(at);
  if (threadIdx.x == 0) shared.tiles[at.stage] = {};
  shared.ring.arrive_as_warp(at.stage, 0, true);
}

}  // namespace pco::gemm::fp8
