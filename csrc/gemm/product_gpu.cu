// Chooses the kernel for a product.
#include "gemm/forced.h"
#include "gemm/kernels_gpu.cuh"

namespace pco::gemm {
namespace {

bool is_aligned(const Matrices& arrays) {
  return gpu::misalignment(arrays.base) == 0 && arrays.step % gpu::kVectorBytes == 0;
}

bool fits_sm90(const Product& product, const Plan& plan) {
  const Epilogue& epilogue = product.epilogue;
  const int64_t n_gathered = product.sources ? product.n_token * (product.depth / 8) : 1;
  return size_of(product.type) == 2 && n_gathered > 0 && n_gathered <= UINT32_MAX &&
         plan.tile_rows == Plan::kRows && product.depth > 0 && epilogue.width % 8 == 0 &&
         epilogue.n_row > 0 && epilogue.n_row < kMaxSize / 2 && has_aligned_operands(product) &&
         product.b[0].fit_tensor_map() && product.b[1].fit_tensor_map() &&
         is_aligned(epilogue.out) && is_aligned(epilogue.bias[0]) && is_aligned(epilogue.bias[1]) &&
         gpu::misalignment(epilogue.projections) == 0;
}

}  // namespace

bool has_aligned_operands(const Product& product) {
  const int vector = gpu::kVectorBytes / size_of(product.type);
  const int b_pitch = product.form == Form::kTransposed ? product.depth : product.epilogue.width;
  return product.depth % vector == 0 && b_pitch % vector == 0 &&
         gpu::misalignment(product.a) == 0 && is_aligned(product.b[0]) && is_aligned(product.b[1]);
}

bool has_tensor_cores(Gpu, FloatType type) {
  return type != FloatType::kFloat64 && !is_forced("blas") && can_run_mma();
}

void multiply(Gpu device, const Product& product, const Plan& plan) {
  if constexpr (gpu::kBuiltForSm90) {
    if (gpu::is_sm90() && !is_forced("ampere") && fits_sm90(product, plan)) {
      return multiply_sm90(device, product, plan);
    }
  }
  multiply_mma(device, product, plan);
}

}  // namespace pco::gemm
