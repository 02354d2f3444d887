// Dozens to hundreds of rows times quantized weights, on Hopper. The weights are wgmma's first
// operand, which may come from registers, so each is decoded once for up to 256 rows of `a`.
//
// A producer warpgroup fills a ring of stages: `a` and the codes by TMA, and the scales as ready
// multipliers. Two consumer warpgroups take 64 of the tile's columns each. If there are too few
// tiles for the GPU, the blocks of a cluster share a tile's depth, and add up their sums in order.
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>

#include "gemm/sm90/tensor_maps_sm90.cuh"
#include "gemm/quantized/tiles_gpu.cuh"
#include "gemm/quantized/decoders_gpu.cuh"

namespace pco::quantization {
namespace {

namespace gmma = cute::SM90::GMMA;
using gemm::kBox;

constexpr int kWarpgroup = 128, kConsumers = 2, kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kConsumerThreads = kConsumers * kWarpgroup, kColumns = kConsumers * kBox;
constexpr int kMaxSplit = 4, kMaxStages = 8;
constexpr int kMinSplitDepth = 512;  // A shorter share is not worth the sum across blocks.

__device__ inline void sync_consumers() { cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0); }

struct Parameters {
  CUtensorMap a, codes[2];
  Tiled work;
  int n_split, n_stage;
};

template <int kBits, int kRows>
struct Shared {
  static constexpr int kMaxBlocks =
      kRows <= 64 ? 2 : 1;  // On a multiprocessor, by their registers.
  static constexpr int kDepth = kRows == 256 ? kBox : 2 * kBox;
  static constexpr int kRowVectors = kDepth * kBits / 128, kScales = kDepth / kScaledColumns;

  struct alignas(4 * kScales) Multipliers {
    uint32_t pairs[kScales];
  };

  // TMA swizzles the rows of `a` and `codes`: vector v of the i-th 128 bytes lies at v ^ i.
  struct alignas(1024) Stage {
    uint16_t a[kDepth / kBox][kRows][kBox];
    uint4 codes[kColumns][kRowVectors];
    Multipliers multipliers[kColumns];
  };

  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];
  union {
    Stage stages[kMaxStages];         // Only `Parameters::n_stage` of them are allocated.
    float sums[kRows][kColumns + 4];  // Padded against bank conflicts.
  };
};

template <typename T, int kBits, int kRows>
__device__ inline void produce(const Parameters& given, const Tile& tile,
                               Shared<kBits, kRows>& shared, int n_step) {
  using Own = Shared<kBits, kRows>;
  const auto& work = given.work;
  const Tiled::Source boxes[] = {work.source(tile, 0), work.source(tile, kBox)};
  const int matrices[] = {static_cast<int>(boxes[0].weights.codes.index_of(tile.expert)),
                          static_cast<int>(boxes[1].weights.codes.index_of(tile.expert))};
  const auto copy = [&](int step, int stage) {
    constexpr auto kCache = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto& to = shared.stages[stage];
    auto* arrived = reinterpret_cast<uint64_t*>(&shared.full[stage]);
    const int start = tile.depth.first + step * Own::kDepth;
    shared.full[stage].arrive_and_expect_tx(sizeof(to.a) + sizeof(to.codes));
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      cute::SM90_TMA_LOAD_3D::copy(&given.codes[boxes[i].part], arrived, kCache, to.codes[i * kBox],
                                   start / 16 * kBits, boxes[i].row, matrices[i]);
    }
#pragma unroll
    for (int i = 0; i < Own::kDepth / kBox; ++i) {
      cute::SM90_TMA_LOAD_3D::copy(&given.a, arrived, kCache, to.a[i], start + i * kBox,
                                   tile.rows.first, 0);
    }
  };

  // Neighbouring threads convert the scales of one column, which they load a stage ahead.
  constexpr int kCount = Own::kScales;
  const int slot = threadIdx.x % kCount;
  const auto column = [](int i) { return i * (kColumns / kCount) + threadIdx.x / kCount; };
  const uint8_t* scales[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) scales[i] = work.scales_of(tile, work.source(tile, column(i)));
  gpu::wait_for_previous_kernel();
  if (threadIdx.x == 0) {
    for (int step = 0; step < min(n_step, given.n_stage); ++step) copy(step, step);
  }

  const auto convert_all = [&](auto scale_type) {
    constexpr ScaleType kScale = decltype(scale_type)::value;
    uint32_t stored[kCount];
    const auto load = [&](int step) {
      const int start = tile.depth.first + step * Own::kDepth + slot * kScaledColumns;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        stored[i] = load_scales(kScale, scales[i], min(start, work.depth - 1), work.group_size);
    };
    load(0);
    for (int step = 0, stage = 0, lap = 0; step < n_step; ++step) {
      uint32_t pairs[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) pairs[i] = Pairs<T, kBits>::multipliers(kScale, stored[i]);
      load(step + 1);
      if (step >= given.n_stage) {
        shared.empty[stage].wait(lap ^ 1);
        if (threadIdx.x == 0) copy(step, stage);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        shared.stages[stage].multipliers[column(i)].pairs[slot] = pairs[i];
      shared.full[stage].arrive();
      if (++stage == given.n_stage) stage = 0, lap ^= 1;
    }
  };
  visit_scale_type(work.weights[0].scale_type, convert_all);
}

template <typename T, int kRows>
using Mma =
    decltype(gmma::rs_op_selector<
             std::conditional_t<std::is_same_v<T, BFloat16>, cute::bfloat16_t, cute::half_t>,
             std::conditional_t<std::is_same_v<T, BFloat16>, cute::bfloat16_t, cute::half_t>, float,
             cute::Shape<cute::_64, cute::Int<kRows>, cute::_16>>());

template <typename T, int kBits, int kRows, size_t... kIndex>
__device__ inline void consume(Shared<kBits, kRows>& shared, int n_step, int n_stage,
                               std::index_sequence<kIndex...>) {
  using Own = Shared<kBits, kRows>;
  using Decoder = Pairs<T, kBits>;
  constexpr int kRuns = Own::kDepth / kRun / 2;  // In each half of a stage.
  const uint32_t column = (threadIdx.x - kWarpgroup) / gpu::kWarp * 16 + gpu::lane() / 4;
  const uint32_t flips = column * Own::kRowVectors / 8 % Own::kRowVectors;
  const uint32_t selector = Decoder::selector(gpu::lane() % 4);
  float sums[kRows / 2] = {};
  uint32_t fragments[2][kRuns][4];  // One half is decoded while the other is multiplied.
  for (int step = 0, stage = 0, lap = 0, previous = 0; step < n_step; ++step) {
    const auto& own = shared.stages[stage];
    const uint64_t a = gemm::describe<gmma::Major::K>(own.a, 0);
    shared.full[stage].wait(lap);
    const typename Own::Multipliers multipliers[] = {own.multipliers[column],
                                                     own.multipliers[column + 8]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int n = 0; n < 4 * kRuns; ++n) {
        const int run = half * kRuns + n / 4, lower = n % 2,
                  word = (2 * run + n / 2 % 2) * kBits / 4;
        const auto [words] =
            bit_cast<gpu::Vector<T>>(own.codes[column + 8 * lower][word / 4 ^ flips]);
        uint32_t& pair = fragments[half][n / 4][n % 4];
        pair = Decoder::decode(words[word % 4], words[word % 4 | 1], selector,
                               Decoder::of_run(multipliers[lower].pairs[run / 2], run % 2));
        cute::warpgroup_fence_operand(pair);
      }
      (cute::warpgroup_fence_operand(sums[kIndex]), ...);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const int run = half * kRuns + i;
        const auto& [a0, a1, a2, a3] = fragments[half][i];
        Mma<T, kRows>::fma(a0, a1, a2, a3,
                           a + (run / 4 * sizeof(own.a[0]) + run % 4 * 2 * kRun) / 16,
                           sums[kIndex]...);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (half == 0 && step > 0) shared.empty[previous].arrive();
    }
    previous = stage;
    if (++stage == n_stage) stage = 0, lap ^= 1;
  }
  cute::warpgroup_wait<0>();
  (cute::warpgroup_fence_operand(sums[kIndex]), ...);
  sync_consumers();  // The sums replace the stages.
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    shared.sums[i / 4 * 8 + gpu::lane() % 4 * 2 + i % 2][column + i / 2 % 2 * 8] = sums[i];
  }
}

template <typename T, int kBits, int kRows>
__device__ inline void finish(const Parameters& given, const Tile& tile,
                              Shared<kBits, kRows>& shared) {
  constexpr float kFactor = Pairs<T, kBits>::kSumFactor;
  const int n_split = given.n_split, thread = threadIdx.x - kWarpgroup;
  if (n_split == 1) {
    sync_consumers();
    return given.work.template finish<T>(
        tile, kFactor, thread, kConsumerThreads,
        [&](int row, int column) { return shared.sums[row][column]; });
  }
  const auto sum_of_blocks = [&](int row, int column) {
    float sum = 0;
#pragma unroll
    for (int block = 0; block < kMaxSplit; ++block) {
      if (block >= n_split) break;
      sum += *static_cast<float*>(__cluster_map_shared_rank(&shared.sums[row][column], block));
    }
    return sum;
  };
  cute::cluster_sync();
  given.work.template finish<T>(tile, kFactor, blockIdx.x % n_split * kConsumerThreads + thread,
                                n_split * kConsumerThreads, sum_of_blocks);
  __syncwarp();
  cute::cluster_sync();  // The other blocks may still read this one's sums.
}

template <typename T, int kBits, int kRows>
__global__ void __launch_bounds__(kThreads, Shared<kBits, kRows>::kMaxBlocks)
    product_kernel(const __grid_constant__ Parameters given) {
  using Own = Shared<kBits, kRows>;
  extern __shared__ __align__(1024) uint4 memory[];
  Own& shared = *reinterpret_cast<Own*>(memory);
  if (threadIdx.x < kMaxStages) {
    shared.full[threadIdx.x].init(1 + kWarpgroup);
    shared.empty[threadIdx.x].init(kConsumerThreads);
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x == gpu::kWarp) {
    cute::prefetch_tma_descriptor(&given.a);
    cute::prefetch_tma_descriptor(&given.codes[0]);
  }
  __syncthreads();
  if (given.work.plan.tiles) gpu::wait_for_previous_kernel();
  const int n_split = given.n_split, split = blockIdx.x % n_split;
  Tile tile = given.work.tile(blockIdx.x / n_split);
  if (tile.rows.count == 0) return;
  const int all_steps = (given.work.depth + Own::kDepth - 1) / Own::kDepth;
  const int first = all_steps * split / n_split, n_step = all_steps * (split + 1) / n_split - first;
  tile.depth.first = first * Own::kDepth;
  // The shuffle shows the compiler that a warp does not diverge here.
  if (gpu::shuffle(threadIdx.x / kWarpgroup, 0) == 0) {
    cutlass::arch::warpgroup_reg_dealloc<48>();
    produce<T>(given, tile, shared, n_step);
    __syncwarp();
    for (int i = 0; i < 2 && n_split > 1; ++i) cute::cluster_sync();  // Those of `finish`.
  } else {
    cutlass::arch::warpgroup_reg_alloc<Own::kMaxBlocks == 2 ? 96 : 224>();
    consume<T>(shared, n_step, given.n_stage, std::make_index_sequence<kRows / 2>());
    finish<T>(given, tile, shared);
  }
}

template <typename T, int kBits, int kRows>
void launch(Gpu device, const GpuProduct& product) {
  using Own = Shared<kBits, kRows>;
  Parameters given{{}, {}, Tiled(product, kColumns)};
  given.a = gemm::map_slices(static_cast<const char*>(product.a), 1, gpu::kVectorBytes,
                             product.epilogue.n_row, product.depth, kRows);
  for (int part = 0; part < product.n_part; ++part) {
    const Weights& weights = product.weights[part];
    given.codes[part] =
        gemm::map_slices(weights.codes.base, weights.codes.max_index + 1,
                         max<int64_t>(weights.codes.step, gpu::kVectorBytes), weights.n_row,
                         weights.row_bytes() / 2, kBox, Own::kRowVectors * 8);
  }
  const int64_t n_tile = given.work.n_tile(), n_processor = gpu::multiprocessors();
  // With a block on each multiprocessor, clusters of more than two do not all fit at once.
  const int max_split = min<int>(2 * Own::kMaxBlocks, product.depth / kMinSplitDepth);
  given.n_split = 1;
  while (gpu::kLaunchesClusters && 2 * given.n_split <= max_split &&
         2 * given.n_split * n_tile <= n_processor) {
    given.n_split *= 2;
  }
  // Two blocks on a multiprocessor hide each other's start and end. One alone gets more stages.
  const int n_block = n_tile > n_processor || given.n_split > 1 ? Own::kMaxBlocks : 1;
  constexpr int kHeader = alignof(Own), kStage = sizeof(typename Own::Stage);
  const int room = (gpu::max_shared_memory() - (n_block - 1) * gpu::kReservedSharedBytes) / n_block;
  given.n_stage = min((room - kHeader) / kStage, kMaxStages);
  const int bytes = kHeader + max<int>(given.n_stage * kStage, sizeof(Own::sums));
  gpu::allow_shared_memory(product_kernel<T, kBits, kRows>, gpu::max_shared_memory());
  gpu::launch(device, {n_tile * given.n_split, kThreads, bytes, given.n_split},
              product_kernel<T, kBits, kRows>, given);
}

}  // namespace

void multiply_sm90(Gpu device, GpuProduct product) {
  // Shorter tiles decode the weights more often, but that is better than idle multiprocessors.
  while (!product.plan.tiles && product.plan.tile_rows > 64 &&
         4 * Tiled(product, kColumns).n_tile() <= gpu::multiprocessors()) {
    product.plan.tile_rows /= 2;
  }
  visit_pairs(product, [&](auto element, auto bits) {
    using T = decltype(element);
    constexpr int kBits = decltype(bits)::value;
    if (product.plan.tile_rows == 32) return launch<T, kBits, 32>(device, product);
    if (product.plan.tile_rows == 64) return launch<T, kBits, 64>(device, product);
    if (product.plan.tile_rows == 128) return launch<T, kBits, 128>(device, product);
    launch<T, kBits, 256>(device, product);
  });
}

}  // namespace pco::quantization
