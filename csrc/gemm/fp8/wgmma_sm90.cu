// FP8 activations times FP8 weights, on Hopper's FP8 tensor cores.
//
// These keep only about 14 bits of a sum, and the scales change along K. So each 128 elements get a
// sum of their own, which is scaled and added to float32 registers. A block takes one 128 x 256
// tile after another. Its two consumer warpgroups have 64 rows each, and one adds while the other
// multiplies. Clusters that share their weights were no faster: the power limit sets the speed.
#include "gemm/fp8/epilogue_sm90.cuh"

namespace pco::gemm::fp8 {
namespace {

constexpr int kHalf = kTileN / 2;

using Partial = float[kHalf / 2];

// Starts multiplying a consumer's rows of a stage by half of its columns.
template <typename Mma, Major kB, size_t... kIndex>
__device__ inline void start(const Stage& stage, int top, int half, Partial& partial,
                             std::index_sequence<kIndex...>) {
  const uint64_t a = describe<Major::K>(stage.a[top], 0), b = describe<kB>(stage.b, 0);
  constexpr int kStep = kB == Major::K ? 2 : 2 * kBox;  // In vectors, as descriptors count.
  pin(partial);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    Mma::fma(a + 2 * k, b + half * kHalf * 8 + k * kStep, partial[kIndex]...,
             k == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  }
  cute::warpgroup_commit_batch();
}

__device__ inline void wait_for(Partial& partial) { cute::warpgroup_wait<0>(), pin(partial); }

template <int kCount>
__device__ inline void scale_columns(float (&sums)[kCount], const float* scales) {
#pragma unroll
  for (int i = 0; i < kCount / 8; ++i) {
    const auto own = reinterpret_cast<const gpu::Vector<float>*>(scales)[4 * i + gpu::lane() % 4];
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[8 * i + j] *= own.get(j / 4 * 2 + j % 2);
  }
}

// All that can be done without a partial sum is done while the tensor cores work on it.
template <Scaled kScaled>
__device__ __forceinline__ void multiply(Shared& shared, Cursor& at, int n_step, int warp,
                                         Partial& partial, Sums& sums) {
  const int top = warp / kWarps * kBox, row = 16 * warp + gpu::lane() / 4;
#pragma unroll 1
  for (int n_left = n_step - 1; n_left >= 0; --n_left) {
    const int stage = at.stage;
    const Scales& scales = shared.scales[stage];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float common = kScaled == Scaled::kByHalves ? scales.b[half * kHalf] : 1;
      const float of_rows[] = {scales.a[row], scales.a[row + 8]};
      start<gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>, Major::K>(
          shared.stages[stage], top, half, partial, std::make_index_sequence<kHalf / 2>());
      if (half == 1) at.advance(kStages);
      if (half == 1 && n_left > 0) shared.ring.wait_until_full(at);
      wait_for(partial);
      if (half == 1 && kScaled == Scaled::kByHalves) shared.ring.release_as_warp(stage);
      if (kScaled == Scaled::kByColumns) scale_columns(partial, scales.b + half * kHalf);
#pragma unroll
      for (int i = 0; i < kHalf / 2; ++i)
        sums[half * kHalf / 2 + i] += partial[i] * (of_rows[i / 2 % 2] * common);
    }
    if (kScaled == Scaled::kAtTheEnd && n_left == 0) scale_columns(sums, scales.b);
    if (kScaled != Scaled::kByHalves) shared.ring.release_as_warp(stage);
  }
}

template <typename T>
__device__ inline void add_low_rank(const Stage& stage, int top, Partial& partial, Sums& sums) {
  using Mma = std::conditional_t<std::is_same_v<T, BFloat16>,
                                 gmma::MMA_64x128x16_F32BF16BF16_SS<Major::K, Major::MN>,
                                 gmma::MMA_64x128x16_F32F16F16_SS<Major::K, Major::MN>>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    start<Mma, Major::MN>(stage, top, half, partial, std::make_index_sequence<kHalf / 2>());
    wait_for(partial);
#pragma unroll
    for (int i = 0; i < kHalf / 2; ++i) sums[half * kHalf / 2 + i] += partial[i];
  }
}

// `warp` counts through both consumers.
template <typename T, Scaled kScaled>
__device__ inline void consume(const Parameters& given, Shared& shared, int warp) {
  const int top = warp / kWarps * kBox;
  Cursor at;
  const auto release = [&] { shared.ring.release_as_warp(at.stage), at.advance(kStages); };
  while (true) {
    __syncwarp();  // Or ptxas would allow for a split warp in all of the loop, which is slower.
    shared.ring.wait_until_full(at);
    Tile tile = uniform(shared.tiles[at.stage]);
    if (tile.rows.count == 0) return;
    if (tile.rows.count <= top) {
      for (int step = 0; step < given.n_step + given.low_rank_steps; ++step)
        shared.ring.wait_until_full(at), release();
      continue;
    }
    Sums sums = {};
    Partial partial = {};
    multiply<kScaled>(shared, at, given.n_step, warp, partial, sums);
#pragma unroll 1
    for (int step = 0; step < given.low_rank_steps; ++step) {
      shared.ring.wait_until_full(at);
      add_low_rank<T>(shared.stages[at.stage], top, partial, sums);
      release();
    }
    tile.rows = {tile.rows.first + 16 * warp, tile.rows.count - 16 * warp};
    if (tile.rows.count > 0) WarpEpilogue<T>(given.work, tile, shared.results[warp]).run(sums);
  }
}

template <typename T, Scaled kScaled>
__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Parameters given) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x < kStages) {
    shared.ring.init(threadIdx.x, kWarps + kWarpgroup, kConsumers * kWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  gpu::wait_for_previous_kernel();
  if (const int warp = uniform(gpu::warp_in_block()); warp < kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    produce<kScaled>(given, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    consume<T, kScaled>(given, shared, warp - kWarps);
  }
}

template <typename T>
auto kernel_for(Scaled scaled) {
  return scaled == Scaled::kByHalves   ? product_kernel<T, Scaled::kByHalves>
         : scaled == Scaled::kAtTheEnd ? product_kernel<T, Scaled::kAtTheEnd>
                                       : product_kernel<T, Scaled::kByColumns>;
}

Scaled how_scaled(const Product& product) {
  const Operand& b = product.b[0];
  // Each half of a tile must start at a multiple of its width in its part of `b`.
  int starts = product.is_joined() ? product.widths[0] | product.widths[1] : 0;
  if (product.epilogue.gated && product.epilogue.order == Order::kHalves)
    starts = product.epilogue.n_out;
  const bool is_one_block = !product.is_joined() && b.block_rows >= product.n;
  if (is_one_block || (b.block_rows | starts) % kHalf == 0) return Scaled::kByHalves;
  return b.row_groups == 1 ? Scaled::kAtTheEnd : Scaled::kByColumns;
}

}  // namespace

// TMA takes two codes for a 16-bit element.
void multiply_wgmma(Gpu device, const Product& product, const Plan& plan) {
  const Tiled work(product, plan, kTileN);
  Parameters given{{}, {},   {},
                   {}, work, {product, plan, static_cast<int>(work.column_tiles.value()), kTileN}};
  given.n_step = ceil_div(product.k, kGroup);
  if (!product.sources)
    given.a = map_rows(product.a_data<char>(), product.m, product.k / 2, kTileM / kWarps);
  for (int part = 0; part < product.n_part; ++part)
    given.b[part] = map_matrices(product.b[part].elements(), product.width_of(part), product.k / 2);
  if (const LowRank& own = product.low_rank; own.k > 0) {
    given.low_rank_steps = ceil_div(own.k, kBox);
    given.low_rank_a = map_rows(own.a, product.m, own.k, kTileM / kWarps);
    for (int part = 0; part < product.n_part; ++part)
      given.low_rank_b[part] = map_matrices(product.low_rank_b(part), own.k, product.n);
  }
  const Scaled scaled = how_scaled(product);
  const auto kernel = product.type == FloatType::kBFloat16 ? kernel_for<BFloat16>(scaled)
                                                           : kernel_for<Float16>(scaled);
  gpu::allow_shared_memory(kernel, sizeof(Shared));
  gpu::launch(device, {given.queue.blocks(), kThreads, sizeof(Shared)}, kernel, given);
}

}  // namespace pco::gemm::fp8
