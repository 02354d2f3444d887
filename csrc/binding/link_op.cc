// A node of dygraph's backward graph that computes nothing: see autograd.py.
#include "binding/register.h"
#include "paddle/extension.h"

namespace {

using namespace pco;

constexpr Op kLink("backward");

Tensors passed_on(const Tensor& tensor, DataType dtype) {
  if (!tensor.defined()) kLink.fail("no gradient reached a layer's output");
  if (tensor.numel() == 0) {
    return {allocate(tensor.shape(), dtype, has_place(tensor) ? tensor.place() : phi::CPUPlace())};
  }
  return {tensor.dtype() == dtype ? tensor : paddle::experimental::cast(tensor, dtype)};
}

Tensors forward(const Tensor&, const Tensor& value, const Tensor&) {
  return passed_on(value, value.dtype());
}

// `like` is empty. Since it is saved, a second pass without retain_graph raises, as in other ops.
Tensors backward(const Tensor& like, const Tensor& grad) { return passed_on(grad, like.dtype()); }

Tensors double_backward(const Tensor& grad, const Tensor& grad_grad) {
  return passed_on(grad_grad, grad.dtype());
}

Shapes forward_shapes(const Shape&, const Shape& value, const Shape&) { return {value}; }

Dtypes forward_dtypes(DataType, DataType value, DataType) { return {value}; }

Shapes backward_shapes(const Shape&, const Shape& grad) { return {grad}; }

}  // namespace

using paddle::Grad;

PD_BUILD_OP(pco_link)
    .Inputs({"Source", "Value", "Like"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kLink, forward))
    .SetInferShapeFn(PD_INFER_SHAPE(forward_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(forward_dtypes));

PD_BUILD_GRAD_OP(pco_link)
    .Inputs({"Like", Grad("Out")})
    .Outputs({Grad("Source")})
    .SetKernelFn(PCO_KERNEL(kLink, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PD_BUILD_DOUBLE_GRAD_OP(pco_link)
    .Inputs({Grad("Out"), Grad(Grad("Source"))})
    .Outputs({Grad(Grad("Out"))})
    .SetKernelFn(PCO_KERNEL(kLink, double_backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));
