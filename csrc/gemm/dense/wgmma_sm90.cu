// Grouped products on Hopper. The tensor cores are the limit, so nothing else may hold them up.
//
// A block stays on its multiprocessor and takes one 128 x 256 tile after another. Its warps work
// side by side: a producer fills a ring of stages, two consumer warpgroups multiply 64 rows each
// with wgmma, and three warps run the epilogue on the previous tile, from shared memory. The two
// blocks of a cluster take neighbouring tiles, and if these share an expert, each loads half of its
// weights for both.
//
// Four stages are 5% to 10% faster than three, but leave room for only half of a result. So the
// second consumer keeps its half in registers until the epilogue has finished the first.
#include "gemm/dense/load_sm90.cuh"
#include "gemm/epilogue/rounded_gpu.cuh"

namespace pco::gemm::dense {
namespace {

using Sums = float[kTileN / 2];

template <typename T, Form kForm, size_t... kIndex>
__device__ inline void multiply_stage(const Stage& stage, int consumer, bool is_first, Sums& sums,
                                      std::index_sequence<kIndex...>) {
  constexpr Major kA = kForm == Form::kWeightGrad ? Major::MN : Major::K;
  constexpr Major kB = kForm == Form::kTransposed ? Major::K : Major::MN;
  using Mma =
      std::conditional_t<std::is_same_v<T, BFloat16>, gmma::MMA_64x256x16_F32BF16BF16_SS<kA, kB>,
                         gmma::MMA_64x256x16_F32F16F16_SS<kA, kB>>;
  (cute::warpgroup_fence_operand(sums[kIndex]), ...);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kBox / 16; ++k) {
    Mma::fma(describe<kA>(&stage.a[consumer], k), describe<kB>(stage.b, k), sums[kIndex]...,
             is_first && k == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  }
  cute::warpgroup_commit_batch();
}

// A consumer's rounded result, on its way to the epilogue.
template <typename T, int kConsumer>
class Handover {
 public:
  __device__ explicit Handover(Shared& shared) : shared_(shared) {}

  __device__ void take(Sums& sums) {
    const auto rounded = [&](int i) {
      float block[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        cute::warpgroup_fence_operand(sums[8 * i + j]);
        block[j] = sums[8 * i + j];
      }
      return gpu::round_to<T>(block);
    };
    if (kConsumer == 0) return store(rounded);
    flush();
#pragma unroll
    for (int i = 0; i < kTileN / 16; ++i) blocks_[i] = rounded(i);
    is_held_ = true;
  }

  __device__ void flush_if_room() {
    if (is_held_ && __all_sync(~0u, shared_.result_empty[kConsumer].test_wait(phase_))) flush();
  }

  __device__ void flush() {
    if (is_held_) store([&](int i) { return blocks_[i]; });
    is_held_ = false;
  }

 private:
  // `block(i)` is this thread's part of 16 rows by the i-th 16 columns.
  template <typename Block>
  __device__ void store(Block block) {
    shared_.result_empty[kConsumer].wait(phase_);
    const uint32_t row = threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % 16;
#pragma unroll
    for (int i = 0; i < kTileN / 16; ++i) {
      const auto [words] = block(i);
      uint4& to = shared_.result[row][i / 4 * 8 + ((i % 4 * 2 + gpu::lane() / 16) ^ row % 8)];
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    reinterpret_cast<cute::uint128_t&>(to));
    }
    __syncwarp();
    if (gpu::lane() == 0) shared_.result_full.arrive();
    phase_ ^= 1;
  }

  Shared& shared_;
  gpu::Vector<T> blocks_[kTileN / 16];
  int phase_ = kConsumer == 0;  // At the start, the first consumer need not wait.
  bool is_held_ = false;
};

template <typename T, Form kForm, int kConsumer>
__device__ inline void consume(const Parameters& given, Shared& shared) {
  const int n_row_tile = given.schedule.n_row_tile(), n_tile = given.schedule.n_tile(n_row_tile);
  const bool gathers = kForm == Form::kPlain && given.product.sources;
  Gather gather;
#pragma unroll 1
  for (int stage = 0; stage < kStages && gathers; ++stage) {
    gather.copy_next(given, n_row_tile, stage, shared);
  }
  Handover<T, kConsumer> handover(shared);
  const auto release = [&](int stage) {
    shared.ring.empty[stage].arrive(gpu::lane(), gpu::lane() < kCluster);
    if (gathers) gather.copy_next(given, n_row_tile, stage, shared);
  };
  int n_step, n_row;
  const auto look_up = [&](int index) {
    if (index >= n_tile) return;
    const Tile tile = given.schedule.at(index, n_row_tile);
    n_step = steps_in(tile) * parts_summed<kForm>(given.product) + low_rank_steps(given.product);
    n_row = tile.rows.count;
  };
  look_up(blockIdx.x);
  Cursor at;
  Sums sums = {};
  for (int index = blockIdx.x; index < n_tile; index += gridDim.x) {
    if (kConsumer * kBox < n_row && n_step > 0) {
      for (int step = 0; step < n_step; ++step, at.advance(kStages)) {
        shared.ring.wait_until_full(at);
        multiply_stage<T, kForm>(shared.stages[at.stage], kConsumer, step == 0, sums,
                                 std::make_index_sequence<kTileN / 2>());
        cute::warpgroup_wait<1>();
        if (step > 0) release(at.before(kStages));
        handover.flush_if_room();
      }
      look_up(index + gridDim.x);  // While the last stage is multiplied.
      cute::warpgroup_wait<0>();
      release(at.before(kStages));
    } else {
      for (int step = 0; step < n_step; ++step, at.advance(kStages)) {
        shared.ring.wait_until_full(at);
        release(at.stage);
        handover.flush_if_room();
      }
      look_up(index + gridDim.x);
    }
    handover.take(sums);
  }
  handover.flush();
}

template <typename T, Form kForm>
__device__ inline void finish_tiles(const Parameters& given, Shared& shared) {
  const int n_row_tile = given.schedule.n_row_tile(), n_tile = given.schedule.n_tile(n_row_tile);
  for (int index = blockIdx.x; index < n_tile; index += gridDim.x) {
    Tile tile = given.schedule.at(index, n_row_tile);
    const Rows all = tile.rows;
#pragma unroll 1
    for (int half = 0; half < kConsumers; ++half) {
      tile.rows = {all.first + half * kBox, min(all.count - half * kBox, int{kBox})};
      const TileEpilogue<T, kTileN, kEpilogueThreads, true> epilogue(given.product.epilogue, tile,
                                                                     threadIdx.x - kWarp);
      epilogue.template run<kForm>(
          [&](int row, int v) {
            const bool is_idle = kForm == Form::kWeightGrad && tile.k_range.count == 0;
            return bit_cast<gpu::Vector<T>>(is_idle ? uint4{} : shared.result[row][v ^ (row & 7)]);
          },
          [&] { shared.result_full.wait(half); });
      __syncwarp();
      if (gpu::lane() == 0) shared.result_empty[1 - half].arrive();
    }
  }
}

template <typename T, Form kForm>
__global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kCluster)
    product_kernel(const __grid_constant__ Parameters given) {
  extern __shared__ Shared memory[];
  Shared& shared = *memory;
  constexpr int kWarps = kWarpgroup / kWarp;
  if (threadIdx.x == 0) {
    const bool gathers = kForm == Form::kPlain && given.product.sources;
    for (int stage = 0; stage < kStages; ++stage) {
      shared.ring.init(stage, gathers ? 1 + kConsumers * kWarpgroup : 1,
                       kCluster * kConsumers * kWarps);
    }
    shared.result_full.init(kWarps);
    for (ClusterBarrier& barrier : shared.result_empty) barrier.init(kEpilogueThreads / kWarp);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  gpu::wait_for_previous_kernel();
  // Registers for each consumer. Gathering, in a plain product, and holding a result need more.
  constexpr int kFirst = kForm == Form::kPlain ? kRegisters : 160, kSecond = kFirst + 64;
  const int warp = uniform(gpu::warp_in_block());
  if (warp < kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<3 * kRegisters - kFirst - kSecond>();
    if (warp > 0) {
      finish_tiles<T, kForm>(given, shared);
    } else if (cute::elect_one_sync()) {
      produce<kForm>(given, shared);
    }
  } else if (warp < 2 * kWarps) {
    if constexpr (kFirst < kRegisters) {
      cutlass::arch::warpgroup_reg_dealloc<kFirst>();
    }
    consume<T, kForm, 0>(given, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<kSecond>();
    consume<T, kForm, 1>(given, shared);
  }
  __syncwarp();
  cute::cluster_sync();  // The other block may still write to this one's barriers.
}

Parameters parameters_for(const Product& product, const Plan& plan) {
  Parameters given{{}, {}, {}, {}, product, Schedule(product, plan, kTileN)};
  if (product.form == Form::kWeightGrad) {
    given.a = map_windows(product.a_data<char>(), product.k, product.lda);
  } else if (!product.sources) {
    const int64_t n_part = product.form == Form::kTransposed ? product.n_part : 1;
    given.a = map_rows(product.a_data<char>(), n_part * product.m, product.k);
  }
  for (int part = 0; part < product.n_part; ++part) {
    const Arrays& b = product.b[part].elements();
    given.b[part] = product.form == Form::kPlain        ? map_matrices(b, product.k, product.n)
                    : product.form == Form::kTransposed ? map_matrices(b, product.n, product.k)
                                                        : map_windows(b.base, product.k, product.n);
  }
  if (const LowRank& own = product.low_rank; own.k > 0) {
    given.low_rank_a = map_rows(own.a, product.m, own.k);
    for (int part = 0; part < 2 && own.b[part]; ++part) {
      const Arrays b = product.low_rank_b(part);
      given.low_rank_b[part] = product.form == Form::kPlain ? map_matrices(b, own.k, product.n)
                                                            : map_matrices(b, product.n, own.k);
    }
  }
  return given;
}

}  // namespace

void multiply_wgmma(Gpu device, const Product& product, const Plan& plan) {
  const Parameters given = parameters_for(product, plan);
  const int64_t blocks =
      min<int64_t>(given.schedule.max_tiles(), gpu::multiprocessors() / kCluster * kCluster);
  visit_form(product.form, [&](auto form) {
    constexpr Form kForm = decltype(form)::value;
    const auto kernel = product.type == FloatType::kBFloat16 ? product_kernel<BFloat16, kForm>
                                                             : product_kernel<Float16, kForm>;
    gpu::allow_shared_memory(kernel, sizeof(Shared));
    gpu::launch(device, {blocks, kThreads, sizeof(Shared)}, kernel, given);
  });
}

}  // namespace pco::gemm::dense
