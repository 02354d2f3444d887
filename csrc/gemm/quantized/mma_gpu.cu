// A few rows times quantized weights with mma.sync, for Ampere and later. Memory is the limit, so
// the codes go straight from there to registers, 16 bytes at a time.
//
// The weights are mma's first operand, so 8 rows of `a` fill the second. A thread loads adjacent
// codes, though a fragment expects scattered ones. That only reorders the sum, as long as the
// thread loads the same columns of `a`. A block's warps split K, and add up their sums in order.
#include "gemm/quantized/tiles_gpu.cuh"

#ifdef PCO_NVIDIA

#include "gemm/quantized/decoders_gpu.cuh"

namespace pco::gemm::quantized {
namespace {

// A tile has two fragments of 16 columns. Wider tiles read `a` less often, but leave
// multiprocessors idle at most widths.
constexpr int kFragments = 2, kTileN = 16 * kFragments;
constexpr int kMaxWarps = 16;  // As many as fit on a multiprocessor, by their registers.
constexpr int kPrefetchBytes = 256;
using PartialRow = float[kTileN + 4];  // Padded against bank conflicts.

__device__ inline uint4 load_codes(const uint8_t* from) {
  uint4 codes;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(codes.x), "=r"(codes.y), "=r"(codes.z), "=r"(codes.w)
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

template <typename T, typename Decoder, ScaleType kScale, int kTileM>
__global__ void __launch_bounds__(kMaxWarps* gpu::kWarp)
    product_kernel(const PCO_GRID_CONSTANT Tiled work) {
#if PCO_PTX >= 800
  constexpr int kBits = Decoder::kBits;
  constexpr int kCodes = 128 / kBits, kVectors = kCodes / 8;  // A thread's, for each row.
  if (work.plan.tiles) gpu::wait_for_previous_kernel();
  const Tile tile = work.tile(blockIdx.x);
  if (tile.rows.count == 0) return;

  const uint32_t row_bytes = work.k / (8 / kBits);
  if (!work.plan.tiles && threadIdx.x < kTileN) {  // While the previous kernel still runs.
    const auto from = work.source(tile, threadIdx.x);
    gpu::prefetch(from.b.elements().of<uint8_t>(0) + uint64_t{row_bytes} * from.row,
                  min<uint32_t>(kPrefetchBytes, row_bytes));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(work.scales_of(tile, from)));
  }

  // A fragment has 8 columns from each half of the tile.
  const int quad = gpu::lane() / 4, in_quad = gpu::lane() % 4;
  const uint8_t *codes[2], *scales[2];
  int first_rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto from = work.source(tile, half * kTileN / 2 + quad);
    codes[half] = from.b.elements().of<uint8_t>(tile.expert);
    scales[half] = from.b.scales().of<uint8_t>(tile.expert);
    first_rows[half] = from.row;
  }

  // A quad that reaches past the row's end reads its last codes again, and takes zeros for `a`.
  const auto column_at = [&](int start) -> uint32_t {
    return min(start + in_quad * kCodes, work.k - kCodes);
  };
  struct Slot {
    uint4 codes[2];
    uint32_t scales[2];
  } slots[kFragments];
  const auto load = [&](Slot& slot, int fragment, int start) {
    const uint32_t column = column_at(start);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = min(first_rows[half] + 8 * fragment, work.n - 1);
      slot.codes[half] = load_codes(codes[half] + column / (8 / kBits) + uint64_t{row} * row_bytes);
      slot.scales[half] = load_scales(kScale, scales[half] + work.scale_offset(kScale, row), column,
                                      work.group_size);
    }
  };
  const int step = blockDim.x * kCodes / 8;
  int start = gpu::warp_in_block() * 4 * kCodes;
  gpu::wait_for_previous_kernel();
#pragma unroll
  for (int f = 0; f < kFragments; ++f) load(slots[f], f, start);
  const T* inputs[kTileM / 8];
#pragma unroll
  for (int j = 0; j < kTileM / 8; ++j) inputs[j] = work.input<T>(tile, 8 * j + quad);

  float sums[kFragments][kTileM / 8][4] = {};
  for (; start < work.k; start += step) {
    gpu::Vector<T> x[kTileM / 8][kVectors] = {};
    if (start + in_quad * kCodes < work.k) {
#pragma unroll
      for (int n = 0; n < kTileM / 8 * kVectors; ++n) {
        const int j = n % (kTileM / 8), v = n / (kTileM / 8);
        x[j][v] = gpu::load_aligned(inputs[j] + column_at(start) + 8 * v);
      }
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      Slot& slot = slots[f];
      const uint32_t multipliers[] = {Decoder::multipliers(kScale, slot.scales[0]),
                                      Decoder::multipliers(kScale, slot.scales[1])};
#pragma unroll
      for (int n = 0; n < 2 * kVectors; ++n) {
        const int v = n / 2, pair = n % 2 * 2;
        uint32_t a[4];
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const auto [words] = bit_cast<gpu::Vector<T>>(slot.codes[r % 2]);
          a[r] = Decoder::decode(words[v * kBits / 4], words[v * kBits / 4 | 1],
                                 Decoder::selector(pair + r / 2),
                                 Decoder::of_run(multipliers[r % 2], v / 2));
        }
#pragma unroll
        for (int j = 0; j < kTileM / 8; ++j)
          multiply_add<T>(a, x[j][v].words[pair], x[j][v].words[pair + 1], sums[f][j]);
      }
      if (start + step < work.k) load(slot, f, start + step);
    }
  }

  extern __shared__ float memory[];
  auto* partial = reinterpret_cast<PartialRow(*)[kTileM]>(memory);
#pragma unroll
  for (int n = 0; n < kFragments * kTileM / 2; ++n) {
    const int r = n % 4, j = n / 4 % (kTileM / 8), f = n / (kTileM / 2);
    partial[gpu::warp_in_block()][8 * j + 2 * in_quad + r % 2][r / 2 * kTileN / 2 + 8 * f + quad] =
        sums[f][j][r];
  }
  __syncthreads();
  finish_sums<T>(work, tile, Decoder::kSumFactor, threadIdx.x, blockDim.x,
                 [=](int row, int column) {
                   float sum = 0;
#pragma unroll
                   for (int warp = 0; warp < kMaxWarps; ++warp) {
                     if (warp < blockDim.x / gpu::kWarp) sum += partial[warp][row][column];
                   }
                   return sum;
                 });
#endif
}

// Enough to fill the GPU once, but few enough that each has two steps along K.
int warps_for(const Tiled& work) {
  const int64_t room = kMaxWarps * gpu::multiprocessors() / work.n_tile();
  const int64_t n_step = row_bytes(work) / (4 * gpu::kVectorBytes);
  int warps = 2;
  while (2 * warps <= min(clamp<int64_t>(room, 4, kMaxWarps), n_step / 2)) warps *= 2;
  return warps;
}

}  // namespace

void multiply_mma(Gpu device, const Product& product, const Plan& plan) {
  const Tiled work(product, plan, kTileN);
  const int warps = warps_for(work);
  visit_decoder(product, [&](auto element, auto decoder) {
    visit_scale_type(product.b[0].scale_type, [&](auto scale) {
      using T = decltype(element);
      using Decoder = decltype(decoder);
      constexpr ScaleType kScale = decltype(scale)::value;
      if constexpr (formats::scheme_with(Decoder::kBits, kScale).name != nullptr) {
        const auto kernel = plan.tile_m == 8 ? product_kernel<T, Decoder, kScale, 8>
                                             : product_kernel<T, Decoder, kScale, 16>;
        const int bytes = warps * plan.tile_m * sizeof(PartialRow);
        gpu::launch(device, {work.n_tile(), warps * gpu::kWarp, bytes}, kernel, work);
      }
    });
  });
}

}  // namespace pco::gemm::quantized

#else

void pco::gemm::quantized::multiply_mma(Gpu, const Product&, const Plan&) {
  throw DeviceError("this build has no tensor-core kernels");
}

#endif
