// What the warps of product_sm90.cu share: the tile's sizes, and the ring of stages.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gemm/schedule_gpu.cuh"
#include "gemm/sm90/tensor_maps_sm90.cuh"

namespace pco::gemm::sm90 {

using cutlass::arch::ClusterBarrier;
using cutlass::arch::ClusterTransactionBarrier;
using gpu::kWarp;

constexpr int kColumns = 256, kStages = 4, kCluster = 2;
constexpr int kWarpgroup = 128, kConsumers = 2, kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kWeightBoxes = kColumns / kBox, kVectors = kColumns / 8;
constexpr int kRegisters = 168;  // What each thread starts with.
constexpr int kEpilogueThreads = kWarpgroup - kWarp;
static_assert(kConsumers * kBox == Plan::kRows);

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
  ClusterTransactionBarrier stage_full[kStages];
  ClusterBarrier stage_empty[kStages], result_full, result_empty[kConsumers];
};

struct Parameters {
  CUtensorMap a, b[2];
  Product product;
  Schedule schedule;
};

// A place in the ring of stages, and the parity of its lap.
struct Cursor {
  int stage = 0, lap = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }

  __device__ int previous_stage() const { return (stage + kStages - 1) % kStages; }
};

__device__ inline int steps_in(const Tile& tile) { return (tile.depth.count + kBox - 1) / kBox; }

template <Form kForm>
__device__ inline int parts_summed(const Product& product) {
  return kForm == Form::kTransposed ? product.n_part : 1;
}

}  // namespace pco::gemm::sm90
