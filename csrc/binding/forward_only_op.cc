// An identity whose gradient raises, for a static program's in-place updates: see inplace.py.
#include "binding/op.h"

namespace {

using namespace pco;

Tensors identity(const Tensor& x, const std::string&) { return {x}; }

Tensors refuse(const Tensor&, const std::string& op) {
  Op(op.c_str())
      .fail("a static program cannot differentiate an in-place update. Call the plain form.");
}

}  // namespace

PD_BUILD_OP(pco_forward_only)
    .Inputs({"X"})
    .Attrs({"op: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(identity));

PD_BUILD_GRAD_OP(pco_forward_only)
    .Inputs({paddle::Grad("Out")})
    .Attrs({"op: std::string"})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(refuse))
    .SetInferShapeFn(PD_INFER_SHAPE(same_shape));
