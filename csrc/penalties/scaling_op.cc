#include <cfloat>

#include "binding/per_row.h"
#include "binding/register.h"
#include "penalties/scaling.h"

namespace pco::penalties {
namespace {

constexpr Op kOp("sampling_scaling_penalties");

Shapes scaling_shapes(const Shape& logits, const MaybeShape& penalties, float, bool) {
  if (!penalties) return {logits};
  const Shape shape = kOp.broadcast("logits", logits, "scaling_penalties", *penalties);
  if (!std::equal(shape.begin(), shape.end(), logits.begin(), logits.end(), may_equal)) {
    kOp.fail("scaling_penalties must broadcast to the logits' shape ", logits, ", but has ",
             *penalties);
  }
  return {logits};
}

Dtypes scaling_dtypes(DataType logits, const paddle::optional<DataType>&) { return {logits}; }

// Scales `values`, which are the logits or their gradient, into `out`, or into a new tensor.
Tensor apply(const Tensor& values, const Tensor* logits, const MaybeTensor& given, float number,
             bool validate, Tensor out = {}) {
  if (is_on_host(given) && values.is_gpu()) {
    scaling_shapes(values.shape(), given->shape(), number, validate);
    number = per_row(kOp, "scaling_penalties", given, number).number;
    if (validate && !(number > 0 && number <= FLT_MAX)) {
      kOp.fail("scaling_penalties must be finite and positive, but is ", number);
    }
    return apply(values, logits, paddle::none, number, validate, out);
  }
  const Argument argument{"scaling_penalties", given ? *given : values};
  kOp.run({{"logits", values}, argument}, [&](auto device) {
    const Shape shape =
        scaling_shapes(values.shape(), argument.tensor.shape(), number, validate)[0];
    const FloatType type = kOp.up_to_float32({"logits", values});
    const Tensor& penalties = argument.tensor;
    const bool in_float32 = penalties.dtype() == DataType::FLOAT32;
    if (!in_float32) kOp.check_dtype(argument, values.dtype());
    const bool in_place = out.defined();
    if (!in_place) out = allocate(shape, values.dtype(), values.place());
    if (values.numel() == 0) return;
    const auto write = [&](FirstInvalid invalid) {
      const Broadcast broadcast{given ? penalties.data() : nullptr,
                                broadcast_map(penalties.shape(), shape)};
      scale_all(device, {type, values.numel(), values.data(), logits ? logits->data() : nullptr,
                         broadcast, in_float32, number, out.data(), invalid});
    };
    if (!given || !validate) return write({});

    // Large penalties are checked in the same pass, unless a bad one must leave `out` as it was.
    const bool one_pass = !in_place && penalties.numel() == values.numel();
    const int64_t bad = kOp.find_invalid(device, true, values.place(), [&](FirstInvalid invalid) {
      if (one_pass) return write(invalid);
      check_all(device, kOp.floats(argument), penalties.numel(), invalid);
    });
    if (bad >= 0) {
      kOp.fail("scaling_penalties must be finite and positive, but element ", bad, " is not");
    }
    if (!one_pass) write({});
  });
  return out;
}

// Without a tensor of penalties, each is `number`.
Tensors forward(const Tensor& logits, const MaybeTensor& penalties, float number, bool validate) {
  return {apply(logits, nullptr, penalties, number, validate)};
}

void forward_in_place(Tensor& logits, const MaybeTensor& penalties, float number, bool validate) {
  apply(logits, nullptr, penalties, number, validate, logits);
}

Tensors backward(const Tensor& logits, const MaybeTensor& penalties, const Tensor& grad,
                 float number) {
  kOp.check_gradient(grad, logits.shape(), logits.dtype());
  return {apply(grad, &logits, penalties, number, false)};
}

Shapes backward_shapes(const Shape& logits, const MaybeShape&, const Shape&, float) {
  return {logits};
}

}  // namespace
}  // namespace pco::penalties

using namespace pco::penalties;
using paddle::Grad;
using paddle::Optional;

PD_BUILD_OP(pco_scaling_penalties)
    .Inputs({"Logits", Optional("Penalties")})
    .Attrs({"number: float", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(scaling_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(scaling_dtypes));

PD_BUILD_GRAD_OP(pco_scaling_penalties)
    .Inputs({"Logits", Optional("Penalties"), Grad("Out")})
    .Attrs({"number: float"})
    .Outputs({Grad("Logits")})
    .SetKernelFn(PCO_KERNEL(kOp, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_scaling_penalties, kOp, "Logits", "Out");

PD_BUILD_OP(pco_scaling_penalties_inplace)
    .Inputs({"Logits", Optional("Penalties")})
    .Attrs({"number: float", "validate: bool"})
    .Outputs({"Out"})
    .SetInplaceMap({{"Logits", "Out"}})
    .SetKernelFn(PCO_KERNEL(kOp, forward_in_place));
