// The pipeline of Hopper's product kernels. A producer warpgroup fills a ring of stages in shared
// memory by TMA, and two consumer warpgroups multiply them with wgmma. What a stage holds, and how
// many there are, is up to the kernel.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>

#include "gemm/sm90/tensor_maps_sm90.cuh"

namespace pco::gemm {

namespace gmma = cute::SM90::GMMA;
using cutlass::arch::ClusterBarrier;
using cutlass::arch::ClusterTransactionBarrier;

constexpr int kWarpgroup = 128, kConsumers = 2, kThreads = (kConsumers + 1) * kWarpgroup;

// A stage in the ring, and the phase of its barriers, which flips on each trip around the ring.
struct Cursor {
  int stage = 0, phase = 0;

  __device__ void advance(int n_stage) {
    if (++stage == n_stage) stage = 0, phase ^= 1;
  }
};

// Two barriers for each stage: the consumers wait until it is full, the producer until it is empty.
template <int kMaxStages>
struct Ring {
  ClusterTransactionBarrier full[kMaxStages];
  ClusterBarrier empty[kMaxStages];

  // A stage is full after `n_filling` arrivals, and empty again after `n_releasing`.
  __device__ void init(int stage, int n_filling, int n_releasing) {
    full[stage].init(n_filling);
    empty[stage].init(n_releasing);
  }

  __device__ void wait_until_full(Cursor at) const { full[at.stage].wait(at.phase); }
  // On the first trip it returns at once.
  __device__ void wait_until_empty(Cursor at) const { empty[at.stage].wait(at.phase ^ 1); }

  // Starts copying a box, whose bytes count towards the stage's `arrive_and_expect_tx`. With
  // `blocks`, a bit for each block of the cluster, they all get it.
  __device__ void load(int stage, const CUtensorMap& map, BoxAt box, void* to, int blocks = 0) {
    constexpr auto kCache = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto* arrived = reinterpret_cast<uint64_t*>(&full[stage]);
    if (blocks == 0) {
      cute::SM90_TMA_LOAD_3D::copy(&map, arrived, kCache, to, box.x, box.y, box.z);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, arrived, blocks, kCache, to, box.x, box.y,
                                             box.z);
    }
  }
};

}  // namespace pco::gemm
