// A few rows times quantized weights, or a linear layer's 16-bit ones, with mma.sync, for Ampere
// and later. Memory is the limit, so the weights go straight from there to registers, 16 bytes at a
// time.
//
// The weights are mma's first operand, so 8 rows of `a` fill the second. A thread loads adjacent
// codes, though a fragment expects scattered ones. That only reorders the sum, as long as the
// thread loads the same columns of `a`. A block's warps split K, and add up their sums in order.
//
// Within a model's step on an H100, a ring in shared memory was slower. So is prefetching weights
// into the L2 cache while the previous kernel runs. Prefetching them during attention gains
// nothing.
#include "gemm/quantized/tiles_gpu.cuh"

#ifdef PCO_NVIDIA

#include "gemm/quantized/decoders_gpu.cuh"

namespace pco::gemm::quantized {
namespace {

using gpu::kWarp;
constexpr int kMaxWarps = 16;

// A tile has `kRows` rows, and `kFragments` times 16 columns. A warp has the loads of `kDepth`
// steps along K in flight, and its registers let `kResidentWarps` share a multiprocessor.
template <int kRows_, int kFragments_, int kDepth_, int kResidentWarps_>
struct Shape {
  static constexpr int kRows = kRows_, kFragments = kFragments_, kColumns = 16 * kFragments;
  static constexpr int kDepth = kDepth_, kResidentWarps = kResidentWarps_;
  using Sums = float[kRows][kColumns + 4];  // Of one warp. Padded against bank conflicts.
};

template <typename T>
__device__ inline gpu::Vector<T> load_codes(const uint8_t* from) {
  gpu::Vector<T> codes;
  auto& [w0, w1, w2, w3] = codes.words;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w0), "=r"(w1), "=r"(w2), "=r"(w3)
               : "l"(from));
  return codes;
}

template <typename T>
__device__ inline void multiply_add(const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                    float (&sums)[4]) {
#define PCO_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    PCO_MMA("bf16");
  } else {
    PCO_MMA("f16");
  }
#undef PCO_MMA
}

// What a thread holds for one step along K. A fragment has 8 columns from each half of the tile.
template <typename T, typename Decoder, ScaleType kScale, typename Shape>
struct Step {
  static constexpr int kBits = Decoder::kBits, kCodes = 128 / kBits, kVectors = kCodes / 8;
  static constexpr int kEights = Shape::kRows / 8;

  gpu::Vector<T> codes[Shape::kFragments][2], x[kEights][kVectors];
  StoredScales scales[Shape::kFragments][2];

  __device__ void multiply(const Tiled& work, int fragment, float (&sums)[kEights][4]) const {
    using Factors = decltype(Decoder::factors(work, kScale, {}));
    const Factors factors[] = {Decoder::factors(work, kScale, scales[fragment][0]),
                               Decoder::factors(work, kScale, scales[fragment][1])};
#pragma unroll
    for (int n = 0; n < 2 * kVectors; ++n) {
      const int v = n / 2, pair = n % 2 * 2;
      uint32_t a[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const auto& words = codes[fragment][r % 2].words;
        if constexpr (kBits == 16) {
          a[r] = words[pair + r / 2];
        } else {
          a[r] = Decoder::decode(words[v * kBits / 4], words[v * kBits / 4 | 1],
                                 Decoder::selector(pair + r / 2), factors[r % 2], v / 2);
        }
      }
#pragma unroll
      for (int j = 0; j < kEights; ++j)
        multiply_add<T>(a, x[j][v].words[pair], x[j][v].words[pair + 1], sums[j]);
    }
  }
};

template <typename T, typename Decoder, ScaleType kScale, typename Shape>
__global__ void __launch_bounds__(Shape::kResidentWarps* kWarp, 1)
    product_kernel(const PCO_GRID_CONSTANT Tiled work) {
#if PCO_PTX >= 800
  using Own = Step<T, Decoder, kScale, Shape>;
  constexpr int kBits = Own::kBits, kFragments = Shape::kFragments, kDepth = Shape::kDepth;
  // The fence drops what the L1 cache may hold of an earlier plan.
  if (work.n_expert) work.follows_product ? __threadfence() : gpu::wait_for_previous_kernel();
  const Tile tile = work.tile(blockIdx.x);
  if (tile.rows.count == 0) return;

  const int quad = gpu::lane() / 4, in_quad = gpu::lane() % 4;
  const uint8_t* codes[kFragments][2];
  RowScales scales[kFragments][2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto from = work.source(tile, half * Shape::kColumns / 2);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const uint32_t row = min(from.row + quad + 8 * f, work.n - 1),
                     row_bytes = work.k / 8u * kBits;
      codes[f][half] = from.b.elements().of<uint8_t>(tile.expert) + uint64_t{row} * row_bytes;
      scales[f][half] = work.scales_of<Decoder::kIsInteger>(tile, from.b, row, kScale);
    }
  }

  // Past the row's end `a` is zeros. Codes may stay as they were, but floats could be infinite.
  const uint32_t stride = blockDim.x * Own::kCodes / 8, k = work.k;
  const T* inputs[Own::kEights];
  const auto load_weights = [&](Own& step, int f, uint32_t column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kBits == 16) step.codes[f][half] = {};
      if (column >= k) continue;
      step.codes[f][half] = load_codes<T>(codes[f][half] + column / 8 * kBits);
      if constexpr (kBits < 16)
        step.scales[f][half] = Decoder::load(work, kScale, scales[f][half], column);
    }
  };
  const auto load_inputs = [&](Own& step, uint32_t column) {
#pragma unroll
    for (int n = 0; n < Own::kEights * Own::kVectors; ++n) {
      const int j = n / Own::kVectors, v = n % Own::kVectors;
      step.x[j][v] = {};
      if (column < k && 8 * j + quad < tile.rows.count)
        step.x[j][v] = gpu::load_aligned(inputs[j] + column + 8 * v);
    }
  };

  // Floats take long enough for the next kernel to be in the way, if it started at once.
  constexpr gpu::Next kNext = kBits == 16 ? gpu::Next::kStartsLater : gpu::Next::kStartsNow;
  Own steps[kDepth] = {};
  uint32_t column = (gpu::warp_in_block() * 4 + in_quad) * Own::kCodes;
  if (!work.follows_product) gpu::wait_for_previous_kernel(kNext);
#pragma unroll
  for (int n = 0; n < kDepth * kFragments; ++n) {
    load_weights(steps[n / kFragments], n % kFragments, column + n / kFragments * stride);
  }
  gpu::wait_for_previous_kernel(kNext);
#pragma unroll
  for (int j = 0; j < Own::kEights; ++j) inputs[j] = work.input<T>(tile, 8 * j + quad);
#pragma unroll
  for (int d = 0; d < kDepth; ++d) load_inputs(steps[d], column + d * stride);
  __shared__ ColumnTerms terms[Shape::kColumns];
  if (threadIdx.x < Shape::kColumns) terms[threadIdx.x] = column_terms<T>(work, tile, threadIdx.x);

  float sums[kFragments][Own::kEights][4] = {};
#pragma unroll 1
  while ((column & ~(4u * Own::kCodes - 1)) < k) {  // The column of the quad's first thread.
    if (kNext == gpu::Next::kStartsLater && column + 2 * kDepth * stride >= k)
      gpu::let_next_kernel_start();
#pragma unroll
    for (int d = 0; d < kDepth; ++d, column += stride) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        steps[d].multiply(work, f, sums[f]);
        load_weights(steps[d], f, column + kDepth * stride);
      }
      load_inputs(steps[d], column + kDepth * stride);
    }
  }

  extern __shared__ float memory[];
  auto* of_warps = reinterpret_cast<typename Shape::Sums*>(memory);
#pragma unroll
  for (int n = 0; n < kFragments * Own::kEights * 4; ++n) {
    const int r = n % 4, j = n / 4 % Own::kEights, f = n / 4 / Own::kEights;
    of_warps[gpu::warp_in_block()][8 * j + 2 * in_quad + r % 2]
            [r / 2 * Shape::kColumns / 2 + 8 * f + quad] = sums[f][j][r];
  }
  __syncthreads();
  const auto total = [=](int row, int column) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kMaxWarps; ++warp) {
      if (warp < blockDim.x / kWarp) sum += of_warps[warp][row][column];
    }
    return sum;
  };
  finish_sums<T, true>(work, tile, Decoder::kSumFactor, threadIdx.x, blockDim.x, total, terms);
#endif
}

// As many as let all tiles run at once, but few enough that each has two steps along K. They decide
// the order of the sums, so with few tokens they are chosen as for one.
int warps_for(const Tiled& work, int n_resident) {
  const int64_t n_tile = work.n_expert && has_few_tokens(work)
                             ? work.top_k * work.column_tiles.value()
                             : work.n_tile();
  const int64_t n_step = ceil_div(row_bytes(work), 4 * gpu::kVectorBytes);
  int64_t most = min<int64_t>(
      n_resident / ceil_div(max<int64_t>(n_tile, 1), gpu::multiprocessors()), kMaxWarps);
  if (work.form == Form::kLinear) most = max<int64_t>(most, 8);  // They read adjacent bytes.
  if (most < 2) most = clamp<int64_t>(ceil_div(n_step, 4), 2, 4);
  return ceil_div(n_step, max<int64_t>(ceil_div(n_step, most), 2));
}

template <typename T, typename Decoder, ScaleType kScale, typename Shape>
void launch(Gpu device, const Product& product, const Plan& plan) {
  const auto kernel = product_kernel<T, Decoder, kScale, Shape>;
  const Tiled work(product, plan, Shape::kColumns);
  constexpr int kWarpBytes = sizeof(typename Shape::Sums);
  if (kMaxWarps * kWarpBytes >= gpu::kSharedBytes)
    gpu::allow_shared_memory(kernel, kMaxWarps * kWarpBytes);
  const int warps = warps_for(work, Shape::kResidentWarps);
  gpu::launch(device, {work.n_tile(), warps * kWarp, warps * kWarpBytes}, kernel, work);
}

// Narrow tiles share the work more evenly among multiprocessors. Wide ones read `a` less often.
template <typename T, typename Decoder, ScaleType kScale>
GpuFunction* launcher_for(const Product& product, int tile_m) {
  if constexpr (Decoder::kBits == 16) {
    return tile_m == 8    ? launch<T, Decoder, kScale, Shape<8, 1, 2, 32>>
           : tile_m == 16 ? launch<T, Decoder, kScale, Shape<16, 2, 1, 24>>
                          : launch<T, Decoder, kScale, Shape<32, 2, 1, 16>>;
  } else {
    return tile_m == 16              ? launch<T, Decoder, kScale, Shape<16, 2, 1, 16>>
           : has_few_tokens(product) ? launch<T, Decoder, kScale, Shape<8, 1, 1, 28>>
                                     : launch<T, Decoder, kScale, Shape<8, 2, 1, 20>>;
  }
}

}  // namespace

void multiply_mma(Gpu device, const Product& product, const Plan& plan) {
  if (product.form == Form::kLinear) {
    constexpr ScaleType kUnused = ScaleType::kFloat32;
    const auto choose = product.type == FloatType::kBFloat16
                            ? launcher_for<BFloat16, PlainPairs, kUnused>
                            : launcher_for<Float16, PlainPairs, kUnused>;
    return choose(product, plan.tile_m)(device, product, plan);
  }
  visit_decoder(product, [&](auto element, auto decoder) {
    using Decoder = std::conditional_t<std::is_same_v<decltype(decoder), IntegerPairs<BFloat16, 4>>,
                                       NibblePairs, decltype(decoder)>;
    visit_scales<Decoder>(product.b[0].scale_type, [&](auto scale) {
      const auto choose = launcher_for<decltype(element), Decoder, decltype(scale)::value>;
      choose(product, plan.tile_m)(device, product, plan);
    });
  });
}

}  // namespace pco::gemm::quantized

#else

void pco::gemm::quantized::multiply_mma(Gpu, const Product&, const Plan&) {
  throw DeviceError("this build has no tensor-core kernels");
}

#endif
