// A node of dygraph's backward graph that computes nothing: see autograd.py.
#include "binding/register.h"
#include "paddle/extension.h"

namespace {

using namespace pco;

constexpr Op kLink("backward");

// Paddle gives no gradient for a result that nothing used, and ignores a hook that returns an
// empty tensor. Zeros are right in both cases.
Tensor passed_on(const Tensor& tensor, const Shape& shape, const Tensor& like) {
  if (count_of(shape) == 0) return allocate(shape, like.dtype(), like.place());
  if (!tensor.defined() || tensor.numel() == 0) {
    return paddle::full(shape, 0, like.dtype(), like.place());
  }
  return tensor.dtype() == like.dtype() ? tensor : paddle::experimental::cast(tensor, like.dtype());
}

// `like` has one element, with the source's dtype and place, and `shape` is the source's.
Tensors forward(const Tensor&, const Tensor& value, const Tensor& like, const Shape&) {
  return {value.numel() == 0 ? allocate(value.shape(), value.dtype(), like.place()) : value};
}

// Since `like` is saved, a second pass without retain_graph raises, as in other ops.
Tensors backward(const Tensor& like, const Tensor& grad, const Shape& shape) {
  return {passed_on(grad, shape, like)};
}

Tensors double_backward(const Tensor& grad, const Tensor& grad_grad) {
  return {passed_on(grad_grad, grad.shape(), grad)};
}

Shapes forward_shapes(const Shape&, const Shape& value, const Shape&) { return {value}; }

Dtypes forward_dtypes(DataType, DataType value, DataType) { return {value}; }

Shapes backward_shapes(const Shape&, const Shape& grad) { return {grad}; }

}  // namespace

using paddle::Grad;

PD_BUILD_OP(pco_link)
    .Inputs({"Source", "Value", "Like"})
    .Attrs({"shape: std::vector<int64_t>"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kLink, forward))
    .SetInferShapeFn(PD_INFER_SHAPE(forward_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(forward_dtypes));

PD_BUILD_GRAD_OP(pco_link)
    .Inputs({"Like", Grad("Out")})
    .Attrs({"shape: std::vector<int64_t>"})
    .Outputs({Grad("Source")})
    .SetKernelFn(PCO_KERNEL(kLink, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PD_BUILD_DOUBLE_GRAD_OP(pco_link)
    .Inputs({Grad("Out"), Grad(Grad("Source"))})
    .Outputs({Grad(Grad("Out"))})
    .SetKernelFn(PCO_DOUBLE_GRAD_KERNEL(kLink, double_backward, 1, 1))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));
