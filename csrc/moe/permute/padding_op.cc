#include "binding/register.h"
#include "moe/permute/padding.h"
#include "moe/permute/permute.h"

namespace pco::moe {
namespace {

constexpr Op kZeroPadding("zero_padding");

Shapes padding_shapes(const Shape& x, const Shape& mask) {
  if (x.size() != 2) kZeroPadding.fail("x must have shape [tokens, hidden], but has ", x);
  kZeroPadding.check_shape("mask", mask, {x[0]});
  return {x};
}

Dtypes padding_dtypes(DataType x, DataType) { return {x}; }

// It is its own gradient.
Tensors zero_padding(const Tensor& x, const Tensor& mask) {
  Tensor out;
  kZeroPadding.run({{"x", x}, {"mask", mask}}, [&](auto device) {
    const Shape shape = padding_shapes(x.shape(), mask.shape())[0];
    kZeroPadding.check_dtype({"mask", mask}, DataType::BOOL);
    const FloatType type = kZeroPadding.float_type({"x", x});
    out = allocate(shape, x.dtype(), x.place());
    Scratch scratch(x.place());
    auto* rows = static_cast<int64_t*>(scratch.take(shape[0] * sizeof(int64_t)));
    for_each(device, shape[0], ListOwnRows{static_cast<const uint8_t*>(data_of(mask)), rows});
    const Permutation identity{type, shape[0], 1, shape[0], shape[1], rows, {}};
    permute(device, {identity, rows, data_of(x), data_of(out), nullptr, {}});
  });
  return {out};
}

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;

PD_BUILD_OP(pco_moe_zero_padding)
    .Inputs({"X", "Mask"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kZeroPadding, zero_padding))
    .SetInferShapeFn(PCO_INFER_SHAPES(padding_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(padding_dtypes));

PD_BUILD_GRAD_OP(pco_moe_zero_padding)
    .Inputs({Grad("Out"), "Mask"})
    .Outputs({Grad("X")})
    .SetKernelFn(PCO_KERNEL(kZeroPadding, zero_padding))
    .SetInferShapeFn(PD_INFER_SHAPE(padding_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_zero_padding, kZeroPadding, "X", "Out");
