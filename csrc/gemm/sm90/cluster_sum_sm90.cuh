// Adds up the sums of a cluster's blocks, which have shared a range of K. Each block ends with the
// totals of one share of the registers. The others send theirs straight into its shared memory.
#pragma once

#include "gemm/sm90/pipeline_sm90.cuh"

namespace pco::gemm {

template <int kBlocks, int kCount>
struct ClusterSum {
  static constexpr int kShare = kCount / kBlocks;

  // What each other block sends, as its consumers' threads hold it.
  using Inbox = float4[kBlocks - 1][kShare / 4][kConsumers * kWarpgroup];

  // All consumers call this, once every block's inbox is free. `inbox_of(rank)` is the place of
  // that block's inbox in shared memory. `arrived` is an unused barrier with a count of 1.
  template <typename InboxOf>
  __device__ static void run(const float (&sums)[kCount], InboxOf inbox_of,
                             ClusterTransactionBarrier& arrived, float (&totals)[kShare]) {
    const uint32_t rank = cute::block_rank_in_cluster(), thread = threadIdx.x - kWarpgroup;
    const auto slot = [&](uint32_t owner, uint32_t sender) {
      Inbox& inbox = *static_cast<Inbox*>(inbox_of(owner));
      return inbox[(sender - owner - 1) % kBlocks];
    };
    if (thread == 0) arrived.arrive_and_expect_tx(sizeof(Inbox));
#pragma unroll
    for (int owner = 0; owner < kBlocks; ++owner) {
      const float* share = sums + owner * kShare;
      if (owner == rank) {
#pragma unroll
        for (int i = 0; i < kShare; ++i) totals[i] = share[i];
      } else {
#pragma unroll
        for (int v = 0; v < kShare / 4; ++v)
          send(share + 4 * v, owner, slot(owner, rank)[v][thread], arrived);
      }
    }
    arrived.wait(0);
#pragma unroll
    for (int step = 1; step < kBlocks; ++step) {  // In a fixed order.
#pragma unroll
      for (int v = 0; v < kShare / 4; ++v) {
        const float4 part = slot(rank, rank + step)[v][thread];
        float* const to = totals + 4 * v;
        to[0] += part.x, to[1] += part.y, to[2] += part.z, to[3] += part.w;
      }
    }
  }

 private:
  // `to` and `arrived` stand for the same places in the block of that rank.
  __device__ static void send(const float* four, int rank, float4& to,
                              ClusterTransactionBarrier& arrived) {
    const auto remote = [&](void* local) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank);
    };
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(remote(&to)),
        "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(remote(&arrived)));
  }
};

}  // namespace pco::gemm
