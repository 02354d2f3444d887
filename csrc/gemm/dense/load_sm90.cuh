// Fills the stages of wgmma_sm90.cu: by TMA, or for gathered rows by cp.async.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "gemm/dense/stages_sm90.cuh"

namespace pco::gemm::dense {

// TMA cannot gather rows, and one warp would be too slow. So each consumer warp copies its own 16
// rows into a stage as soon as it has finished with that stage. A row without a token gets zeros:
// if all such rows read one token, its part of the cache would hold up every block.
class Gather {
 public:
  __device__ void copy_next(const Parameters& given, int n_row_tile, int stage, Shared& shared) {
    const Product& product = given.product;
    const int n_vector = product.k / 8, v = gpu::lane() % 8;
    if (index_ >= given.schedule.n_tile(n_row_tile)) return;
    if (done_ == 0) {
      const Rows rows = given.schedule.at(index_, n_row_tile).rows;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = row(i) < rows.count ? product.token_of(rows.first + row(i)) : -1;
        starts_[i] = token < 0 ? kNoToken : static_cast<uint32_t>(token) * n_vector;
      }
    }
    const uint4* from = product.a_data<uint4>() + done_ + v;
    auto* to = reinterpret_cast<uint4(*)[8]>(shared.stages[stage].a);
#pragma unroll
    for (int i = 0; i < 4 && done_ < n_vector; ++i) {  // TMA copies the low-rank product's rows.
      const bool exists = done_ + v < n_vector && starts_[i] != kNoToken;
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(from[starts_[i]],
                                                         to[row(i)][v ^ row(i) % 8], exists);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(
        reinterpret_cast<uint64_t*>(&shared.ring.full[stage]));
    if ((done_ += 8) >= n_vector + 8 * low_rank_steps(product)) done_ = 0, index_ += gridDim.x;
  }

 private:
  static constexpr uint32_t kNoToken = UINT32_MAX;

  __device__ static uint32_t row(int i) {
    return (threadIdx.x - kWarpgroup) / kWarp * 16 + 4 * i + threadIdx.x % kWarp / 8;
  }

  int index_ = blockIdx.x, done_ = 0;
  uint32_t starts_[4];  // These and `done_` count vectors.
};

template <Form kForm>
__device__ inline BoxAt box_of_a(const Product& product, const Tile& tile, int part, int step,
                                 int i) {
  if (kForm == Form::kWeightGrad) return window(tile.k_range, step, tile.rows.first + i * kBox);
  const int first = tile.rows.first + part * product.m;
  return {step * kBox, first + i * kBox, 0};
}

template <Form kForm>
__device__ inline void produce(const Parameters& given, Shared& shared) {
  const Product& product = given.product;
  const bool gathers = kForm == Form::kPlain && product.sources;
  const int n_row_tile = given.schedule.n_row_tile();
  Cursor at;
  for (int index = blockIdx.x; index < given.schedule.n_tile(n_row_tile); index += gridDim.x) {
    const Tile tile = given.schedule.at(index, n_row_tile);
    const bool shares = given.schedule.at(index ^ 1, n_row_tile).expert == tile.expert;
    const int matrices[2] = {static_cast<int>(product.b[0].elements().index_of(tile.expert)),
                             static_cast<int>(product.b[1].elements().index_of(tile.expert))};
    // The low-rank product is one more part of the sum.
    const int n_part = parts_summed<kForm>(product);
    for (int part = 0; part < n_part + (product.low_rank.k > 0); ++part) {
      const bool is_low_rank = kForm != Form::kWeightGrad && part == n_part;
      const bool loads_a = !gathers || is_low_rank;
      const int n_step = is_low_rank ? low_rank_steps(product) : steps_in(tile);
      const int summed = is_low_rank ? 0 : part;
      const CUtensorMap& a = is_low_rank ? given.low_rank_a : given.a;
      const CUtensorMap* b = is_low_rank ? given.low_rank_b : given.b;
      for (int step = 0; step < n_step; ++step, at.advance(kStages)) {
        Stage& stage = shared.stages[at.stage];
        shared.ring.wait_until_empty(at);
        shared.ring.full[at.stage].arrive_and_expect_tx(loads_a ? sizeof(stage) : sizeof(stage.b));
#pragma unroll
        for (int i = 0; i < kWeightBoxes; ++i) {
          auto [own_part, column] = weight_column(product, tile, kTileN, i * kBox);
          if (kForm == Form::kTransposed) own_part = summed;
          const int matrix = is_low_rank ? tile.expert : own_part ? matrices[1] : matrices[0];
          const BoxAt box = kForm == Form::kPlain        ? BoxAt{column, step * kBox, matrix}
                            : kForm == Form::kTransposed ? BoxAt{step * kBox, column, matrix}
                                                         : window(tile.k_range, step, column);
          if (!shares) {
            shared.ring.load(at.stage, b[own_part], box, &stage.b[i]);
          } else if (i / 2 == index % 2) {
            shared.ring.load(at.stage, b[own_part], box, &stage.b[i], /*blocks=*/0b11);
          }
        }
#pragma unroll
        for (int i = 0; i < kConsumers && loads_a; ++i) {
          shared.ring.load(at.stage, a, box_of_a<kForm>(product, tile, summed, step, i),
                           &stage.a[i]);
        }
      }
    }
  }
}

}  // namespace pco::gemm::dense
