// Products that decode a quantized weight in registers, and so never write it out as floats.
#pragma once

#include "gemm/product.h"
#include "formats/scales.h"

namespace pco::quantization {

// Every kernel takes a row's codes in runs of this many, each of which has one scale.
constexpr int kRun = 16;

// A quantized [n_row, depth] matrix for each expert, in the planar layout. `depth` and `group_size`
// are multiples of kRun, so a row's codes have no gaps. Codes start at a multiple of 16 bytes, and
// scales at a multiple of 4 if they are float32 and of 2 if they are kE4M3.
struct Weights {
  Format format;
  ScaleType scale_type;
  int n_row, depth;
  int group_size;  // The columns that share a scale,
  int block_rows;  // and the rows.
  int row_groups;  // The scales along a row.
  int outer_rows;  // The rows that share an outer scale.
  gemm::Matrices codes, scales;
  gemm::Matrices outer_scales;  // Of OuterScale. `base` is null if the scheme has none.

  PCO_HOST_DEVICE int64_t row_bytes() const { return int64_t{depth} * format.bits() / 8; }

  PCO_HOST_DEVICE const uint8_t* codes_of(int expert, int row) const {
    return codes.of<uint8_t>(expert) + row * row_bytes();
  }

  PCO_HOST_DEVICE const uint8_t* scales_of(int expert, int row) const {
    const int block = block_rows == 1 ? row : row / block_rows;
    return scales.of<uint8_t>(expert) + int64_t{block} * row_groups * size_of(scale_type);
  }

  // The factor for a row's finished sum.
  PCO_HOST_DEVICE float outer_scale(int expert, int row) const {
    return outer_scales.base ? outer_scales.of<OuterScale>(expert)[row / outer_rows].apply(1) : 1;
  }
};

// Rows of `x` times the transpose of one expert's matrix.
struct CpuProduct {
  Weights weights;
  int expert;
  FloatType type;  // Of `x`. It is not float64.
  const void* x;   // [n_row, weights.depth]
  int n_row;
  float* result;  // [n_row, weights.n_row]
};

// Whether `multiply` is the better choice. If not, the weight is dequantized for Paddle's BLAS.
bool is_worthwhile(Cpu, const Weights&, int64_t n_row);
int64_t scratch_bytes(Cpu, const CpuProduct&);
void multiply(Cpu, const CpuProduct&, void* scratch);

// A product of Form::kPlain whose `b` is the transpose of `weights`. Its two parts share a scheme.
struct GpuProduct : gemm::Product {
  Weights weights[2];
  gemm::Plan plan;  // Without `tiles`, all the rows belong to one expert.
};

// The kernel for a product, and the `Plan::tile_rows` that it needs. With none, it is better to
// dequantize first.
struct Method {
  enum Kernel { kNone, kFma, kMma, kSm90 } kernel = kNone;
  int tile_rows = 0;

  explicit operator bool() const { return kernel != kNone; }
};

// `n_expert` is 0 for a product without experts.
Method choose_method(Gpu, const Weights&, FloatType, int64_t n_row, int n_expert);

// `a` starts at a multiple of 16 bytes. Method::kSm90 takes no `sources`.
void multiply(Gpu, GpuProduct, Method);

}  // namespace pco::quantization
