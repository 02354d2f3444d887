// What the decoder's own ops share. They run only in dygraph and without gradients, so they infer
// no shapes, and no saved program names them. paddle_custom_ops/models/ops.py says what each does.
#pragma once

#include "binding/op.h"
#include "gemm/product.h"

namespace pco::models {

inline constexpr Op kOp("model");

inline Floats floats(const Argument& argument) {
  kOp.up_to_float32(argument);
  return kOp.floats(argument);
}

// Checks that a tensor has elements, and at least one axis.
inline Shape rows_shape(const Argument& argument) {
  const Shape shape = argument.tensor.shape();
  if (shape.empty() || argument.tensor.numel() == 0 || shape.back() > gemm::kMaxSize ||
      argument.tensor.numel() / shape.back() > gemm::kMaxSize) {
    kOp.fail(argument.name, " must have 1 to 2^30 rows and columns, but has shape ", shape);
  }
  return shape;
}

inline Shape matrix_shape(const Argument& argument) {
  kOp.check_shape(argument.name, argument.tensor.shape(), {kUnknown, kUnknown});
  return rows_shape(argument);
}

inline void check_like(const Argument& argument, const Tensor& like, const Shape& shape) {
  kOp.check_dtype(argument, like.dtype());
  kOp.check_shape(argument.name, argument.tensor.shape(), shape);
}

}  // namespace pco::models
