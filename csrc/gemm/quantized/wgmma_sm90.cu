// Dozens to hundreds of rows times quantized weights, on Hopper. The weights are wgmma's first
// operand, which may come from registers, so each is decoded once for up to 128 rows of `a`. With
// more rows and tiles, large/wgmma_sm90.cu takes over.
//
// A producer warpgroup fills a ring of stages: `a` and the codes by TMA, and the scales as ready
// factors. Two consumer warpgroups take 64 of the tile's columns each. If there are too few
// tiles for the GPU, the blocks of a cluster share a range of K, and add up their sums in order.
#include "gemm/epilogue/rounded_gpu.cuh"
#include "gemm/quantized/decoders_gpu.cuh"
#include "gemm/quantized/tiles_gpu.cuh"
#include "gemm/sm90/cluster_sum_sm90.cuh"

namespace pco::gemm::quantized {
namespace {

constexpr int kConsumerThreads = kConsumers * kWarpgroup, kTileN = kConsumers * kBox;
constexpr int kEarlyStages = 2, kMaxStages = 8;
constexpr int kMinSplitK = 512;  // A shorter share is not worth the sum across blocks.

__device__ inline void sync_consumers() { sync_warpgroups(kConsumers, 1); }

// A consumer's thread has this column of the tile, and the one 8 further on.
__device__ inline uint32_t own_column() {
  return (threadIdx.x - kWarpgroup) / gpu::kWarp * 16 + gpu::lane() / 4;
}

struct Parameters {
  CUtensorMap a, codes[kMaxParts];
  Tiled work;
  Epilogue epilogue;  // Without the biases, which are added with the outer scales.
  int n_split, n_stage, all_steps;

  // A block's steps along K, by its rank in the cluster. `n_split` is 1, 2 or 4, so a shift by half
  // of it divides by it.
  __device__ Rows steps_of(int rank) const {
    const int shift = n_split / 2, first = all_steps * rank >> shift;
    return {first, (all_steps * (rank + 1) >> shift) - first};
  }
};

template <int kBits, int kTileM>
struct Shared {
  // The blocks whose registers fit on a multiprocessor.
  static constexpr int kMaxBlocks = kTileM <= 64 ? 2 : 1;
  static constexpr int kTileK = 2 * kBox, kMaxSplit = kTileM == 32 ? 4 : 2;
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
  ClusterTransactionBarrier has_sums;  // Those of the cluster's other blocks.
  ColumnTerms terms[kTileN];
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
  // Each warp starts one of a stage's four copies.
  const int warp = uniform(gpu::warp_in_block()), box = warp % 2;
  const bool copies_codes = warp < 2;
  const Tiled::Source own = work.source(tile, box * kBox);
  const int matrix = own.b.elements().index_of(tile.expert);
  const int n_byte = (copies_codes ? sizeof(Own::Stage::codes) : sizeof(Own::Stage::a)) / 2;
  const auto copy = [&](int step, int stage) {
    auto& to = shared.stages[stage];
    const int start = tile.k_range.first + step * Own::kTileK;
    if (!cute::elect_one_sync()) return;
    if (copies_codes) {
      shared.ring.load(stage, given.codes[own.part], {start / 16 * Decoder::kBits, own.row, matrix},
                       to.codes[box * kBox]);
    } else {
      shared.ring.load(stage, given.a, {start + box * kBox, tile.rows.first, 0}, to.a[box]);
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
    StoredScales stored[kCount];
    const auto load = [&](int step) {
      const int start = tile.k_range.first + step * Own::kTileK + slot * kScaledColumns;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        stored[i] = Decoder::load(work, kScale, scales[i], min(start, work.k - 1));
    };
    load(0);
    const int n_stage = uniform(given.n_stage);
    // The ring is filled in two goes. Otherwise a block that starts late would find its first stage
    // queued behind all the stages of the others.
    const auto copy_first = [&](int step, int end) {
#pragma unroll 1
      for (; step < min(n_step, end); ++step) copy(step, step);
    };
    copy_first(0, kEarlyStages);
    Cursor at;
    for (int step = 0; step < n_step; ++step, at.advance(n_stage)) {
      uint32_t pairs[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) pairs[i] = Decoder::factors(work, kScale, stored[i]);
      load(step + 1);
      if (step >= n_stage) shared.ring.wait_until_empty(at), copy(step, at.stage);
#pragma unroll
      for (int i = 0; i < Own::kScales; ++i) {
        auto& to = shared.stages[at.stage].factors[column(i % kCount)];
        to.pairs[kCount == 1 ? i : slot] = pairs[i % kCount];
      }
      shared.ring.arrive_as_warp(at.stage, n_byte, false);
      if (step == 0) copy_first(kEarlyStages, n_stage);
    }
    if (given.n_split == 1) return;
    // The next stage becomes the inbox for the other blocks' sums. The cluster's barrier tells them
    // when it is free: consumers arrive at their start, and wait in `write_totals`.
    shared.ring.wait_until_empty(at);
    __syncwarp();
    cute::cluster_sync();
  };
  visit_scales<Decoder>(work.b[0].scale_type, [&](auto scale_type) {
    if constexpr (size_of(decltype(scale_type)::value) > 1) {
      if (work.b[0].group_size % Own::kTileK == 0)  // A stage then has one scale for each column.
        return convert_all(scale_type, std::integral_constant<int, 1>{});
    }
    convert_all(scale_type, std::integral_constant<int, Own::kScales>{});
  });
}

template <typename T, typename Decoder, int kTileM>
__device__ inline void multiply(const Parameters& given, const Tile& tile,
                                Shared<Decoder::kBits, kTileM>& shared, int n_step,
                                float (&sums)[kTileM / 2]) {
  using Own = Shared<Decoder::kBits, kTileM>;
  constexpr int kRuns = Own::kTileK / kRun / 2;  // In each half of a stage.
  const uint32_t column = own_column();
  const uint32_t flips = column * Own::kRowVectors / 8 % Own::kRowVectors;
  const uint32_t selector = Decoder::selector(gpu::lane() % 4);
  gpu::wait_for_previous_kernel();
  if (const int own = threadIdx.x - kWarpgroup; own < kTileN)
    shared.terms[own] = column_terms<T>(given.work, tile, own);
  uint32_t fragments[2][kRuns][4];  // One half is decoded while the other is multiplied.
  Cursor at;
  for (int step = 0, previous = 0; step < n_step; ++step, at.advance(given.n_stage)) {
    const auto& own = shared.stages[at.stage];
    const uint64_t a = describe<gmma::Major::K>(own.a, 0);
    shared.ring.wait_until_full(at);
    const typename Own::Factors factors[] = {own.factors[column], own.factors[column + 8]};
    gpu::Vector<T> codes[Own::kRowVectors][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int n = 0; n < 2 * Own::kRowVectors; ++n) {
        // With one block on a multiprocessor, there are registers for both halves' codes at once.
        // Loading them during the previous stage is slower.
        const int v = n / 2, loaded_in = Own::kMaxBlocks == 1 ? 0 : 2 * v / Own::kRowVectors;
        if (half == loaded_in)
          codes[v][n % 2] = bit_cast<gpu::Vector<T>>(own.codes[column + n % 2 * 8][v ^ flips]);
      }
#pragma unroll
      for (int n = 0; n < 4 * kRuns; ++n) {
        const int run = half * kRuns + n / 4, lower = n % 2,
                  word = (2 * run + n / 2 % 2) * Decoder::kBits / 4;
        const auto& words = codes[word / 4][lower].words;
        uint32_t& pair = fragments[half][n / 4][n % 4];
        pair = Decoder::decode(words[word % 4], words[word % 4 | 1], selector,
                               factors[lower].pairs[run / 2], run % 2);
        cute::warpgroup_fence_operand(pair);
      }
      pin(sums);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        multiply_add<T>(fragments[half][i], a + half * kTileM * kBox / 8 + 2 * i, sums);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (half == 0) shared.ring.release_as_warp(previous, step > 0);
    }
    previous = at.stage;
  }
  cute::warpgroup_wait<0>();
  pin(sums);
}

// Each block of a cluster finishes a share of the tile's rows. This leaves their totals in
// `shared.sums`, and returns how many they are.
template <typename Decoder, int kSplit, int kTileM>
__device__ inline int write_totals(const Parameters& given, Shared<Decoder::kBits, kTileM>& shared,
                                   const float (&sums)[kTileM / 2]) {
  constexpr int kShare = kTileM / 2 / kSplit;
  float shares[kShare];
  if constexpr (kSplit > 1) {
    if (given.n_split < kSplit) return write_totals<Decoder, kSplit / 2>(given, shared, sums);
    using Sum = ClusterSum<kSplit, kTileM / 2>;
    static_assert(sizeof(typename Sum::Inbox) <= sizeof(shared.stages[0]));
    const auto inbox_of = [&](int rank) -> void* {
      return &shared.stages[given.steps_of(rank).count % given.n_stage];
    };
    cute::cluster_wait();
    Sum::run(sums, inbox_of, shared.has_sums, shares);
  }
  sync_consumers();  // The totals replace the stages.
  const float* const totals = kSplit > 1 ? shares : sums;
  const uint32_t column = own_column();
  const ColumnTerms terms[] = {shared.terms[column], shared.terms[column + 8]};
#pragma unroll
  for (int i = 0; i < kShare; ++i) {
    const ColumnTerms& own = terms[i / 2 % 2];
    shared.sums[i / 4 * 8 + gpu::lane() % 4 * 2 + i % 2][column + i / 2 % 2 * 8] =
        totals[i] * (Decoder::kSumFactor * own.outer_scale) + own.bias;
  }
  return 2 * kShare;
}

template <typename T>
__device__ inline void finish(const Parameters& given, const Tile& tile,
                              const float (*totals)[kTileN + 4]) {
  sync_consumers();
  const TileEpilogue<T, kTileN, kConsumerThreads, false> epilogue(given.epilogue, tile,
                                                                  threadIdx.x - kWarpgroup);
  epilogue.template run<Form::kPlain>([&](int row, int v) {
    const auto* from = reinterpret_cast<const float4*>(totals[row]) + 2 * v;
    const float4 a = from[0], b = from[1];
    return gpu::round_to<T>({a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w});
  });
}

template <typename T, typename Decoder, int kTileM>
__global__ void __launch_bounds__(kThreads, Shared<Decoder::kBits, kTileM>::kMaxBlocks)
    product_kernel(const __grid_constant__ Parameters given) {
  using Own = Shared<Decoder::kBits, kTileM>;
  extern __shared__ __align__(1024) uint4 memory[];
  Own& shared = *reinterpret_cast<Own*>(memory);
  if (threadIdx.x < kMaxStages) {
    shared.ring.init(threadIdx.x, kWarpgroup / gpu::kWarp, kConsumerThreads / gpu::kWarp);
    if (threadIdx.x == 0) shared.has_sums.init(1);
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x == gpu::kWarp) {
    cute::prefetch_tma_descriptor(&given.a);
    cute::prefetch_tma_descriptor(&given.codes[0]);
  }
  __syncthreads();
  if (given.work.plan.tiles) gpu::wait_for_previous_kernel();
  const int rank = blockIdx.x % given.n_split;
  Tile tile = given.work.tile(blockIdx.x / given.n_split);
  if (tile.rows.count == 0) return;
  const auto [first, n_step] = given.steps_of(rank);
  tile.k_range.first = first * Own::kTileK;
  if (uniform(threadIdx.x / kWarpgroup) == 0) {
    cutlass::arch::warpgroup_reg_dealloc<48>();
    produce<T, Decoder>(given, tile, shared, n_step);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Own::kMaxBlocks == 2 ? 96 : 224>();
    if (given.n_split > 1) cute::cluster_arrive_relaxed();
    float sums[kTileM / 2] = {};
    multiply<T, Decoder>(given, tile, shared, n_step, sums);
    const int n_row = write_totals<Decoder, Own::kMaxSplit>(given, shared, sums);
    tile.rows = {tile.rows.first + rank * n_row, min(n_row, tile.rows.count - rank * n_row)};
    finish<T>(given, tile, shared.sums);
  }
}

template <typename T, typename Decoder, int kTileM>
void launch(Gpu device, const Product& product, const Plan& plan) {
  using Own = Shared<Decoder::kBits, kTileM>;
  Parameters given{{}, {}, Tiled(product, plan, kTileN), product.epilogue.without_biases()};
  given.a = map_rows(product.a_data<char>(), product.m, product.k, kTileM);
  for (int part = 0; part < product.n_part; ++part) {
    given.codes[part] = map_matrices(product.b[part].elements(), product.width_of(part),
                                     row_bytes(product) / 2, kBox, Own::kRowVectors * 8);
  }
  const int64_t n_tile = given.work.n_tile(), n_processor = gpu::multiprocessors();
  // Clusters of four leave some multiprocessors of each group unused.
  const int max_split =
      min<int>(n_tile <= n_processor / 5 ? Own::kMaxSplit : 2, product.k / kMinSplitK);
  given.all_steps = ceil_div(product.k, Own::kTileK), given.n_split = 1;
  while (gpu::kLaunchesClusters && 2 * given.n_split <= max_split &&
         2 * given.n_split * n_tile <= n_processor) {
    given.n_split *= 2;
  }
  // Two blocks on a multiprocessor hide each other's start and end. The second may be the next
  // kernel's, which is worth more than stages if blocks are short.
  const bool is_short = kTileM == 32 && given.n_split > 1;
  const int n_block = n_tile > n_processor || is_short ? Own::kMaxBlocks : 1;
  constexpr int kHeader = offsetof(Own, stages), kStage = sizeof(typename Own::Stage);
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
  while (!plan.tiles && plan.tile_m > 32 &&
         4 * Tiled(product, plan, kTileN).n_tile() <= gpu::multiprocessors()) {
    plan.tile_m /= 2;
  }
  visit_decoder(product, [&](auto element, auto decoder) {
    using T = decltype(element);
    using Decoder = decltype(decoder);
    if constexpr (Decoder::kBits == 4) {
      if (!plan.tiles && product.m <= 16)
        return plan.tile_m = 16, launch<T, Decoder, 16>(device, product, plan);
    }
    if (plan.tile_m == 32) return launch<T, Decoder, 32>(device, product, plan);
    if (plan.tile_m == 64) return launch<T, Decoder, 64>(device, product, plan);
    launch<T, Decoder, 128>(device, product, plan);
  });
}

}  // namespace pco::gemm::quantized
