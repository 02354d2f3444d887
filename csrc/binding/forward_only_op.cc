// Two ops that copy a tensor, which only static programs use. They do not share their input's
// memory, since Paddle's passes would not know of that, and would reuse it too early.
#include "binding/register.h"

namespace {

using namespace pco;

constexpr Op kCopy("copy");

Tensors copy(const Tensor& x) {
  Tensor out;
  kCopy.run({{"x", x}}, [&](auto device) { out = copy_of(device, x); });
  return {out};
}

Tensors copy_for(const Tensor& x, const std::string&) { return copy(x); }

Tensors refuse(const Tensor&, const std::string& op) {
  Op(op.c_str())
      .fail("a static program cannot differentiate an in-place update. Call the plain form.");
}

}  // namespace

// Only programs that earlier releases saved call it. There it keeps the predictor from fusing the
// ops on either side of it, and from passing on oneDNN's layouts.
PD_BUILD_OP(pco_copy).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PCO_KERNEL(kCopy, copy));

PD_BUILD_GRAD_OP(pco_copy)
    .Inputs({paddle::Grad("Out")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PCO_KERNEL(kCopy, copy))
    .SetInferShapeFn(PD_INFER_SHAPE(same_shape));

// Its gradient raises. It follows an in-place update: see inplace.py.
PD_BUILD_OP(pco_forward_only)
    .Inputs({"X"})
    .Attrs({"op: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kCopy, copy_for));

PD_BUILD_GRAD_OP(pco_forward_only)
    .Inputs({paddle::Grad("Out")})
    .Attrs({"op: std::string"})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PCO_KERNEL(kCopy, refuse))
    .SetInferShapeFn(PD_INFER_SHAPE(same_shape));
