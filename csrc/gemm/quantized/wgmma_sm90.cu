// Dozens to hundreds of rows times quantized weights, on Hopper. The weights are wgmma's first
// operand, which may come from registers, so each is decoded once for up to 256 rows of `a`.
//
// A producer warpgroup fills a ring of stages: `a` and the codes by TMA, and the scales as ready
// factors. Two consumer warpgroups take 64 of the tile's columns each. If there are too few
// tiles for the GPU, the blocks of a cluster share a range of K, and add up their sums in order.
#include "gemm/quantized/decoders_gpu.cuh"
#include "gemm/quantized/tiles_gpu.cuh"
#include "gemm/sm90/pipeline_sm90.cuh"

namespace pco::gemm::quantized {
namespace {

constexpr int kConsumerThreads = kConsumers * kWarpgroup, kTileN = kConsumers * kBox;
constexpr int kMaxSplit = 4, kMaxStages = 8;
constexpr int kMinSplitK = 512;  // A shorter share is not worth the sum across blocks.

__device__ inline void sync_consumers() { cutlass::arch::NamedBarrier::sync(kConsumerThreads, 0); }

struct Parameters {
  CUtensorMap a, codes[kMaxParts];
  Tiled work;
  int n_split, n_stage;
};

template <int kBits, int kTileM>
struct Shared {
  // The blocks whose registers fit on a multiprocessor.
  static constexpr int kMaxBlocks = kTileM <= 64 ? 2 : 1;
  static constexpr int kTileK = kTileM == 256 ? kBox : 2 * kBox;
  static constexpr int kRowVectors = kTileK * kBits / 128, kScales = kTileK / kScaledColumns;

  struct alignas(4 * kScales) Factors {
    uint32_t pairs[kScales];
  };

  // TMA swizzles the rows of `a` and `codes`: vector v of the i-th 128 bytes lies at v ^ i.
  struct alignas(1024) Stage {
    uint16_t a[kTileK / kBox][kTileM][kBox];
    uint4 codes[kTileN][kRowVectors];
    Factors factors[kTileN];
  };

  Ring<kMaxStages> ring;
  union {
    Stage stages[kMaxStages];        // Only `Parameters::n_stage` of them are allocated.
    float sums[kTileM][kTileN + 4];  // Padded against bank conflicts.
  };
};

template <typename T, typename Decoder, int kTileM>
__device__ inline void produce(const Parameters& given, const Tile& tile,
                               Shared<Decoder::kBits, kTileM>& shared, int n_step) {
  using Own = Shared<Decoder::kBits, kTileM>;
  const auto& work = given.work;
  const Tiled::Source boxes[] = {work.source(tile, 0), work.source(tile, kBox)};
  const int matrices[] = {static_cast<int>(boxes[0].b.elements().index_of(tile.expert)),
                          static_cast<int>(boxes[1].b.elements().index_of(tile.expert))};
  const auto copy = [&](int step, int stage) {
    auto& to = shared.stages[stage];
    const int start = tile.k_range.first + step * Own::kTileK;
    shared.ring.full[stage].arrive_and_expect_tx(sizeof(to.a) + sizeof(to.codes));
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      shared.ring.load(stage, given.codes[boxes[i].part],
                       {start / 16 * Decoder::kBits, boxes[i].row, matrices[i]},
                       to.codes[i * kBox]);
    }
#pragma unroll
    for (int i = 0; i < Own::kTileK / kBox; ++i) {
      shared.ring.load(stage, given.a, {start + i * kBox, tile.rows.first, 0}, to.a[i]);
    }
  };

  // `kCount` neighbouring threads convert the scales of a column, which they load a stage ahead.
  const auto convert_all = [&](auto scale_type, auto count) {
    constexpr ScaleType kScale = decltype(scale_type)::value;
    constexpr int kCount = decltype(count)::value;
    const int slot = threadIdx.x % kCount;
    const auto column = [](int i) -> int { return i * (kTileN / kCount) + threadIdx.x / kCount; };
    RowScales scales[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Tiled::Source from = work.source(tile, column(i));
      scales[i] = work.template scales_of<Decoder::kIsInteger>(tile, from.b, from.row, kScale);
    }
    gpu::wait_for_previous_kernel();
    if (threadIdx.x == 0) {
      for (int step = 0; step < min(n_step, given.n_stage); ++step) copy(step, step);
    }

    StoredScales stored[kCount];
    const auto load = [&](int step) {
      const int start = tile.k_range.first + step * Own::kTileK + slot * kScaledColumns;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        stored[i] = Decoder::load(work, kScale, scales[i], min(start, work.k - 1));
    };
    load(0);
    Cursor at;
    for (int step = 0; step < n_step; ++step, at.advance(given.n_stage)) {
      uint32_t pairs[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) pairs[i] = Decoder::factors(work, kScale, stored[i]);
      load(step + 1);
      if (step >= given.n_stage) {
        shared.ring.wait_until_empty(at);
        if (threadIdx.x == 0) copy(step, at.stage);
      }
#pragma unroll
      for (int i = 0; i < Own::kScales; ++i) {
        auto& to = shared.stages[at.stage].factors[column(i % kCount)];
        to.pairs[kCount == 1 ? i : slot] = pairs[i % kCount];
      }
      shared.ring.full[at.stage].arrive();
    }
  };
  visit_scales<Decoder>(work.b[0].scale_type, [&](auto scale_type) {
    if constexpr (size_of(decltype(scale_type)::value) > 1) {
      if (work.b[0].group_size % Own::kTileK == 0)  // A stage then has one scale for each column.
        return convert_all(scale_type, std::integral_constant<int, 1>{});
    }
    convert_all(scale_type, std::integral_constant<int, Own::kScales>{});
  });
}

template <typename T, int kTileM>
using Mma =
    decltype(gmma::rs_op_selector<
             std::conditional_t<std::is_same_v<T, BFloat16>, cute::bfloat16_t, cute::half_t>,
             std::conditional_t<std::is_same_v<T, BFloat16>, cute::bfloat16_t, cute::half_t>, float,
             cute::Shape<cute::_64, cute::Int<kTileM>, cute::_16>>());

template <typename T, typename Decoder, int kTileM, size_t... kIndex>
__device__ inline void consume(Shared<Decoder::kBits, kTileM>& shared, int n_step, int n_stage,
                               std::index_sequence<kIndex...>) {
  using Own = Shared<Decoder::kBits, kTileM>;
  constexpr int kRuns = Own::kTileK / kRun / 2;  // In each half of a stage.
  const uint32_t column = (threadIdx.x - kWarpgroup) / gpu::kWarp * 16 + gpu::lane() / 4;
  const uint32_t flips = column * Own::kRowVectors / 8 % Own::kRowVectors;
  const uint32_t selector = Decoder::selector(gpu::lane() % 4);
  float sums[kTileM / 2] = {};
  uint32_t fragments[2][kRuns][4];  // One half is decoded while the other is multiplied.
  Cursor at;
  for (int step = 0, previous = 0; step < n_step; ++step, at.advance(n_stage)) {
    const auto& own = shared.stages[at.stage];
    const uint64_t a = describe<gmma::Major::K>(own.a, 0);
    shared.ring.wait_until_full(at);
    const typename Own::Factors factors[] = {own.factors[column], own.factors[column + 8]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int n = 0; n < 4 * kRuns; ++n) {
        const int run = half * kRuns + n / 4, lower = n % 2,
                  word = (2 * run + n / 2 % 2) * Decoder::kBits / 4;
        const auto [words] =
            bit_cast<gpu::Vector<T>>(own.codes[column + 8 * lower][word / 4 ^ flips]);
        uint32_t& pair = fragments[half][n / 4][n % 4];
        pair = Decoder::decode(words[word % 4], words[word % 4 | 1], selector,
                               factors[lower].pairs[run / 2], run % 2);
        cute::warpgroup_fence_operand(pair);
      }
      (cute::warpgroup_fence_operand(sums[kIndex]), ...);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const int run = half * kRuns + i;
        const auto& [a0, a1, a2, a3] = fragments[half][i];
        Mma<T, kTileM>::fma(a0, a1, a2, a3,
                            a + (run / 4 * sizeof(own.a[0]) + run % 4 * 2 * kRun) / 16,
                            sums[kIndex]...);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (half == 0 && step > 0) shared.ring.empty[previous].arrive();
    }
    previous = at.stage;
  }
  cute::warpgroup_wait<0>();
  (cute::warpgroup_fence_operand(sums[kIndex]), ...);
  sync_consumers();  // The sums replace the stages.
#pragma unroll
  for (int i = 0; i < kTileM / 2; ++i) {
    shared.sums[i / 4 * 8 + gpu::lane() % 4 * 2 + i % 2][column + i / 2 % 2 * 8] = sums[i];
  }
}

template <typename T, typename Decoder, int kTileM>
__device__ inline void finish(const Parameters& given, const Tile& tile,
                              Shared<Decoder::kBits, kTileM>& shared) {
  constexpr float kFactor = Decoder::kSumFactor;
  const int n_split = given.n_split, thread = threadIdx.x - kWarpgroup;
  if (n_split == 1) {
    sync_consumers();
    return finish_sums<T>(given.work, tile, kFactor, thread, kConsumerThreads,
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
  finish_sums<T>(given.work, tile, kFactor, blockIdx.x % n_split * kConsumerThreads + thread,
                 n_split * kConsumerThreads, sum_of_blocks);
  __syncwarp();
  cute::cluster_sync();  // The other blocks may still read this one's sums.
}

template <typename T, typename Decoder, int kTileM>
__global__ void __launch_bounds__(kThreads, Shared<Decoder::kBits, kTileM>::kMaxBlocks)
    product_kernel(const __grid_constant__ Parameters given) {
  using Own = Shared<Decoder::kBits, kTileM>;
  extern __shared__ __align__(1024) uint4 memory[];
  Own& shared = *reinterpret_cast<Own*>(memory);
  if (threadIdx.x < kMaxStages) {
    shared.ring.init(threadIdx.x, 1 + kWarpgroup, kConsumerThreads);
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
  const int all_steps = (given.work.k + Own::kTileK - 1) / Own::kTileK;
  const int first = all_steps * split / n_split, n_step = all_steps * (split + 1) / n_split - first;
  tile.k_range.first = first * Own::kTileK;
  // The shuffle shows the compiler that a warp does not diverge here.
  if (gpu::shuffle(threadIdx.x / kWarpgroup, 0) == 0) {
    cutlass::arch::warpgroup_reg_dealloc<48>();
    produce<T, Decoder>(given, tile, shared, n_step);
    __syncwarp();
    for (int i = 0; i < 2 && n_split > 1; ++i) cute::cluster_sync();  // To match those in `finish`.
  } else {
    cutlass::arch::warpgroup_reg_alloc<Own::kMaxBlocks == 2 ? 96 : 224>();
    consume<T, Decoder>(shared, n_step, given.n_stage, std::make_index_sequence<kTileM / 2>());
    finish<T, Decoder>(given, tile, shared);
  }
}

template <typename T, typename Decoder, int kTileM>
void launch(Gpu device, const Product& product, const Plan& plan) {
  using Own = Shared<Decoder::kBits, kTileM>;
  Parameters given{{}, {}, Tiled(product, plan, kTileN)};
  given.a = map_slices(product.a_data<char>(), 1, gpu::kVectorBytes, product.m, product.k, kTileM);
  for (int part = 0; part < product.n_part; ++part) {
    const Arrays& codes = product.b[part].elements();
    given.codes[part] =
        map_slices(codes.base, codes.max_index + 1, max<int64_t>(codes.step, gpu::kVectorBytes),
                   product.is_joined() ? product.widths[part] : product.n, row_bytes(product) / 2,
                   kBox, Own::kRowVectors * 8);
  }
  const int64_t n_tile = given.work.n_tile(), n_processor = gpu::multiprocessors();
  // With a block on each multiprocessor, clusters of more than two do not all fit at once.
  const int max_split = min<int>(2 * Own::kMaxBlocks, product.k / kMinSplitK);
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
  gpu::allow_shared_memory(product_kernel<T, Decoder, kTileM>, gpu::max_shared_memory());
  gpu::launch(device, {n_tile * given.n_split, kThreads, bytes, given.n_split},
              product_kernel<T, Decoder, kTileM>, given);
}

}  // namespace

void multiply_wgmma(Gpu device, const Product& product, const Plan& given) {
  Plan plan = given;
  // Shorter tiles decode the weights more often, but that is better than idle multiprocessors.
  while (!plan.tiles && plan.tile_m > 64 &&
         4 * Tiled(product, plan, kTileN).n_tile() <= gpu::multiprocessors()) {
    plan.tile_m /= 2;
  }
  visit_decoder(product, [&](auto element, auto decoder) {
    using T = decltype(element);
    using Decoder = decltype(decoder);
    if (plan.tile_m == 32) return launch<T, Decoder, 32>(device, product, plan);
    if (plan.tile_m == 64) return launch<T, Decoder, 64>(device, product, plan);
    if (plan.tile_m == 128) return launch<T, Decoder, 128>(device, product, plan);
    launch<T, Decoder, 256>(device, product, plan);
  });
}

}  // namespace pco::gemm::quantized
