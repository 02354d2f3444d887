// Chooses the kernel for a product. The limits were measured on an H100.
#include "gemm/forced.h"
#include "gemm/quantized/tiles_gpu.cuh"

namespace pco::quantization {
namespace {

// The most rows for each matrix, on average, at which a kernel beats dequantizing first.
constexpr int kMaxFmaRows = 12, kMaxMmaRows = 64, kMaxSm90Rows = 768;

bool fits_tensor_cores(Gpu device, const Weights& weights, FloatType type) {
  const Format& format = weights.format;
  const bool is_e4m3_or_e2m1 =
      format.bits() == 4 || (format.bits() == 8 && format.exponent_bits == 4);
  const bool scales_fit =
      weights.scale_type == ScaleType::kE4M3 || weights.group_size % kScaledColumns == 0;
  return is_e4m3_or_e2m1 && scales_fit && weights.depth % kScaledColumns == 0 &&
         size_of(type) == 2 && gemm::has_tensor_cores(device, type);
}

// The least power of two that holds `rows`, within these bounds.
int tile_for(int64_t rows, int least, int most) {
  return clamp<int64_t>(int64_t{1} << bit_width(max<int64_t>(rows, 1) - 1), least, most);
}

}  // namespace

Method choose_method(Gpu device, const Weights& weights, FloatType type, int64_t n_row,
                     int n_expert) {
  const int64_t mean = ceil_div(n_row, max(n_expert, 1));
  // Experts' rows vary, and one that has more than a tile has its weights decoded again.
  const int64_t many = n_expert > 0 ? ceil_div(3 * n_row, 2 * int64_t{n_expert}) : n_row;
  if (!fits_tensor_cores(device, weights, type)) {
    return mean <= kMaxFmaRows ? Method{Method::kFma, many > 1 ? 4 : 1} : Method{};
  }
  if (many > 16 && gpu::is_sm90() && !gemm::is_forced("ampere")) {
    return mean <= kMaxSm90Rows ? Method{Method::kSm90, tile_for(many, 32, 256)} : Method{};
  }
  return mean <= kMaxMmaRows ? Method{Method::kMma, tile_for(many, 8, 16)} : Method{};
}

void multiply(Gpu device, GpuProduct product, Method method) {
  product.plan.tile_rows = method.tile_rows;
  if constexpr (gpu::kBuiltForSm90) {
    if (method.kernel == Method::kSm90) return multiply_sm90(device, product);
  }
  method.kernel == Method::kMma ? multiply_mma(device, product) : multiply_fma(device, product);
}

}  // namespace pco::quantization
