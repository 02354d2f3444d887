// A few rows times quantized weights of any format, in float32 and without tensor cores. It serves
// ROCm, older GPUs, float32 inputs and the rarer formats. With one row, memory is the limit.
//
// A warp takes a few rows of the weights. Its lanes share their runs, and each run of `a` that a
// lane loads meets all those rows.
#include "formats/codes_gpu.cuh"
#include "gemm/quantized/tiles_gpu.cuh"
#include "gpu/warp.cuh"

namespace pco::gemm::quantized {
namespace {

constexpr int kWarps = 4, kWarpColumns = 4, kTileN = kWarps * kWarpColumns;

template <bool kIsInteger>
__device__ inline float scale_at(ScaleType type, const uint8_t* row, uint32_t group) {
  if (type == ScaleType::kFloat32) return reinterpret_cast<const float*>(row)[group];
  if (!kIsInteger) return decode_scale(type, row[group]);
  return half_scale(type, reinterpret_cast<const uint16_t*>(row)[group]);
}

template <typename T, int kBits, bool kIsInteger, int kTileM>
__global__ void __launch_bounds__(kWarps* gpu::kWarp)
    fma_kernel(const PCO_GRID_CONSTANT Tiled work, Codec codec) {
  gpu::wait_for_previous_kernel();
  using Run = formats::Codes<kBits, kRun>;
  struct alignas(Run::kWidest) Aligned : Run {};
  const Tile tile = work.tile(blockIdx.x);
  if (tile.rows.count == 0) return;

  const int left = gpu::warp_in_block() * kWarpColumns;
  const Aligned* code_rows[kWarpColumns];
  const ScaleType scale_type = work.b[0].scale_type;
  RowScales scale_rows[kWarpColumns];
#pragma unroll
  for (int i = 0; i < kWarpColumns; ++i) {
    const auto from = work.source(tile, left + i);
    code_rows[i] =
        reinterpret_cast<const Aligned*>(from.b.elements().template of<uint8_t>(tile.expert) +
                                         from.row * (int64_t{work.k} * kBits / 8));
    scale_rows[i] = work.template scales_of<kIsInteger>(tile, from.b, from.row, scale_type);
  }
  const T* inputs[kTileM];
#pragma unroll
  for (int j = 0; j < kTileM; ++j) inputs[j] = work.template input<T>(tile, j);

  float sums[kTileM][kWarpColumns] = {};
#pragma unroll kTileM == 1 ? 2 : 1
  for (uint32_t run = gpu::lane(); run < work.k / kRun; run += gpu::kWarp) {
    Aligned codes[kWarpColumns];
    float scales[kWarpColumns], x[kTileM][kRun];
    uint32_t zeros[kWarpColumns];
    const uint32_t group = work.group_size.divide_small(run * kRun);
#pragma unroll
    for (int i = 0; i < kWarpColumns; ++i) codes[i] = code_rows[i][run];
#pragma unroll
    for (int i = 0; i < kWarpColumns; ++i) {
      const RowScales& row = scale_rows[i];
      scales[i] = scale_at<kIsInteger>(scale_type, row.scales, group);
      zeros[i] = kIsInteger && work.has_zeros() ? row.zeros[group] : 1 << (kBits - 1);
    }
    constexpr int kSize = gpu::Vector<T>::kSize;
#pragma unroll
    for (int n = 0; n < kTileM * kRun; n += kSize) {
      const gpu::Vector<T> vector = gpu::load_aligned(inputs[n / kRun] + run * kRun + n % kRun);
#pragma unroll
      for (int k = 0; k < kSize; ++k) x[n / kRun][n % kRun + k] = static_cast<float>(vector.get(k));
    }
#pragma unroll
    for (int i = 0; i < kWarpColumns; ++i) {
      float terms[kTileM] = {};
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
        const float value = kIsInteger ? codes[i].distance(k, zeros[i])
                                       : codec.decode<kBits, false>(codes[i].top(k));
#pragma unroll
        for (int j = 0; j < kTileM; ++j) terms[j] += value * x[j][k];
      }
#pragma unroll
      for (int j = 0; j < kTileM; ++j) sums[j][i] += terms[j] * scales[i];
    }
  }

  __shared__ float results[kTileM][kTileN];
#pragma unroll
  for (int n = 0; n < kTileM * kWarpColumns; ++n) {
    const float sum = gpu::warp_sum(sums[n / kWarpColumns][n % kWarpColumns]);
    if (gpu::lane() == 0) results[n / kWarpColumns][left + n % kWarpColumns] = sum;
  }
  __syncthreads();
  finish_sums<T>(work, tile, 1, threadIdx.x, blockDim.x,
                 [](int row, int column) { return results[row][column]; });
}

}  // namespace

void multiply_fma(Gpu device, const Product& product, const Plan& plan) {
  const Tiled work(product, plan, kTileN);
  const Codec codec(product.b[0].element);
  visit_up_to_float32(product.type, [&](auto element) {
    visit_codes(codec.encoding, [&](auto bits, auto is_integer) {
      using T = decltype(element);
      constexpr int kBits = decltype(bits)::value;
      constexpr bool kIsInteger = decltype(is_integer)::value;
      gpu::launch(device, {work.n_tile(), kWarps * gpu::kWarp},
                  plan.tile_m == 1 ? fma_kernel<T, kBits, kIsInteger, 1>
                                   : fma_kernel<T, kBits, kIsInteger, 4>,
                  work, codec);
    });
  });
}

}  // namespace pco::gemm::quantized
