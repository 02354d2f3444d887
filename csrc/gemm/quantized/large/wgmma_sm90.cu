// Prompts and training steps with quantized weights, on Hopper: the product, and the gradient of
// its input. The weights are wgmma's first operand, which may come from registers. So they are
// decoded there, once for up to 256 rows of `a`, while the tensor cores work.
//
// The rows are wgmma's N, so a tile costs only as many as it has, in steps of 32. A block takes one
// tile after another. Its two consumer warpgroups have 64 columns each, and run their own epilogues
// while the producer loads the next tile.
#include "gemm/epilogue/rounded_gpu.cuh"
#include "gemm/quantized/large/fragments_sm90.cuh"
#include "gemm/quantized/large/load_sm90.cuh"

namespace pco::gemm::quantized::large {
namespace {

constexpr int kMinRows = 64;  // With fewer, decoding is the limit.

template <typename T, typename Decoder, Form kForm>
class Consumer {
 public:
  __device__ Consumer(const Parameters& given, Shared<Decoder::kBits, kForm>& shared, int warp)
      : given_(given), shared_(shared), warp_(warp), index_(warp / kWarps), fragments_(warp) {}

  __device__ void run() {
    while (true) {
      shared_.ring.wait_until_full(at_);
      const Tile tile = half_of(uniform(shared_.tiles[at_.stage]), index_);
      if (tile.rows.count == 0) return release_result();
      multiply_at_least<kMinRows>(tile.rows.count);
      finish(tile);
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
  __device__ void multiply_at_least(int n_row) {
    if constexpr (kRows < kTallRows) {
      if (n_row > kRows) return multiply_at_least<kRows + kRowStep>(n_row);
    }
    float sums[kRows / 2] = {};
    multiply(sums);
    scale(sums);
    release_previous();
    release_result();
#pragma unroll 1
    for (int step = 0; step < given_.low_rank_steps; ++step) add_low_rank(sums);
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer, at_.advance(kStages)) {
      shared_.ring.wait_until_full(at_);
      if (consumer == index_) result_stage_ = at_.stage;
      shared_.ring.release_as_warp(at_.stage, consumer != index_);
    }
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i)
      fragments_.store(fragments_.round(sums + 8 * i), 16 * i, shared_.stages[result_stage_].a);
  }

  // One consumer decodes a whole stage while the other multiplies. It keeps the last stage.
  //
  // It is no faster to let a wgmma run on into the next step. ptxas then keeps its fragment's
  // registers through the whole kernel, for each height of tile.
  template <int kCount>
  __device__ void multiply(float (&sums)[kCount]) {
    Loaded loaded[2];
    const auto load = [&](int stage) {
      for (int half = 0; half < 2; ++half)
        loaded[half] = fragments_.load(shared_.stages[stage], half);
    };
    load(at_.stage);
    int n_left = given_.n_step;
#pragma unroll 1
    do {
      Fragment weights[4];
#pragma unroll
      for (int run = 0; run < 4; ++run)
        fragments_.decode(loaded[run / 2], run % 2, weights[run]), pin(weights[run]);
      pin(sums);
      cute::warpgroup_arrive();
#pragma unroll
      for (int run = 0; run < 4; ++run)
        multiply_add<T>(weights[run], describe<Major::K>(shared_.stages[at_.stage].a, run), sums);
      cute::warpgroup_commit_batch();
      if (n_left < given_.n_step) release_result();  // TMA has had a step to read it.
      const int previous = at_.stage;
      at_.advance(kStages);
      if (--n_left > 0) shared_.ring.wait_until_full(at_);
      load(n_left > 0 ? at_.stage : previous);
      cute::warpgroup_wait<0>();
      pin(sums);
      shared_.ring.release_as_warp(previous, n_left > 0);
    } while (n_left > 0);
  }

  template <int kCount>
  __device__ void scale(float (&sums)[kCount]) const {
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
  __device__ void add_low_rank(float (&sums)[kCount]) {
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

  __device__ void finish(Tile tile) {
    const uint4(*result)[8] = shared_.stages[result_stage_].a;
    cute::tma_store_fence();
    sync_warpgroup(1 + index_);
    if (tile.column >= given_.work.column_tiles.value()) return;
    if (given_.copies_out) {  // TMA takes whole boxes, while the next tile starts.
      const int n_whole = tile.rows.count / kRowStep * kRowStep;
      for (int row = warp_ % kWarps * kRowStep; row < n_whole; row += kWarps * kRowStep) {
        if (gpu::lane() == 0)
          store(given_.out, {tile.column * kBox, tile.rows.first + row, 0}, result[row]);
      }
      cute::tma_store_arrive();
      result += n_whole, tile.rows = {tile.rows.first + n_whole, tile.rows.count - n_whole};
      if (tile.rows.count == 0) return;
    }
    const TileEpilogue<T, kBox, kWarpgroup, true> epilogue(given_.epilogue, tile,
                                                           threadIdx.x % kWarpgroup);
    epilogue.template run<kForm>(
        [&](int row, int v) { return bit_cast<gpu::Vector<T>>(result[row][v ^ (row & 7)]); });
    if (!given_.copies_out) release_result();
  }

  const Parameters& given_;
  Shared<Decoder::kBits, kForm>& shared_;
  const int warp_, index_;
  const Fragments<T, Decoder, kForm> fragments_;
  Cursor at_;
  int result_stage_ = -1;  // The one that this consumer holds, if any.
};

template <typename T, typename Decoder, Form kForm>
__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Parameters given) {
  auto& shared = shared_memory<Shared<Decoder::kBits, kForm>>();
  if (threadIdx.x < kStages) {
    const bool gathers = kForm == Form::kPlain && given.work.sources;
    shared.ring.init(threadIdx.x, kWarps + gathers * kWarpgroup, kConsumers * kWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  gpu::wait_for_previous_kernel();
  if (const int warp = uniform(gpu::warp_in_block()); warp < kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<104>();
    visit_scales<Decoder>(given.work.b[0].scale_type, [&](auto scale) {
      produce<T, Decoder, decltype(scale)::value, kForm>(given, shared);
    });
  } else {
    cutlass::arch::warpgroup_reg_alloc<200>();
    Consumer<T, Decoder, kForm>(given, shared, warp - kWarps).run();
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

Parameters parameters_for(const Product& product, Plan plan) {
  const bool is_plain = product.form == Form::kPlain;
  const Tiled work(product, plan, kBox);
  const int n_column = ceil_div(work.column_tiles.value(), kConsumers);
  if (!plan.tiles) plan.tile_m = best_height(product.m, n_column);
  Parameters given{{},
                   {},
                   {},
                   {},
                   {},
                   work,
                   product.epilogue.without_biases(),
                   {product, plan, n_column, kTileN}};
  const Operand& first = product.b[0];
  given.scales_pitch = first.block_rows > 1 ? 0 : first.row_groups * size_of(first.scale_type);
  const int n_summed = is_plain ? 1 : product.n_part;
  given.part_steps = ceil_div(product.k, kTileK), given.n_step = n_summed * given.part_steps;
  given.low_rank_steps = ceil_div(product.low_rank.k, kRanks);
  given.copies_out = !product.epilogue.gated && !product.epilogue.accumulates;
  if (given.copies_out)
    given.out = map_rows(product.epilogue.out.base, product.m, product.n, kRowStep);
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
  gpu::launch(device, {given.queue.blocks(), kThreads, kBytes}, product_kernel<T, Decoder, kForm>,
              given);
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
