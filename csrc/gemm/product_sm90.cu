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
#include <cuda.h>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "gemm/epilogue_gpu.cuh"
#include "gemm/kernels_gpu.cuh"
#include "gemm/tensor_maps_sm90.cuh"

namespace pco::gemm {
namespace {

using cutlass::arch::ClusterBarrier;
using cutlass::arch::ClusterTransactionBarrier;
using cute::SM90::GMMA::Major;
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

// TMA cannot gather rows, and one warp would be too slow. So each consumer warp copies its own 16
// rows into a stage as soon as it has finished with that stage. A row without a token gets zeros:
// if all such rows read one token, its part of the cache would hold up every block.
class Gather {
 public:
  __device__ void copy_next(const Parameters& given, int n_row_tile, int stage, Shared& shared) {
    const Product& product = given.product;
    const int n_vector = product.depth / 8, v = gpu::lane() % 8;
    if (index_ >= given.schedule.n_tile(n_row_tile)) return;
    if (done_ == 0) {
      const Rows rows = given.schedule.at(index_, n_row_tile).rows;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = row(i) < rows.count ? product.token_of(rows.first + row(i)) : -1;
        starts_[i] = token < 0 ? kNoToken : static_cast<uint32_t>(token) * n_vector;
      }
    }
    const uint4* from = static_cast<const uint4*>(product.a) + done_ + v;
    auto* to = reinterpret_cast<uint4(*)[8]>(shared.stages[stage].a);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool exists = done_ + v < n_vector && starts_[i] != kNoToken;
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(from[starts_[i]], to[row(i)][v ^ row(i) % 8], exists);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&shared.stage_full[stage]));
    if ((done_ += 8) >= n_vector) done_ = 0, index_ += gridDim.x;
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
__device__ inline BoxAt box_of_a(const Product& product, const Tile& tile, int part, int step, int i) {
  if (kForm == Form::kWeightGrad) return window(tile.depth, step, tile.rows.first + i * kBox);
  const int first = tile.rows.first + part * static_cast<int>(product.epilogue.n_row);
  return {step * kBox, first + i * kBox, 0};
}

template <Form kForm>
__device__ inline void produce(const Parameters& given, Shared& shared) {
  constexpr auto kCache = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const Product& product = given.product;
  const bool gathers = kForm == Form::kPlain && product.sources;
  const int n_row_tile = given.schedule.n_row_tile();
  Cursor at;
  for (int index = blockIdx.x; index < given.schedule.n_tile(n_row_tile); index += gridDim.x) {
    const Tile tile = given.schedule.at(index, n_row_tile);
    const bool shares = given.schedule.at(index ^ 1, n_row_tile).expert == tile.expert;
    const int matrices[2] = {static_cast<int>(product.b[0].index_of(tile.expert)),
                             static_cast<int>(product.b[1].index_of(tile.expert))};
    for (int part = 0; part < parts_summed<kForm>(product); ++part) {
      for (int step = 0; step < steps_in(tile); ++step, at.advance()) {
        Stage& stage = shared.stages[at.stage];
        ClusterTransactionBarrier& full = shared.stage_full[at.stage];
        auto* arrived = reinterpret_cast<uint64_t*>(&full);
        shared.stage_empty[at.stage].wait(at.lap ^ 1);
          full.arrive_and_expect_tx(gathers ? sizeof(stage.b) : sizeof(stage));
#pragma unroll
          for (int i = 0; i < kWeightBoxes; ++i) {
            auto [own_part, column] = weight_column<kColumns>(product, tile, i * kBox);
            if (kForm == Form::kTransposed) own_part = part;
            const int matrix = own_part ? matrices[1] : matrices[0];
            const BoxAt box = kForm == Form::kPlain        ? BoxAt{column, step * kBox, matrix}
                              : kForm == Form::kTransposed ? BoxAt{step * kBox, column, matrix}
                                                           : window(tile.depth, step, column);
            const CUtensorMap* map = &given.b[own_part];
            if (!shares) {
              cute::SM90_TMA_LOAD_3D::copy(map, arrived, kCache, &stage.b[i], box.x, box.y, box.z);
            } else if (i / 2 == index % 2) {
              cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, arrived, 0b11, kCache, &stage.b[i], box.x,
                                                     box.y, box.z);
            }
          }
#pragma unroll
          for (int i = 0; i < kConsumers && !gathers; ++i) {
            const BoxAt box = box_of_a<kForm>(product, tile, part, step, i);
            cute::SM90_TMA_LOAD_3D::copy(&given.a, arrived, kCache, &stage.a[i], box.x, box.y, box.z);
          }
      }
    }
  }
}

// Describes the k-th 16 elements of the depth of adjacent boxes. `kMajor` is their contiguous axis.
template <Major kMajor>
__device__ inline uint64_t describe(const Box* boxes, int k) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.layout_type_ = static_cast<int>(cute::SM90::GMMA::LayoutType::B128);
  descriptor.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : sizeof(Box) / 16;
  descriptor.bitfield.stride_byte_offset_ = 8 * sizeof(Box::rows[0]) / 16;
  const uint32_t start = cute::cast_smem_ptr_to_uint(boxes) % (1 << 18) / 16;
  constexpr int kBytes = 16 * (kMajor == Major::K ? 2 : sizeof(Box::rows[0]));
  return descriptor.desc_ | (start + k * kBytes / 16);
}

using Sums = float[kColumns / 2];

template <typename T, Form kForm, size_t... kIndex>
__device__ inline void multiply_stage(const Stage& stage, int consumer, bool is_first, Sums& sums,
                                      std::index_sequence<kIndex...>) {
  namespace gmma = cute::SM90::GMMA;
  constexpr Major kA = kForm == Form::kWeightGrad ? Major::MN : Major::K;
  constexpr Major kB = kForm == Form::kTransposed ? Major::K : Major::MN;
  using Mma = std::conditional_t<std::is_same_v<T, BFloat16>, gmma::MMA_64x256x16_F32BF16BF16_SS<kA, kB>,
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
    for (int i = 0; i < kColumns / 16; ++i) blocks_[i] = rounded(i);
    is_held_ = true;
  }

  __device__ void flush_if_room() {
    if (is_held_ && __all_sync(~0u, shared_.result_empty[kConsumer].test_wait(lap_))) flush();
  }

  __device__ void flush() {
    if (is_held_) store([&](int i) { return blocks_[i]; });
    is_held_ = false;
  }

 private:
  // `block(i)` is this thread's part of 16 rows by the i-th 16 columns.
  template <typename Block>
  __device__ void store(Block block) {
    shared_.result_empty[kConsumer].wait(lap_);
    const uint32_t row = threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % 16;
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
      const auto [words] = block(i);
      uint4& to = shared_.result[row][i / 4 * 8 + ((i % 4 * 2 + gpu::lane() / 16) ^ row % 8)];
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    reinterpret_cast<cute::uint128_t&>(to));
    }
    __syncwarp();
    if (gpu::lane() == 0) shared_.result_full.arrive();
    lap_ ^= 1;
  }

  Shared& shared_;
  gpu::Vector<T> blocks_[kColumns / 16];
  int lap_ = kConsumer == 0;  // At the start, the first consumer need not wait.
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
    shared.stage_empty[stage].arrive(gpu::lane(), gpu::lane() < kCluster);
    if (gathers) gather.copy_next(given, n_row_tile, stage, shared);
  };
  int n_step, n_row;
  const auto look_up = [&](int index) {
    if (index >= n_tile) return;
    const Tile tile = given.schedule.at(index, n_row_tile);
    n_step = steps_in(tile) * parts_summed<kForm>(given.product);
    n_row = tile.rows.count;
  };
  look_up(blockIdx.x);
  Cursor at;
  Sums sums = {};
  for (int index = blockIdx.x; index < n_tile; index += gridDim.x) {
    if (kConsumer * kBox < n_row && n_step > 0) {
      for (int step = 0; step < n_step; ++step, at.advance()) {
        shared.stage_full[at.stage].wait(at.lap);
        multiply_stage<T, kForm>(shared.stages[at.stage], kConsumer, step == 0, sums,
                                 std::make_index_sequence<kColumns / 2>());
        cute::warpgroup_wait<1>();
        if (step > 0) release(at.previous_stage());
        handover.flush_if_room();
      }
      look_up(index + gridDim.x);  // While the last stage is multiplied.
      cute::warpgroup_wait<0>();
      release(at.previous_stage());
    } else {
      for (int step = 0; step < n_step; ++step, at.advance()) {
        shared.stage_full[at.stage].wait(at.lap);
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
      const TileEpilogue<T, kColumns, kEpilogueThreads, true> epilogue(given.product.epilogue, tile,
                                                                       threadIdx.x - kWarp);
      epilogue.template run<kForm>(
          [&](int row, int v) {
            const bool is_idle = kForm == Form::kWeightGrad && tile.depth.count == 0;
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
      shared.stage_full[stage].init(gathers ? 1 + kConsumers * kWarpgroup : 1);
      shared.stage_empty[stage].init(kCluster * kConsumers * kWarps);
    }
    shared.result_full.init(kWarps);
    for (ClusterBarrier& barrier : shared.result_empty) barrier.init(kEpilogueThreads / kWarp);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  gpu::wait_for_previous_kernel();
  // The consumers' registers. Only those of a plain product gather, and the second holds a result.
  constexpr int kFirst = kForm == Form::kPlain ? kRegisters : 160, kSecond = kFirst + 64;
  // The shuffle shows the compiler that a warp does not diverge here.
  const int warp = gpu::shuffle(gpu::warp_in_block(), 0);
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
  const int64_t n_row = product.epilogue.n_row;
  Parameters given{{}, {}, product, Schedule(product, plan, kColumns)};
  if (product.form == Form::kWeightGrad) {
    given.a = map_windows(product.a, n_row, product.depth);
  } else if (!product.sources) {
    const int n_part = product.form == Form::kTransposed ? product.n_part : 1;
    given.a = map_slices(static_cast<const char*>(product.a), 1, gpu::kVectorBytes, n_part * n_row, product.depth);
  }
  for (int part = 0; part < product.n_part; ++part) {
    const Matrices& b = product.b[part];
    given.b[part] = product.form == Form::kPlain        ? map_matrices(b, product.depth, product.width())
                    : product.form == Form::kTransposed ? map_matrices(b, product.width(), product.depth)
                                                        : map_windows(b.base, n_row, product.width());
  }
  return given;
}

}  // namespace

void multiply_sm90(Gpu device, const Product& product, const Plan& plan) {
  const Parameters given = parameters_for(product, plan);
  const int64_t blocks = min<int64_t>(given.schedule.max_tiles(), gpu::multiprocessors() / kCluster * kCluster);
  visit_form(product.form, [&](auto form) {
    constexpr Form kForm = decltype(form)::value;
    const auto kernel = product.type == FloatType::kBFloat16 ? product_kernel<BFloat16, kForm>
                                                             : product_kernel<Float16, kForm>;
    gpu::allow_shared_memory(kernel, sizeof(Shared));
    gpu::launch(device, {blocks, kThreads, sizeof(Shared)}, kernel, given);
  });
}

}  // namespace pco::gemm
