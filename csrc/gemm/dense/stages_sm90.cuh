// What the warps of wgmma_sm90.cu share: the tile's sizes, and the ring of stages.
#pragma once

#include "gemm/schedule_gpu.cuh"
#include "gemm/sm90/pipeline_sm90.cuh"

namespace pco::gemm::dense {

using gpu::kWarp;

constexpr int kTileN = 256, kStages = 4, kCluster = 2;
constexpr int kWeightBoxes = kTileN / kBox, kVectors = kTileN / 8;
constexpr int kRegisters = 168;  // What each thread starts with.
constexpr int kEpilogueThreads = kWarpgroup - kWarp;
static_assert(kConsumers * kBox == kManyRows);

// In shared memory, vector v of row r lies at v ^ (r % 8), which avoids bank conflicts. That is
// what TMA's 128-byte swizzle does, too.
struct Box {
  uint4 rows[kBox][8];
};

struct Stage {
  Box a[kConsumers], b[kWeightBoxes];
};

struct alignas(1024) Shared {
  Stage stages[kStages];
  uint4 result[kBox][kVectors];
  Ring<kStages> ring;
  ClusterBarrier result_full, result_empty[kConsumers];
};

struct Parameters {
  CUtensorMap a, b[2], low_rank_a, low_rank_b[2];
  Product product;
  Schedule schedule;
};

__device__ inline int steps_in(const Tile& tile) { return (tile.k_range.count + kBox - 1) / kBox; }

// They follow a tile's other steps.
__device__ inline int low_rank_steps(const Product& product) {
  return (product.low_rank.k + kBox - 1) / kBox;
}

template <Form kForm>
__device__ inline int parts_summed(const Product& product) {
  return kForm == Form::kTransposed ? product.n_part : 1;
}

}  // namespace pco::gemm::dense
