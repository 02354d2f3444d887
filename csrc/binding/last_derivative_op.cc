// Paddle records no graph for a double grad op, and so would silently take a third derivative for
// zero. Its result is therefore passed through this op, which changes nothing, but whose gradient
// raises.
#include "binding/direct_call.h"
#include "binding/register.h"

namespace pco {
namespace {

constexpr Op kOp("backward");

// The first operand is the result. The others are what it was computed from.
Tensors forward(const Tensors& operands, const std::string&) {
  const Tensor& result = operands.at(0);
  return {result};
}

Tensors refuse(const Tensor&, const std::string& op) {
  Op(op.c_str()).fail("third derivatives are not implemented");
}

Dtypes first_dtype(const Dtypes& dtypes) { return {dtypes.at(0)}; }

}  // namespace

void refuse_third_derivative(const Op& op, paddle::CustomOpKernelContext& context, int first,
                             int count) {
  Tensor& result = context.AllMutableOutput()->at(0);
  Tensors operands{Tensor(result.impl())};
  for (int i = first; i < first + count; ++i) {
    const Tensor& gradient = context.InputAt(i);
    if (gradient.get_autograd_meta() && is_given(gradient)) operands.push_back(gradient);
  }
  if (operands.size() == 1 || !is_given(result)) return;  // As always in a static program.
  const Tensor recorded =
      call_python("paddle_custom_ops._paddle.autograd", "last_derivative", op.name(), operands);
  if (!recorded.defined()) op.fail("its second derivative could not be recorded");
  result.set_autograd_meta(recorded.mutable_autograd_meta());
}

}  // namespace pco

using namespace pco;
using paddle::Grad;
using paddle::Vec;

PD_BUILD_OP(pco_last_derivative)
    .Inputs({Vec("Operands")})
    .Attrs({"op: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, forward))
    .SetInferShapeFn(PD_INFER_SHAPE(first_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(first_dtype));

PD_BUILD_GRAD_OP(pco_last_derivative)
    .Inputs({Grad("Out")})
    .Attrs({"op: std::string"})
    .Outputs({Grad(Vec("Operands"))})
    .SetKernelFn(PCO_KERNEL(kOp, refuse))
    .SetInferShapeFn(PD_INFER_SHAPE(same_shape));
