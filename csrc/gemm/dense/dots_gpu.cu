// A few rows times a linear layer's float weight, in float32 and without tensor cores. It serves
// ROCm, older GPUs, float32 and unaligned rows. With one row, memory is the limit.
//
// A warp takes a row of the weight, and its lanes share that row's vectors.
#include "gemm/quantized/tiles_gpu.cuh"
#include "gpu/vector_access.cuh"

namespace pco::gemm::dense {
namespace {

using quantized::Tiled;
constexpr int kTileN = 8, kVectors = 4;  // A lane has that many loads of the weight in flight.

template <typename T, int kTileM>
__global__ void __launch_bounds__(kTileN* gpu::kWarp)
    dots_kernel(const PCO_GRID_CONSTANT Tiled work) {
  gpu::wait_for_previous_kernel();
  constexpr int kSize = gpu::Vector<T>::kSize, kStep = kSize * gpu::kWarp;
  const Tile tile = work.tile(blockIdx.x);
  const auto from = work.source(tile, gpu::warp_in_block());
  const T* row = from.b.elements().template of<T>(0) + int64_t{from.row} * work.k;
  float sums[kTileM] = {};
  for (int first = gpu::lane() * kSize; first < work.k; first += kVectors * kStep) {
    const auto column = [&](int v) { return first + v * kStep; };
    gpu::Vector<T> weights[kVectors], x[kVectors];
    gpu::load<false>(weights, row, work.k, column);
#pragma unroll
    for (int j = 0; j < kTileM; ++j) {
      gpu::load<false>(x, work.template input<T>(tile, j), work.k, column);
#pragma unroll
      for (int i = 0; i < kVectors * kSize; ++i) {
        sums[j] = fmaf(static_cast<float>(weights[i / kSize].get(i % kSize)),
                       static_cast<float>(x[i / kSize].get(i % kSize)), sums[j]);
      }
    }
  }
  __shared__ float results[kTileM][kTileN];
#pragma unroll
  for (int j = 0; j < kTileM; ++j) {
    const float sum = gpu::warp_sum(sums[j]);
    if (gpu::lane() == 0) results[j][gpu::warp_in_block()] = sum;
  }
  __syncthreads();
  finish_sums<T>(work, tile, 1, threadIdx.x, blockDim.x,
                 [](int row, int column) { return results[row][column]; });
}

}  // namespace

void multiply_dots(Gpu device, const Product& product, const Plan& plan) {
  const Tiled work(product, plan, kTileN);
  visit_up_to_float32(product.type, [&](auto element) {
    using T = decltype(element);
    gpu::launch(device, {work.n_tile(), kTileN * gpu::kWarp},
                plan.tile_m == 1 ? dots_kernel<T, 1> : dots_kernel<T, 4>, work);
  });
}

}  // namespace pco::gemm::dense
