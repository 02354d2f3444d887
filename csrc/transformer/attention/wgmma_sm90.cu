// A prompt on Hopper. The tensor cores are the limit, so the softmax must hide behind them.
//
// A block stays on its multiprocessor, and takes one tile after another from a counter. A tile is
// 128 tokens of one head. A producer loads keys and values by TMA, and two consumer
// warpgroups have 64 queries each. The consumers take turns: each starts the next block's scores
// and the last block's sums together, and computes its softmax while the other one multiplies.
//
// Tiles are counted from the last token and the last key. So nothing past a sequence's length is
// loaded, the causal diagonal crosses one block, and TMA gives zeros for what sticks out in front.
#include "core/memory.h"
#include "gemm/sm90/pipeline_sm90.cuh"
#include "transformer/attention/kernels.h"
#include "transformer/attention/softmax_gpu.cuh"

namespace pco::transformer {
namespace {

using gemm::Cursor;
using gemm::describe;
using gemm::kBox;
using gemm::kConsumers;
using gemm::kWarpgroup;
using gemm::Major;
namespace gmma = gemm::gmma;

constexpr int kRows = kConsumers * kBox, kKeys = 2 * kBox, kStages = 2;
// Blocks that run together should find their keys and values in the L2 cache.
constexpr int64_t kCachedBytes = 24 << 20;

struct Parameters {
  CUtensorMap q, k, v;
  Attention work;
  uint32_t n_tile, section;  // A section is this many heads, whose longest tiles all come first.
  uint32_t* counter;
};

struct alignas(1024) Box {
  uint16_t elements[kBox][kBox];
};

struct Tile {
  int batch, head, first_token, length, end, n_block;  // `n_block` is -1 after the last tile.

  __device__ static Tile at(const Parameters& given, uint32_t index) {
    const Attention& work = given.work;
    const uint32_t n_all = work.n_batch * work.n_head();
    if (index >= n_all * given.n_tile) return {0, 0, 0, 0, 0, -1};
    const uint32_t first = index / (given.section * given.n_tile) * given.section;
    const uint32_t n_head = min(given.section, n_all - first);
    index -= first * given.n_tile;
    const uint32_t own = first + index % n_head;
    Tile tile{int(own / work.n_head()), int(own % work.n_head()),
              work.n_token - int(index / n_head + 1) * kRows};
    tile.length = work.lengths[tile.batch];
    tile.end = work.seen_by(tile.first_token + kRows - 1, tile.length).end;
    const int n_key = tile.end - work.seen_by(max(tile.first_token, 0), tile.length).first;
    tile.n_block = (n_key + kKeys - 1) / kKeys;
    return tile;
  }

  __device__ int first_key(int block) const { return end - (block + 1) * kKeys; }
};

// A block's keys, then the values of the block before it, and so on, pass through one ring.
template <int kSize>
struct Shared {
  static constexpr int kAcross = kSize / kBox, kSlots = 2 * kStages;
  Box q[kConsumers][kAcross];
  Box slots[kSlots][2 * kAcross];  // Keys are [across][down], and values [down][across].
  gemm::Ring<kSlots> ring;
  gemm::Ring<1> queries;  // It guards `q` and `tile`.
  Tile tile;
};

template <int kSize>
__device__ inline void load_tile(const Parameters& given, const Tile& tile, Cursor& at,
                                 Shared<kSize>& shared) {
  constexpr int kAcross = kSize / kBox;
  const auto load = [&](const CUtensorMap& map, auto& barrier, Box& box, int x, int y, int head) {
    constexpr auto kCache = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&barrier), kCache, &box, x, y,
                                 head, tile.batch);
  };
  shared.queries.full[0].arrive_and_expect_tx(sizeof(shared.q));
#pragma unroll
  for (int i = 0; i < kConsumers * kAcross; ++i) {
    load(given.q, shared.queries.full[0], shared.q[i / kAcross][i % kAcross], i % kAcross * kBox,
         tile.first_token + i / kAcross * kBox, tile.head);
  }
  const int kv_head = tile.head / given.work.group;
  const auto fill = [&](bool is_keys, int block) {
    shared.ring.wait_until_empty(at);
    shared.ring.full[at.stage].arrive_and_expect_tx(sizeof(shared.slots[0]));
#pragma unroll
    for (int i = 0; i < 2 * kAcross; ++i) {
      const int across = is_keys ? i / 2 : i % kAcross, down = is_keys ? i % 2 : i / kAcross;
      load(is_keys ? given.k : given.v, shared.ring.full[at.stage], shared.slots[at.stage][i],
           across * kBox, tile.first_key(block) + down * kBox, kv_head);
    }
    at.advance(shared.kSlots);
  };
  for (int block = 0; block <= tile.n_block; ++block) {
    if (block < tile.n_block) fill(true, block);
    if (block > 0) fill(false, block - 1);
  }
}

template <int kSize>
__device__ inline void produce(const Parameters& given, Shared<kSize>& shared) {
  Cursor queries, at;
  for (uint32_t index = blockIdx.x;; index = gridDim.x + atomicAdd(given.counter, 1)) {
    const Tile tile = Tile::at(given, index);
    shared.queries.wait_until_empty(queries);
    queries.advance(1);
    shared.tile = tile;
    if (tile.n_block < 0) return shared.queries.full[0].arrive();
    load_tile(given, tile, at, shared);
  }
}

template <int kCount>
__device__ inline void pin(float (&numbers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(numbers[i]);
}

template <typename T, int kAcross, size_t... kIndex>
__device__ inline void start_scores(const Box (&q)[kAcross], const Box* keys,
                                    float (&scores)[kKeys / 2], std::index_sequence<kIndex...>) {
  using Mma = std::conditional_t<std::is_same_v<T, BFloat16>,
                                 gmma::MMA_64x128x16_F32BF16BF16_SS<Major::K, Major::K>,
                                 gmma::MMA_64x128x16_F32F16F16_SS<Major::K, Major::K>>;
  pin(scores);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < 4 * kAcross; ++k) {
    Mma::fma(describe<Major::K>(&q[k / 4], k % 4), describe<Major::K>(&keys[k / 4 * 2], k % 4),
             scores[kIndex]..., k == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  }
  cute::warpgroup_commit_batch();
}

template <typename T, int kCount, size_t... kIndex>
__device__ inline void start_sums(gpu::Vector<T> (&weights)[kKeys / 16], const Box* values,
                                  float (&sums)[kCount], std::index_sequence<kIndex...>) {
  constexpr int kAcross = 2 * kCount / kBox;
  constexpr Major kA = Major::K, kB = Major::MN;
  using Mma =
      std::conditional_t<std::is_same_v<T, BFloat16>,
                         std::conditional_t<kAcross == 1, gmma::MMA_64x64x16_F32BF16BF16_RS<kA, kB>,
                                            gmma::MMA_64x128x16_F32BF16BF16_RS<kA, kB>>,
                         std::conditional_t<kAcross == 1, gmma::MMA_64x64x16_F32F16F16_RS<kA, kB>,
                                            gmma::MMA_64x128x16_F32F16F16_RS<kA, kB>>>;
#pragma unroll
  for (int i = 0; i < kKeys / 4; ++i) cute::warpgroup_fence_operand(weights[i / 4].words[i % 4]);
  pin(sums);
  cute::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < kKeys / 16; ++k) {
    const auto& [words] = weights[k];
    Mma::fma(words[0], words[1], words[2], words[3], describe<kB>(&values[k / 4 * kAcross], k % 4),
             sums[kIndex]..., gmma::ScaleOut::One);
  }
  cute::warpgroup_commit_batch();
}

// Each consumer has a named barrier, at which it waits for its turn at the tensor cores.
__device__ inline void wait_for_turn(int consumer) {
  cutlass::arch::NamedBarrier::sync(kConsumers * kWarpgroup, consumer);
}
__device__ inline void pass_turn(int consumer) {
  cutlass::arch::NamedBarrier::arrive(kConsumers * kWarpgroup, 1 - consumer);
}

template <typename T, int kSize>
__device__ inline void attend_tile(const Attention& work, const Tile& tile, int consumer,
                                   Cursor& at, Shared<kSize>& shared) {
  const int first_token = tile.first_token + (threadIdx.x / gpu::kWarp - 4) * 16;
  const int tokens[] = {first_token + row_of(0), first_token + row_of(1)};
  const Keys seen[] = {work.seen_by(tokens[0], tile.length), work.seen_by(tokens[1], tile.length)};
  const Keys by_all{work.seen_by(tile.first_token + kRows - 1, tile.length).first,
                    work.seen_by(tile.first_token, tile.length).end};
  RunningSoftmax softmax;
  float scores[kKeys / 2], sums[kSize / 2] = {};
  gpu::Vector<T> weights[kKeys / 16];
  const auto next_slot = [&] {
    shared.ring.wait_until_full(at);
    const int slot = at.stage;
    at.advance(shared.kSlots);
    return slot;
  };
  const auto release = [&](int slot) {
    if (gpu::lane() == 0) shared.ring.empty[slot].arrive();
  };
  const auto release_queries = [&] {
    shared.queries.empty[0].arrive();
  };  // Each thread has read the tile.
  const auto multiply_keys = [&](int slot) {
    start_scores<T>(shared.q[consumer], shared.slots[slot], scores,
                    std::make_index_sequence<kKeys / 2>());
  };
  const auto multiply_values = [&](int slot) {
    start_sums<T>(weights, shared.slots[slot], sums, std::make_index_sequence<kSize / 2>());
  };
  const auto weigh = [&](int block) {
    pin(scores);
    if (block == tile.n_block - 1) release_queries();
    const int first = tile.first_key(block);
    if (first < by_all.first || first + kKeys > by_all.end) hide_unseen(scores, first, seen);
    softmax.weigh(scores, work.scale);
  };
  const auto round_weights = [&] {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) weights[i] = gpu::round_to<T>(block_of(scores, i));
  };

  if (tile.n_block == 0) {
    release_queries();
  } else {
    const int first = next_slot();
    wait_for_turn(consumer);
    multiply_keys(first);
    pass_turn(consumer);
    cute::warpgroup_wait<0>();
    release(first);
    weigh(0);
    round_weights();
#pragma unroll 1
    for (int block = 1; block < tile.n_block; ++block) {
      const int keys = next_slot();
      wait_for_turn(consumer);
      multiply_keys(keys);
      softmax.decay(sums);
      const int values = next_slot();
      multiply_values(values);
      pass_turn(consumer);
      cute::warpgroup_wait<1>();
      release(keys);
      weigh(block);
      cute::warpgroup_wait<0>();
      pin(sums);
      release(values);
      round_weights();
    }
    softmax.decay(sums);
    const int last = next_slot();
    multiply_values(last);
    cute::warpgroup_wait<0>();
    pin(sums);
    release(last);
  }

  softmax.finish();
  T* rows[2];
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t offset = work.out.offset(tile.batch, tokens[half], tile.head);
    rows[half] = tokens[half] >= 0 ? work.out.at<T>(offset) : nullptr;
    factors[half] =
        work.normalizer(softmax.tops[half] * work.scale, softmax.totals[half], tile.head);
  }
  store_rows(sums, rows, factors, work.v.size);
}

template <typename T, int kSize>
__device__ inline void consume(const Attention& work, int consumer, Shared<kSize>& shared) {
  if (consumer == 1) pass_turn(consumer);
  for (Cursor queries, at;; queries.advance(1)) {
    shared.queries.wait_until_full(queries);
    Tile tile = shared.tile;
    tile.n_block = gpu::shuffle(tile.n_block, 0);
    if (tile.n_block < 0) break;
    attend_tile<T>(work, tile, consumer, at, shared);
  }
  if (consumer == 0) wait_for_turn(consumer);  // So that no arrival is left over.
}

template <typename T, int kSize>
__global__ void __launch_bounds__(gemm::kThreads, 1)
    wgmma_kernel(const __grid_constant__ Parameters given) {
  extern __shared__ Box memory[];
  auto& shared = *reinterpret_cast<Shared<kSize>*>(memory);
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < shared.kSlots; ++slot) {
      shared.ring.init(slot, 1, kConsumers * kWarpgroup / gpu::kWarp);
    }
    shared.queries.init(0, 1, kConsumers * kWarpgroup);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  gpu::wait_for_previous_kernel();
  // The shuffle shows the compiler that a warp does not diverge here.
  const int warpgroup = gpu::shuffle(threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (threadIdx.x == 0) produce(given, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume<T>(given.work, warpgroup - 1, shared);
  }
}

CUtensorMap map_heads(const Heads& heads, uint64_t n_batch, uint64_t n_token, uint64_t n_head) {
  const auto bytes = [](int64_t step) -> uint64_t { return 2 * step; };
  return gemm::map_tensor<4>(
      heads.values.data, {uint64_t(heads.size), n_token, n_head, n_batch},
      {bytes(heads.token_step), bytes(heads.head_step), bytes(heads.batch_step)});
}

template <int kSize>
void launch(Gpu device, const Parameters& given) {
  const Attention& work = given.work;
  const auto kernel = work.q.values.type == FloatType::kBFloat16 ? wgmma_kernel<BFloat16, kSize>
                                                                 : wgmma_kernel<Float16, kSize>;
  gpu::allow_shared_memory(kernel, sizeof(Shared<kSize>));
  const int64_t blocks =
      min<int64_t>(given.n_tile * work.n_batch * work.n_head(), gpu::multiprocessors());
  gpu::launch(device, {blocks, gemm::kThreads, sizeof(Shared<kSize>)}, kernel, given);
}

}  // namespace

void attend_wgmma(Gpu device, const Attention& work, const Splits& splits) {
  const int capacity = work.lengths.capacity;
  const int64_t head_bytes = int64_t{capacity} * (work.k.size + work.v.size) * 2;
  const int64_t n_cached =
      clamp<int64_t>(kCachedBytes / head_bytes, 1, work.n_batch * work.n_kv_head);
  const Parameters given{map_heads(work.q, work.n_batch, work.n_token, work.n_head()),
                         map_heads(work.k, work.n_batch, capacity, work.n_kv_head),
                         map_heads(work.v, work.n_batch, capacity, work.n_kv_head),
                         work,
                         static_cast<uint32_t>(ceil_div(work.n_token, kRows)),
                         static_cast<uint32_t>(n_cached * work.group),
                         static_cast<uint32_t*>(splits.scratch)};
  fill_zero(device, given.counter, sizeof(uint32_t));
  (max(work.k.size, work.v.size) <= 64 ? launch<64> : launch<128>)(device, given);
}

}  // namespace pco::transformer
