// Prompts and training steps with quantized weights, on Hopper: the product, and the gradient of
// its input. The weights are wgmma's first operand, which may come from registers. So they are
// decoded there, once for up to 256 rows of `a`, while the tensor cores work.
//
// The rows are wgmma's N, so a tile costs only as many as it has, in steps of 32. A block takes one
// tile after another. Its two consumer warpgroups have 64 columns each, and run their own epilogues
// while the producers load the next tile.
//
// On an H100, the power limit sets the speed as much as idle tensor cores do. It gained nothing to
// let one consumer run ahead, so that its epilogue overlaps with the other's products.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // For tiles of 160 rows.

#include "gemm/epilogue/rounded_gpu.cuh"
#include "gemm/quantized/large/fragments_sm90.cuh"
#include "gemm/quantized/large/load_sm90.cuh"

namespace pco::gemm::quantized::large {
namespace {

constexpr int kAllThreads = (kProducers + kConsumers) * kWarpgroup;
constexpr int kMinRows = 64;  // With fewer, decoding is the limit.

template <typename T, typename Decoder, Form kForm>
class Consumer {
 public:
  __device__ Consumer(const Parameters& given, Shared<Decoder::kBits, kForm>& shared, int warp)
      : given_(given),
        shared_(shared),
        warp_(warp),
        index_(warp / kWarps),
        n_step_(uniform(given.n_step)),
        fragments_(warp) {}

  __device__ __forceinline__ void run() {
    while (true) {
      shared_.ring.wait_until_full(at_);
      const Tile tile = half_of(uniform(shared_.tiles[at_.stage]), index_);
      if (tile.rows.count == 0) return release_result();
      multiply_at_least<kMinRows>(tile.rows.count);
      finish(tile);
      __syncwarp();  // Or ptxas would allow for a split warp in all of the loop, which is slower.
    }
  }

 private:
  using Loaded = typename Fragments<T, Decoder, kForm>::Loaded;

  __device__ void release_previous() const { shared_.ring.release_as_warp(at_.before(kStages)); }

  __device__ void release_result() {
    if (result_stage_ < 0) return;
    cute::tma_store_wait<0>();
    shared_.ring.release_as_warp(result_stage_);
    result_stage_ = -1;
  }

  // It leaves the rounded and transposed sums in `result_stage_`.
  template <int kRows>
  __device__ __forceinline__ void multiply_at_least(int n_row) {
    if constexpr (kRows < kTallRows) {
      if (n_row > kRows) return multiply_at_least<kRows + kRowStep>(n_row);
    }
    float sums[kRows / 2] = {};
    multiply(sums);
    scale(sums);
    release_previous();
#pragma unroll 1
    for (int step = 0; step < given_.low_rank_steps; ++step) add_low_rank(sums);
    const int n_stage = given_.result_stages();
    for (int i = 0; i < n_stage; ++i, at_.advance(kStages)) {
      const bool is_own = i == min(index_, n_stage - 1);
      shared_.ring.wait_until_full(at_);
      if (is_own) result_stage_ = at_.stage;
      shared_.ring.release_as_warp(at_.stage, !is_own);
    }
    if constexpr (kForm == Form::kPlain) {
      if (given_.exit == Exit::kActivated) {
#pragma unroll
        for (int row = 0; row < kRows; row += 32)
          fragments_.store_swiglu(sums + row / 2, row, result());
        return;
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; row += 16)
      fragments_.store(fragments_.round(sums + row / 2), row, result());
  }

  __device__ uint4* result() const {
    return shared_.stages[result_stage_]
        .a[given_.exit == Exit::kActivated ? index_ * kTallRows / 2 : 0];
  }

  // Half of a stage is decoded while the other half is multiplied. That is 3% to 8% faster than
  // whole stages or single fragments. It keeps the last stage.
  //
  // No wgmma runs on into the next step. ptxas would then keep its fragments' registers through the
  // whole kernel, for each height of tile, and run out of them.
  template <int kCount>
  __device__ __forceinline__ void multiply(float (&sums)[kCount]) {
    Loaded loaded[2];
    Fragment weights[2][2];
    const auto load = [&](int stage) {
      for (int half = 0; half < 2; ++half)
        loaded[half] = fragments_.load(shared_.stages[stage], half);
    };
    const auto decode = [&](int half) {
      for (int i = 0; i < 2; ++i) fragments_.decode(loaded[half], i, weights[half][i]);
    };
    const auto start = [&](int stage, int half) __attribute__((always_inline)) {
      pin(weights[half][0]), pin(weights[half][1]), pin(sums);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2; ++i)
        multiply_add<T>(weights[half][i], describe<Major::K>(shared_.stages[stage].a, 2 * half + i),
                        sums);
      cute::warpgroup_commit_batch();
    };
    load(at_.stage), decode(0);
    int n_left = n_step_;
#pragma unroll 1
    do {
      const int stage = at_.stage;
      at_.advance(kStages);
      const bool has_next = --n_left > 0, is_full = shared_.ring.is_full(at_);
      start(stage, 0);
      decode(1);
      if (has_next && !__all_sync(~0u, is_full)) shared_.ring.wait_until_full(at_);
      load(has_next ? at_.stage : stage);
      start(stage, 1);
      cute::warpgroup_wait<1>();
      decode(0), pin(weights[0][0]), pin(weights[0][1]);
      release_result();  // TMA has had most of a step to read it.
      cute::warpgroup_wait<0>();
      pin(sums);
      shared_.ring.release_as_warp(stage, has_next);
    } while (n_left > 0);
  }

  template <int kCount>
  __device__ __forceinline__ void scale(float (&sums)[kCount]) const {
    if constexpr (kForm == Form::kPlain) {
      const auto& all = shared_.stages[at_.before(kStages)].terms;
      const ColumnTerms terms[] = {all[fragments_.column(0)], all[fragments_.column(1)]};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const ColumnTerms& own = terms[i / 2 % 2];
        sums[i] = sums[i] * (Decoder::kSumFactor * own.outer_scale) + own.bias;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] *= Decoder::kSumFactor;
    }
  }

  template <int kCount>
  __device__ __forceinline__ void add_low_rank(float (&sums)[kCount]) {
    const auto& stage = shared_.stages[at_.stage];
    shared_.ring.wait_until_full(at_);
    Fragment own;
    fragments_.load_low_rank(stage, own);
    pin(own), pin(sums);
    cute::warpgroup_arrive();
    multiply_add<T>(own, describe<Major::K>(stage.a, 0), sums);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin(sums);
    at_.advance(kStages);
    release_previous();
  }

  __device__ __forceinline__ void finish(const Tile& tile) {
    cute::tma_store_fence();
    sync_warpgroups(1, 1 + index_);
    if (tile.column >= given_.work.column_tiles.value()) return;
    if (given_.exit == Exit::kCopied) return copy_out<8>(tile);
    if (kForm == Form::kPlain && given_.exit == Exit::kActivated) return copy_out<4>(tile);
    const TileEpilogue<T, kBox, kWarpgroup, true> epilogue(given_.epilogue, tile,
                                                           threadIdx.x % kWarpgroup);
    epilogue.template run<kForm>([own = result()](int row, int v) {
      return bit_cast<gpu::Vector<T>>(swizzled<8>(own, row, v));
    });
    release_result();
  }

  // TMA takes the whole boxes, while the next tile starts.
  template <int kVectors>
  __device__ void copy_out(const Tile& tile) const {
    const int n_whole = tile.rows.count / kRowStep * kRowStep, left = tile.column * kVectors * 8;
    const uint4* from = result();
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int i = 0; i < kTallRows / kRowStep / kWarps; ++i) {
        const int row = (i * kWarps + warp_ % kWarps) * kRowStep;
        if (row < n_whole)
          store(given_.out, {left, tile.rows.first + row, 0}, from + row * kVectors);
      }
      cute::tma_store_arrive();
    }
    if (n_whole == tile.rows.count) return;
    const int n_out = given_.epilogue.n_out, v = threadIdx.x % kVectors;
    T* const out = reinterpret_cast<T*>(given_.epilogue.out.base) + left + 8 * v;
#pragma unroll
    for (int i = 0; i < kRowStep * kVectors; i += kWarpgroup) {
      const int row = n_whole + (i + threadIdx.x % kWarpgroup) / kVectors;
      if (row < tile.rows.count && left + 8 * v < n_out) {
        *reinterpret_cast<uint4*>(out + int64_t{tile.rows.first + row} * n_out) =
            swizzled<kVectors>(from, row, v);
      }
    }
  }

  const Parameters& given_;
  Shared<Decoder::kBits, kForm>& shared_;
  const int warp_, index_, n_step_;
  const Fragments<T, Decoder, kForm> fragments_;
  Cursor at_;
  int result_stage_ = -1;  // The one that this consumer holds, if any.
};

template <typename T, typename Decoder, Form kForm>
__global__ void __launch_bounds__(kAllThreads, 1)
    product_kernel(const __grid_constant__ Parameters given) {
  auto& shared = shared_memory<Shared<Decoder::kBits, kForm>>();
  if (threadIdx.x < kStages) {
    shared.ring.init(threadIdx.x, kProducers * kWarps + given.gathers<kForm>() * kWarpgroup,
                     kConsumers * kWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  gpu::wait_for_previous_kernel();
  if (const int warp = uniform(gpu::warp_in_block()); warp < kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<64>();
    visit_scales<Decoder>(given.work.b[0].scale_type, [&](auto scale) {
      produce<WeightLoader<T, Decoder, decltype(scale)::value, kForm>>(given, shared, warp);
    });
  } else if (warp < kProducers * kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<64>();
    produce<RowLoader<T, kForm>>(given, shared, warp - kWarps);
  } else {
    cutlass::arch::warpgroup_reg_alloc<192>();
    Consumer<T, Decoder, kForm>(given, shared, warp - kProducers * kWarps).run();
  }
}

// Without groups: the height at which the busiest multiprocessor ends first.
int best_height(int64_t n_row, int64_t n_column) {
  constexpr int kFixedRows = 48;  // What a tile costs besides its rows.
  int best = 0;
  int64_t least = INT64_MAX;
  for (int height = kMinRows; height <= kTallRows; height += kRowStep) {
    const int64_t n_wave = ceil_div(ceil_div(n_row, height) * n_column, gpu::multiprocessors());
    if (const int64_t cost = n_wave * (height + kFixedRows); cost < least)
      least = cost, best = height;
  }
  return best;
}

Exit exit_for(const Product& product) {
  const Epilogue& own = product.epilogue;
  if (!own.gated) return own.accumulates ? Exit::kByEpilogue : Exit::kCopied;
  const bool is_usual = product.activates() && own.activation == Activation::kSwiGlu &&
                        own.order != Order::kInterleaved && !own.projections;
  return is_usual ? Exit::kActivated : Exit::kByEpilogue;
}

Parameters parameters_for(const Product& product, Plan plan) {
  const bool is_plain = product.form == Form::kPlain;
  const Tiled work(product, plan, kBox);
  const int n_column = ceil_div(work.column_tiles.value(), kConsumers);
  if (!plan.tiles) plan.tile_m = best_height(product.m, n_column);
  Parameters given{work, product.epilogue.without_biases(), {product, plan, n_column, kTileN}};
  const Operand& first = product.b[0];
  given.scales_pitch = first.block_rows > 1 ? 0 : first.row_groups * size_of(first.scale_type);
  const int n_summed = is_plain ? 1 : product.n_part;
  given.part_steps = ceil_div(product.k, kTileK), given.n_step = n_summed * given.part_steps;
  given.low_rank_steps = ceil_div(product.low_rank.k, kRanks);
  given.exit = exit_for(product);
  if (given.exit != Exit::kByEpilogue) {
    given.out = map_rows(product.epilogue.out.base, product.m, product.epilogue.n_out, kRowStep,
                         work.out_columns.value());
  }
  if (!product.sources) given.a = map_rows(product.a_data<char>(), n_summed * product.m, product.k);
  const int bits = formats::encoding_of(product.b[0].element).bits();
  for (int part = 0; part < product.n_part; ++part) {
    const Arrays& codes = product.b[part].elements();
    given.codes[part] = is_plain
                            ? map_matrices(codes, product.width_of(part), product.k / 16 * bits,
                                           kTileN / kWarps, kTileK / 16 * bits)
                            : map_matrices(codes, product.k, product.n / 16 * bits, kTileK / kWarps,
                                           kTileN / 16 * bits);
  }
  if (const LowRank& own = product.low_rank; own.k > 0) {
    given.low_rank_a = map_rows(own.a, product.m, own.k);
    for (int part = 0; part < 2 && own.b[part]; ++part) {
      const Arrays b = product.low_rank_b(part);
      given.low_rank_b[part] = is_plain
                                   ? map_matrices(b, own.k, product.n, kRanks, kTileN / kWarps)
                                   : map_matrices(b, product.n, own.k, kTileN / kWarps, kRanks);
    }
  }
  return given;
}

template <typename T, typename Decoder, Form kForm>
void launch(Gpu device, const Parameters& given) {
  constexpr int kBytes = sizeof(Shared<Decoder::kBits, kForm>);
  gpu::allow_shared_memory(product_kernel<T, Decoder, kForm>, kBytes);
  gpu::launch(device, {given.queue.blocks(), kAllThreads, kBytes},
              product_kernel<T, Decoder, kForm>, given);
}

}  // namespace

void multiply_wgmma(Gpu device, const Product& product, const Plan& plan) {
  const Parameters given = parameters_for(product, plan);
  visit_decoder(product, [&](auto element, auto decoder) {
    using T = decltype(element);
    using Decoder = decltype(decoder);
    if (product.form == Form::kPlain) return launch<T, Decoder, Form::kPlain>(device, given);
    launch<T, Decoder, Form::kTransposed>(device, given);
  });
}

}  // namespace pco::gemm::quantized::large
