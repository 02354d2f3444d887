// quantized_matmul, with and without a bias. These are two ops, since an optional input cannot have
// a second derivative.
#include "binding/products.h"
#include "binding/register.h"

namespace pco::quantization {
namespace {

constexpr Op kMatmul("quantized_matmul");

int64_t rows_in(const Shape& shape) { return count_of(with_last(shape, 1)); }

template <typename T>
Weight<T> read(const std::vector<T>& fields, const std::string& description) {
  if (description.empty()) kMatmul.fail("q must be quantized");
  Weight<T> q(kMatmul, "q", fields, description);
  const Shape& shape = q.quantized->shape;
  if (q.size() != 1 || shape.size() != 2 || max(shape[0], shape[1]) > gemm::kMaxSize) {
    kMatmul.fail("q must have shape [N, K], each at most 2^30, but has ", shape);
  }
  return q;
}

template <typename T>
Shape output_shape(const Shape& x, const T* bias, const Weight<T>& q) {
  const int64_t k = q.shape[0], n = q.shape[1];
  kMatmul.check_rank("x", x);
  if (x.empty() || !may_equal(x.back(), k) || count_of(with_last(x, 1)) > gemm::kMaxSize) {
    kMatmul.fail("x must have shape [..., ", k, "], with at most 2^30 rows, but has ", x);
  }
  if (bias) kMatmul.check_shape("bias", shape_of(*bias), {n});
  Shape shape = with_last(x, n);
  kMatmul.check_size("the result for this x and q", shape);
  return shape;
}

// The second derivative is the product itself, but like the first, it never rounds to FP8.
enum class Pass { kForward, kSecondDerivative };

Tensors product_of(Pass pass, const Tensor& x, const Tensor* bias, const Tensors& fields,
                   const std::string& description) {
  Tensor out;
  kMatmul.run({{"x", x}, {"bias", bias ? *bias : x}}, [&](auto device) {
    const Weight<Tensor> q = read(fields, description);
    const Shape shape = output_shape(x.shape(), bias, q);
    Products products(kMatmul, device, {"x", x}, rows_in(shape));
    WeightProduct product = products.with(gemm::Form::kPlain, q);
    product.rounds_a &= pass == Pass::kForward;
    if (bias) product.epilogue.bias[0] = products.arrays({kMatmul, "bias", {bias, 1}});
    out = reshaped(products.multiply(x, product), shape);
  });
  return {out};
}

// The gradients of x and, if `kHasBias`, of the bias.
template <bool kHasBias>
Tensors backward(const Tensor& grad, const Tensors& fields, const std::string& description) {
  Tensors grads;
  const Argument like{"the output gradient", grad};
  kMatmul.run({like}, [&](auto device) {
    const Weight<Tensor> q = read(fields, description);
    const int64_t k = q.shape[0], n = q.shape[1];
    const Shape shape = grad.shape();
    kMatmul.check_gradient(grad, shape.empty() ? Shape{n} : with_last(shape, n), grad.dtype());
    Products products(kMatmul, device, like, rows_in(shape));
    const Tensor x_grad = products.multiply(grad, products.with(gemm::Form::kTransposed, q));
    grads.push_back(reshaped(x_grad, with_last(shape, k)));
    if (kHasBias) grads.push_back(reshaped(products.sum_of_rows(grad), {n}));
  });
  return grads;
}

Tensors forward(const Tensor& x, const Tensors& fields, const std::string& description) {
  return product_of(Pass::kForward, x, nullptr, fields, description);
}

Tensors double_backward(const Tensor& x, const Tensors& fields, const std::string& description) {
  return product_of(Pass::kSecondDerivative, x, nullptr, fields, description);
}

Tensors biased_forward(const Tensor& x, const Tensor& bias, const Tensors& fields,
                       const std::string& description) {
  return product_of(Pass::kForward, x, &bias, fields, description);
}

// `grad` gives only a shape, for a gradient that Paddle has left undefined.
Tensors biased_double_backward(const Tensor& x_grad_grad, const Tensor& bias_grad_grad,
                               const Tensor& grad, const Tensors& fields,
                               const std::string& description) {
  Tensor x = x_grad_grad;
  if (!is_given(x)) {
    const Shape shape =
        with_last(grad.shape(), Description::parse(kMatmul, "q", description).width);
    kMatmul.run({{"the output gradient", grad}},
                [&](auto device) { x = zeros(device, shape, grad); });
  }
  return product_of(Pass::kSecondDerivative, x,
                    is_given(bias_grad_grad) ? &bias_grad_grad : nullptr, fields, description);
}

Shapes forward_shapes(const Shape& x, const Shapes& fields, const std::string& description) {
  return {output_shape<Shape>(x, nullptr, read(fields, description))};
}

Shapes biased_shapes(const Shape& x, const Shape& bias, const Shapes& fields,
                     const std::string& description) {
  return {output_shape(x, &bias, read(fields, description))};
}

template <bool kHasBias>
Shapes backward_shapes(const Shape& grad, const Shapes&, const std::string& description) {
  const Shape x = with_last(grad, Description::parse(kMatmul, "q", description).width);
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
    .SetKernelFn(PCO_DOUBLE_GRAD_KERNEL(kMatmul, double_backward, 0, 1))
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
    .SetKernelFn(PCO_DOUBLE_GRAD_KERNEL(kMatmul, biased_double_backward, 0, 2))
    .SetInferShapeFn(PD_INFER_SHAPE(biased_double_shapes));
