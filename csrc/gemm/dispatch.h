// Chooses the kernel for a product.
#pragma once

#include "gemm/kernels.h"

namespace pco::gemm {

// The products that a kernel takes. `n_row` is an expert's rows: on a GPU, their mean.
struct Serves {
  EnumSet<Form> forms;
  EnumSet<Element> a, b;
  int64_t max_rows;
  bool (*fits)(const Product&, int64_t n_row);  // Its demands on sizes, scales and alignment.
};

// How a kernel takes a second term of the result.
enum class Adds { kNothing, kAddends, kLowRank };

struct GpuKernel {
  GpuFunction* run;
  Arch arch;  // The oldest.
  Serves serves;
  bool gathers;                   // Whether it takes `Product::sources`.
  int (*tile_m)(const Product&);  // For the plan.
  bool finds_tiles = false;       // Whether it takes a plan that is not written.
  Adds adds = Adds::kNothing;
};

struct CpuKernel {
  CpuFunction* run;
  Serves serves;
  int64_t (*scratch_bytes)(const Product&, int64_t n_row) = nullptr;
};

// Null if there is none, or if dequantizing first or Paddle's BLAS is faster. A GPU kernel for a
// quantized `b`, or for Form::kLinear, needs an `a` that starts at a multiple of 16 bytes.
const GpuKernel* choose_kernel(Gpu, const Product&);
const CpuKernel* choose_kernel(Cpu, const Product&, int64_t n_row);

}  // namespace pco::gemm
