
#include "binding/register.h"
#include "scatter/scatter.h"

namespace pco::scatter {
namespace {

constexpr Op kScatter("masked_scatter");
constexpr Op kScatterInPlace("masked_scatter_");
constexpr int kMaxElementBytes = 8;

Shape output_shape(const Op& op, const Shape& x, const Shape& value, const Shape& mask) {
  op.check_rank("value", value);
  return op.broadcast("x", x, "mask", mask);
}

void check_keeps_shape(const Shape& x, const Shape& value, const Shape& mask) {
  const Shape shape = output_shape(kScatterInPlace, x, value, mask);
  if (!std::equal(x.begin(), x.end(), shape.begin(), shape.end(), may_equal)) {
    kScatterInPlace.fail("mask must broadcast to x's shape ", x, ", but has shape ", mask);
  }
}

Broadcast broadcast_to(const Tensor& tensor, const Shape& shape) {
  return {data_of(tensor), broadcast_map(tensor.shape(), shape)};
}

// `shape` is the output's, and is not empty. `input` is x, or in the backward pass the output
// gradient. `value` is that tensor, or its gradient.
Problem describe(const Op& op, const Shape& shape, const Shape& x_shape, const Tensor& input,
                 const Tensor& mask, const Tensor& value) {
  op.check_dtype({"mask", mask}, DataType::BOOL);
  const int element_bytes = phi::SizeOf(input.dtype());
  if (element_bytes > kMaxElementBytes) op.fail("x cannot be ", input.dtype());
  const int64_t inner_bytes = broadcast_map(x_shape, shape).sizes[0].value() * element_bytes;
  const uintptr_t combined = reinterpret_cast<uintptr_t>(data_of(input)) |
                             reinterpret_cast<uintptr_t>(data_of(value)) | bytes_of(value) |
                             inner_bytes;
  return {count_of(shape), element_bytes, broadcast_to(mask, shape), value.numel(),
          combined % 16 == 0};
}

template <typename Device>
void scatter_into(const Op& op, Device device, const Tensor& x, const Tensor& value,
                  const Tensor& mask, bool validate, Tensor& out) {
  op.check_dtype({"value", value}, x.dtype());
  if (out.numel() == 0) return;
  const Problem problem = describe(op, out.shape(), x.shape(), x, mask, value);
  const bool may_run_short = validate && problem.n_value < problem.size;
  if (may_run_short) op.check_can_wait(device);

  Scratch scratch(out.place());
  const Selection selection = scratch.lay_out([&](Arena& a) { return plan(device, problem, a); });
  select(device, selection);
  const auto write = [&] {
    scatter(device, problem, selection, broadcast_to(x, out.shape()), data_of(value), out.data());
  };
  if (!may_run_short) return write();

  // A new output is written while the count travels to the host. In place, x must stay unchanged
  // until the count has been checked.
  const bool in_place = overlap(x, out);
  int64_t n_cell;
  copy_to_host(device, &n_cell, selection.offsets + selection.n_tile, sizeof(n_cell), [&] {
    if (!in_place) write();
  });
  if (const int64_t count = n_cell * selection.cell_size.value(); count > problem.n_value) {
    op.fail("mask selects ", count, count == 1 ? " element" : " elements", ", but value has only ",
            problem.n_value);
  }
  if (in_place) write();
}

Tensor token_of(const Tensor& tensor, const paddle::Place& place) {
  return allocate(shape_token(tensor.shape()), tensor.dtype(), place);
}

Tensors forward(const Tensor& x, const Tensor& value, const Tensor& mask, bool validate) {
  Tensor out;
  kScatter.run({{"x", x}, {"mask", mask}, {"value", value}}, [&](auto device) {
    out = allocate(output_shape(kScatter, x.shape(), value.shape(), mask.shape()), x.dtype(),
                   x.place());
    scatter_into(kScatter, device, x, value, mask, validate, out);
  });
  return {out, token_of(x, x.place()), token_of(value, x.place())};
}

Tensors forward_in_place(Tensor& x, const Tensor& value, const Tensor& mask, bool validate) {
  kScatterInPlace.run({{"x", x}, {"mask", mask}, {"value", value}}, [&](auto device) {
    check_keeps_shape(x.shape(), value.shape(), mask.shape());
    scatter_into(kScatterInPlace, device, x, value, mask, validate, x);
  });
  return {token_of(x, x.place()), token_of(value, x.place())};
}

Tensor zeros_for(const Tensor& token) {
  Tensor zeros = allocate(shape_from_token(token.shape()), token.dtype(), token.place());
  kScatter.run({{"x", zeros}},
               [&](auto device) { fill_zero(device, data_of(zeros), bytes_of(zeros)); });
  return zeros;
}

Tensors backward(const Tensor& grad, const Tensor& mask, const Tensor& x_token,
                 const Tensor& value_token) {
  if (!is_given(grad)) return {zeros_for(x_token), zeros_for(value_token)};
  const Shape x_shape = shape_from_token(x_token.shape());
  const Shape value_shape = shape_from_token(value_token.shape());
  Tensor x_grad, value_grad;
  kScatter.run({{"the output gradient", grad}, {"mask", mask}}, [&](auto device) {
    const Shape shape = output_shape(kScatter, x_shape, value_shape, mask.shape());
    kScatter.check_gradient(grad, shape, grad.dtype());
    x_grad = allocate(x_shape, grad.dtype(), grad.place());
    value_grad = allocate(value_shape, grad.dtype(), grad.place());
    if (grad.numel() == 0) {
      fill_zero(device, data_of(x_grad), bytes_of(x_grad));
      fill_zero(device, data_of(value_grad), bytes_of(value_grad));
      return;
    }
    const Problem problem = describe(kScatter, shape, x_shape, grad, mask, value_grad);
    Scratch scratch(grad.place());
    const Selection selection = scratch.lay_out([&](Arena& a) { return plan(device, problem, a); });
    select(device, selection);
    if (x_grad.numel() == grad.numel()) {
      return gather(device, problem, selection, grad.data(), x_grad.data(), data_of(value_grad));
    }
    const BroadcastGrad sum{Reduction(broadcast_map(x_shape, shape)),
                            kScatter.float_type({"a broadcast x with a gradient", grad}),
                            grad.data(), x_grad.data(), data_of(value_grad)};
    gather_and_sum(device, problem, selection, sum, scratch.take(scratch_bytes(device, sum)));
  });
  return {x_grad, value_grad};
}

// The op is linear, so its second derivative is the op itself. The tokens get (empty) gradients
// because Paddle waits for one from each user of the forward op's outputs, and would otherwise
// silently skip all that came before it.
Tensors double_backward(const Tensor& mask, const Tensor& x_token, const Tensor& value_token,
                        const Tensor& x_grad_grad, const Tensor& value_grad_grad) {
  const Tensor x = is_given(x_grad_grad) ? x_grad_grad : zeros_for(x_token);
  const Tensor value = is_given(value_grad_grad) ? value_grad_grad : zeros_for(value_token);
  return forward(x, value, mask, /*validate=*/false);
}

Shapes forward_shapes(const Shape& x, const Shape& value, const Shape& mask, bool) {
  return {output_shape(kScatter, x, value, mask), shape_token(x), shape_token(value)};
}

Dtypes forward_dtypes(DataType x, DataType, DataType) { return {x, x, x}; }

Shapes in_place_shapes(const Shape& x, const Shape& value, const Shape& mask, bool) {
  check_keeps_shape(x, value, mask);
  return {shape_token(x), shape_token(value)};
}

Dtypes in_place_dtypes(DataType x, DataType, DataType) { return {x, x}; }

Shapes backward_shapes(const Shape&, const Shape&, const Shape& x_token, const Shape& value_token) {
  return {shape_from_token(x_token), shape_from_token(value_token)};
}

Shapes double_backward_shapes(const Shape& mask, const Shape& x_token, const Shape& value_token,
                              const Shape&, const Shape&) {
  return forward_shapes(shape_from_token(x_token), shape_from_token(value_token), mask, false);
}

}  // namespace
}  // namespace pco::scatter

using namespace pco::scatter;
using paddle::Grad;

PD_BUILD_OP(pco_masked_scatter)
    .Inputs({"X", "Value", "Mask"})
    .Attrs({"validate: bool"})
    .Outputs({"Out", "XShape", "ValueShape"})
    .SetKernelFn(PCO_KERNEL(kScatter, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(forward_shapes, 3))
    .SetInferDtypeFn(PD_INFER_DTYPE(forward_dtypes));

PD_BUILD_GRAD_OP(pco_masked_scatter)
    .Inputs({Grad("Out"), "Mask", "XShape", "ValueShape"})
    .Outputs({Grad("X"), Grad("Value")})
    .SetKernelFn(PCO_KERNEL(kScatter, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PD_BUILD_DOUBLE_GRAD_OP(pco_masked_scatter)
    .Inputs({"Mask", "XShape", "ValueShape", Grad(Grad("X")), Grad(Grad("Value"))})
    .Outputs({Grad(Grad("Out")), Grad("XShape"), Grad("ValueShape")})
    .SetKernelFn(PCO_DOUBLE_GRAD_KERNEL(kScatter, double_backward, 3, 2))
    .SetInferShapeFn(PCO_INFER_SHAPES(double_backward_shapes, 3));

PD_BUILD_OP(pco_masked_scatter_inplace)
    .Inputs({"X", "Value", "Mask"})
    .Attrs({"validate: bool"})
    .Outputs({"Out", "XShape", "ValueShape"})
    .SetInplaceMap({{"X", "Out"}})
    .SetKernelFn(PCO_KERNEL(kScatterInPlace, forward_in_place))
    .SetInferShapeFn(PCO_INFER_SHAPES(in_place_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(in_place_dtypes));

PD_BUILD_GRAD_OP(pco_masked_scatter_inplace)
    .Inputs({Grad("Out"), "Mask", "XShape", "ValueShape"})
    .Outputs({Grad("X"), Grad("Value")})
    .SetKernelFn(PCO_KERNEL(kScatter, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PD_BUILD_DOUBLE_GRAD_OP(pco_masked_scatter_inplace)
    .Inputs({"Mask", "XShape", "ValueShape", Grad(Grad("X")), Grad(Grad("Value"))})
    .Outputs({Grad(Grad("Out")), Grad("XShape"), Grad("ValueShape")})
    .SetKernelFn(PCO_DOUBLE_GRAD_KERNEL(kScatter, double_backward, 3, 2))
    .SetInferShapeFn(PCO_INFER_SHAPES(double_backward_shapes, 3));
