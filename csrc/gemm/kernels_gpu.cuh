// The two tensor-core kernels, between which product_gpu.cu chooses.
#pragma once

#include "gemm/product.h"
#include "gpu/vector.cuh"

namespace pco::gemm {

// Whether all rows of the operands start at multiples of 16 bytes.
bool has_aligned_operands(const Product&);

// With mma.sync, for Ampere and later. It takes any product.
bool can_run_mma();
void multiply_mma(Gpu, const Product&, const Plan&);

// With wgmma and TMA. It takes 16-bit types, aligned throughout, in tiles of Plan::kRows.
void multiply_sm90(Gpu, const Product&, const Plan&);

// Calls `function` with the form as a compile-time constant.
template <typename Function>
void visit_form(Form form, Function function) {
  if (form == Form::kPlain) return function(std::integral_constant<Form, Form::kPlain>{});
  if (form == Form::kTransposed) return function(std::integral_constant<Form, Form::kTransposed>{});
  function(std::integral_constant<Form, Form::kWeightGrad>{});
}

}  // namespace pco::gemm
