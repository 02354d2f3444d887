// A copy whose gradient raises. A static program puts it after an in-place update: see inplace.py.
// It does not share its input's memory, since Paddle's passes would then reuse that too early.
#include "binding/register.h"

namespace {

using namespace pco;

constexpr Op kCopy("copy");

Tensors copy(const Tensor& x, const std::string&) {
  Tensor out;
  kCopy.run({{"x", x}}, [&](auto device) { out = copy_of(device, x); });
  return {out};
}

Tensors refuse(const Tensor&, const std::string& op) {
  Op(op.c_str())
      .fail("a static program cannot differentiate an in-place update. Call the plain form.");
}

}  // namespace

PD_BUILD_OP(pco_forward_only)
    .Inputs({"X"})
    .Attrs({"op: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kCopy, copy));

PD_BUILD_GRAD_OP(pco_forward_only)
    .Inputs({paddle::Grad("Out")})
    .Attrs({"op: std::string"})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PCO_KERNEL(kCopy, refuse))
    .SetInferShapeFn(PD_INFER_SHAPE(same_shape));
