// quantized_matmul, with and without a bias. These are two ops, since an optional input cannot have
// a second derivative.
#include "binding/register.h"
#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"
#include "quantization/operand.h"

namespace pco::quantization {
namespace {

constexpr Op kMatmul("quantized_matmul");

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

int64_t rows_in(const Tensor& x) { return count_of(with_last(x.shape(), 1)); }

Shape output_shape(const Shape& x, const Shape* bias, const Shape& q, size_t n_matrix) {
  if (n_matrix != 1 || q.size() != 2 || max(q[0], q[1]) > gemm::kMaxSize) {
    kMatmul.fail("q must have shape [N, K], each at most 2^30, but has ", q);
  }
  kMatmul.check_rank("x", x);
  if (x.empty() || !may_equal(x.back(), q[1]) || count_of(with_last(x, 1)) > gemm::kMaxSize) {
    kMatmul.fail("x must have shape [..., ", q[1], "], with at most 2^30 rows, but has ", x);
  }
  if (bias) kMatmul.check_shape("bias", *bias, {q[0]});
  kMatmul.check_size("the result for this x and q", with_last(x, q[0]));
  return with_last(x, q[0]);
}

// Gives a matrix from Paddle's BLAS this shape, and the dtype of `like`.
Tensor restored(Tensor matrix, const Tensor& like, const Shape& shape) {
  if (matrix.dtype() != like.dtype()) matrix = paddle::experimental::cast(matrix, like.dtype());
  static_cast<phi::DenseTensor&>(*matrix.impl()).Resize(common::make_ddim(shape));
  return matrix;
}

template <typename Device>
Tensor zeros(Device device, const Shape& shape, const Tensor& like) {
  Tensor out = allocate(shape, like.dtype(), like.place());
  fill_zero(device, data_of(out), bytes_of(out));
  return out;
}

// Of the `blas_dtype` of `x`.
template <typename Device>
Tensor by_blas(Device device, const Tensor& x, const Operand& q, bool transpose) {
  return paddle::matmul(blas_operand(x, x.data(), rows_in(x), x.shape().back()),
                        q.dequantized(device, 0), false, transpose);
}

template <typename Device>
Tensor product(Device device, const Tensor& x, const Tensor* bias, const Operand& q) {
  const Shape bias_shape = bias ? bias->shape() : Shape{};
  const Shape shape = output_shape(x.shape(), bias ? &bias_shape : nullptr, q.tensors()[0].shape,
                                   q.tensors().size());
  if (bias) kMatmul.check_dtype({"bias", *bias}, x.dtype());
  if (count_of(shape) == 0) return allocate(shape, x.dtype(), x.place());

  const int n_row = rows_in(x);
  gemm::Product work{kMatmul.float_type({"x", x}), gemm::Form::kPlain, static_cast<int>(q.width())};
  work.a = data_of(x);
  work.epilogue.width = q.height();
  work.epilogue.n_row = n_row;
  if (bias) work.epilogue.bias[0].base = static_cast<char*>(const_cast<void*>(bias->data()));
  const auto new_output = [&] {
    Tensor out = allocate(shape, x.dtype(), x.place());
    work.epilogue.out.base = static_cast<char*>(out.data());
    return out;
  };

  Tensor sums;
  if constexpr (std::is_same_v<Device, Gpu>) {
    const Method method =
        q.fits_kernels() ? choose_method(device, q.weights(), work.type, n_row, 0) : Method{};
    if (method) {
      const Tensor out = new_output();
      Scratch scratch(x.place());
      multiply(device, {work, {q.weights()}}, method, scratch);
      return out;
    }
  } else if (q.fits_kernels() && is_worthwhile(device, q.weights(), n_row)) {
    sums = multiply(device, {q.weights(), 0, work.type, work.a, n_row});
  }
  if (!sums.defined()) {
    sums = q.width() > 0 ? by_blas(device, x, q, true)
                         : paddle::full(shape, 0, blas_dtype(x), x.place());
  }
  if (!bias && sums.dtype() == x.dtype()) return restored(sums, x, shape);
  const Tensor out = new_output();
  gemm::finish(device, {work, 0, {0, n_row}, {sums.data()}});
  return out;
}

Tensors forward_with(const Tensor& x, const Tensor* bias, const Tensors& stored,
                     const std::string& description) {
  Tensor out;
  kMatmul.run({{"x", x}, {"bias", bias ? *bias : x}}, [&](auto device) {
    out = product(device, x, bias, Operand(kMatmul, "q", description, stack_of(stored), {"x", x}));
  });
  return {out};
}

// The gradients of x and, if `kHasBias`, of the bias.
template <bool kHasBias>
Tensors backward(const Tensor& grad, const Tensors& stored, const std::string& description) {
  Tensors grads;
  const Argument like{"the output gradient", grad};
  kMatmul.run({like}, [&](auto device) {
    const Operand q(kMatmul, "q", description, stack_of(stored), like);
    const Shape shape = grad.shape();
    kMatmul.check_gradient(grad, shape.empty() ? Shape{q.height()} : with_last(shape, q.height()),
                           grad.dtype());
    const Shape x_shape = with_last(shape, q.width());
    const bool is_empty = grad.numel() == 0;
    grads.push_back(is_empty || q.width() == 0
                        ? zeros(device, x_shape, grad)
                        : restored(by_blas(device, grad, q, false), grad, x_shape));
    if (!kHasBias) return;
    if (is_empty) return grads.push_back(zeros(device, {q.height()}, grad));
    const Tensor ones = paddle::full({1, rows_in(grad)}, 1, blas_dtype(grad), grad.place());
    const Tensor rows = blas_operand(grad, grad.data(), rows_in(grad), q.height());
    grads.push_back(restored(paddle::matmul(ones, rows), grad, {q.height()}));
  });
  return grads;
}

Tensors forward(const Tensor& x, const Tensors& stored, const std::string& description) {
  return forward_with(x, nullptr, stored, description);
}

Tensors biased_forward(const Tensor& x, const Tensor& bias, const Tensors& stored,
                       const std::string& description) {
  return forward_with(x, &bias, stored, description);
}

// The op is linear, so its second derivative is the op itself. `grad` gives only a shape, for a
// gradient that Paddle has left undefined.
Tensors biased_double_backward(const Tensor& x_grad_grad, const Tensor& bias_grad_grad,
                               const Tensor& grad, const Tensors& stored,
                               const std::string& description) {
  Tensor x = x_grad_grad;
  if (!is_given(x)) {
    const Shape shape =
        with_last(grad.shape(), parse_description(kMatmul, description).shape.at(1));
    kMatmul.run({{"the output gradient", grad}},
                [&](auto device) { x = zeros(device, shape, grad); });
  }
  return forward_with(x, is_given(bias_grad_grad) ? &bias_grad_grad : nullptr, stored, description);
}

Shapes shapes_with(const Shape& x, const Shape* bias, const Shapes& stored,
                   const std::string& description) {
  const Shapes q = Operand::check_shapes(kMatmul, "q", description, stack_of(stored));
  return {output_shape(x, bias, q[0], q.size())};
}

Shapes forward_shapes(const Shape& x, const Shapes& stored, const std::string& description) {
  return shapes_with(x, nullptr, stored, description);
}

Shapes biased_shapes(const Shape& x, const Shape& bias, const Shapes& stored,
                     const std::string& description) {
  return shapes_with(x, &bias, stored, description);
}

template <bool kHasBias>
Shapes backward_shapes(const Shape& grad, const Shapes&, const std::string& description) {
  const Shape x = with_last(grad, parse_description(kMatmul, description).shape.at(1));
  return kHasBias ? Shapes{x, {grad.back()}} : Shapes{x};
}

Shapes biased_double_shapes(const Shape&, const Shape&, const Shape& grad, const Shapes&) {
  return {grad};
}

Dtypes forward_dtypes(DataType x, const Dtypes&) { return {x}; }
Dtypes biased_dtypes(DataType x, DataType, const Dtypes&) { return {x}; }

}  // namespace
}  // namespace pco::quantization

using namespace pco::quantization;
using paddle::Grad;
using paddle::Vec;

PD_BUILD_OP(pco_quantized_matmul)
    .Inputs({"X", Vec("Stored")})
    .Attrs({"description: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kMatmul, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(forward_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(forward_dtypes));

PD_BUILD_GRAD_OP(pco_quantized_matmul)
    .Inputs({Grad("Out"), Vec("Stored")})
    .Attrs({"description: std::string"})
    .Outputs({Grad("X")})
    .SetKernelFn(PCO_KERNEL(kMatmul, backward<false>))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes<false>));

PD_BUILD_DOUBLE_GRAD_OP(pco_quantized_matmul)
    .Inputs({Grad(Grad("X")), Vec("Stored")})
    .Attrs({"description: std::string"})
    .Outputs({Grad(Grad("Out"))})
    .SetKernelFn(PCO_KERNEL(kMatmul, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(forward_shapes, 1));

PD_BUILD_OP(pco_quantized_linear)
    .Inputs({"X", "Bias", Vec("Stored")})
    .Attrs({"description: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kMatmul, biased_forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(biased_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(biased_dtypes));

PD_BUILD_GRAD_OP(pco_quantized_linear)
    .Inputs({Grad("Out"), Vec("Stored")})
    .Attrs({"description: std::string"})
    .Outputs({Grad("X"), Grad("Bias")})
    .SetKernelFn(PCO_KERNEL(kMatmul, backward<true>))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes<true>));

PD_BUILD_DOUBLE_GRAD_OP(pco_quantized_linear)
    .Inputs({Grad(Grad("X")), Grad(Grad("Bias")), Grad("Out"), Vec("Stored")})
    .Attrs({"description: std::string"})
    .Outputs({Grad(Grad("Out"))})
    .SetKernelFn(PCO_KERNEL(kMatmul, biased_double_backward))
    .SetInferShapeFn(PD_INFER_SHAPE(biased_double_shapes));
