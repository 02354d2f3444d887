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

// A producer's warp has time for about 150 instructions in a step. So it unrolls runs of this many
// steps, in which most addresses differ by constants.
constexpr int kRunSteps = 4;

// A value that all lanes share. ptxas then knows that the warp does not diverge on it. It also
// keeps the value in a register, where it would fetch a parameter again and again, and wait for it.
template <typename T>
__device__ inline T uniform(T value) {
  return gpu::shuffle(value, 0);
}

// The kernel's dynamic shared memory.
template <typename Shared>
__device__ inline Shared& shared_memory() {
  extern __shared__ __align__(1024) uint4 all_shared[];
  return *static_cast<Shared*>(
      __cvta_shared_to_generic(uniform(cute::cast_smem_ptr_to_uint(all_shared))));
}

// The producers use barrier 0.
__device__ inline void sync_warpgroups(int count, int barrier) {
  __syncwarp();
  cutlass::arch::NamedBarrier::sync(count * kWarpgroup, barrier);
}

// Keeps the compiler from moving the use of these registers across a wgmma's start or end.
template <typename Word, int kCount>
__device__ inline void pin(Word (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

template <typename T, size_t... kIndex>
__device__ inline void multiply_add(const uint32_t (&a)[4], uint64_t b, float* sums,
                                    std::index_sequence<kIndex...>) {
  using Own = std::conditional_t<std::is_same_v<T, BFloat16>, cute::bfloat16_t, cute::half_t>;
  using Shape = cute::Shape<cute::_64, cute::Int<2 * sizeof...(kIndex)>, cute::_16>;
  decltype(gmma::rs_op_selector<Own, Own, float, Shape>())::fma(a[0], a[1], a[2], a[3], b,
                                                                sums[kIndex]...);
}

// Starts multiplying 64 x 16 elements in registers by 16 x `2 * kCount` in shared memory. ptxas
// wants each wgmma to fit the registers that a thread starts with, which may be as few as 128.
template <typename T, int kCount>
__device__ inline void multiply_add(const uint32_t (&a)[4], uint64_t b, float (&sums)[kCount]) {
  constexpr int kFirst = kCount > 96 ? 64 : kCount;
  multiply_add<T>(a, b, sums, std::make_index_sequence<kFirst>());
  if constexpr (kFirst < kCount) {
    multiply_add<T>(a, b + 2 * kFirst * 2 * kBox / 16, sums + kFirst,
                    std::make_index_sequence<kCount - kFirst>());
  }
}

// Starts copying a box out of shared memory.
__device__ inline void store(const CUtensorMap& map, BoxAt box, const void* from) {
  cute::SM90_TMA_STORE_3D::copy(&map, from, box.x, box.y, box.z);
}

// A stage in the ring, and the phase of its barriers, which flips on each trip around the ring.
struct Cursor {
  int stage = 0, phase = 0;

  __device__ void advance(int n_stage) {
    if (++stage == n_stage) stage = 0, phase ^= 1;
  }

  __device__ int before(int n_stage) const { return (stage == 0 ? n_stage : stage) - 1; }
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
  __device__ bool is_full(Cursor at) const { return full[at.stage].test_wait(at.phase); }
  // On the first trip it returns at once.
  __device__ void wait_until_empty(Cursor at) const { empty[at.stage].wait(at.phase ^ 1); }

  // Ends a warp's part in filling a stage, with the bytes that it has asked TMA for. That is one
  // arrival. If the stage `has_copies` by cp.async, each thread adds one once its own have landed.
  __device__ void arrive_as_warp(int stage, int bytes, bool has_copies) {
    if (has_copies)
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full[stage]));
    __syncwarp();
    if (gpu::lane() == 0) full[stage].arrive_and_expect_tx(bytes);
  }

  // One arrival for a whole warp. A branch would hide from ptxas that the warp stays together.
  __device__ void release_as_warp(int stage, bool wanted = true) {
    __syncwarp();
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            cute::cast_smem_ptr_to_uint(&empty[stage])),
        "r"(uint32_t{wanted && gpu::lane() == 0})
        : "memory");
  }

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
