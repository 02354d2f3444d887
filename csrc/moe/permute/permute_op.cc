#include "binding/register.h"
#include "moe/permute/permute.h"
#include "moe/routing/top_k.h"

namespace pco::moe {
namespace {

constexpr Op kDispatch("dispatch");
constexpr Op kCombine("combine");

// The shape of the experts' buffer.
Shape buffer_shape(const Op& op, const Shape& rows, const Shape& sources, int64_t hidden) {
  if (rows.size() != 2 || rows[1] > kMaxChoices || sources.empty() || sources.size() > 2) {
    op.fail("routing must come from route or assign, but its rows and sources have shapes ", rows,
            " and ", sources);
  }
  Shape shape = sources;
  shape.push_back(hidden);
  return shape;
}

// `like` has the dtype and the last axis of the hidden states.
Permutation describe(const Op& op, const Argument& like, const Tensor& rows, const Tensor& sources,
                     Floats weights = {}) {
  op.check_dtype({"routing.rows", rows}, DataType::INT64);
  op.check_dtype({"routing.sources", sources}, DataType::INT64);
  const Shape shape = rows.shape();
  return {op.float_type(like),
          shape[0],
          static_cast<int>(shape[1]),
          sources.numel(),
          like.tensor.shape().back(),
          int64s(rows),
          weights};
}

Shapes dispatch_shapes(const Shape& x, const Shape& rows, const Shape& sources) {
  const Shape shape = buffer_shape(kDispatch, rows, sources, x.empty() ? 0 : x.back());
  if (x.size() != 2 || !may_equal(x[0], rows[0])) {
    kDispatch.fail("x must have shape [", rows[0], ", hidden], a row for each token, but has ", x);
  }
  kDispatch.check_size("the result for this x and routing", shape);
  return {shape};
}

Tensors dispatch(const Tensor& x, const Tensor& rows, const Tensor& sources) {
  Tensor out;
  kDispatch.run({{"x", x}, {"routing.rows", rows}, {"routing.sources", sources}}, [&](auto device) {
    out = allocate(dispatch_shapes(x.shape(), rows.shape(), sources.shape())[0], x.dtype(),
                   x.place());
    permute(device, {describe(kDispatch, {"x", x}, rows, sources),
                     int64s(sources),
                     data_of(x),
                     data_of(out),
                     nullptr,
                     {}});
  });
  return {out};
}

Shapes dispatch_grad_shapes(const Shape& rows, const Shape&, const Shape& grad) {
  return {{rows[0], grad.empty() ? 0 : grad.back()}};
}

Tensors dispatch_grad(const Tensor& rows, const Tensor& sources, const Tensor& grad) {
  const Argument argument{"the output gradient", grad};
  Tensor x_grad;
  kDispatch.run({argument, {"routing.rows", rows}}, [&](auto device) {
    const Shape shape = dispatch_grad_shapes(rows.shape(), {}, grad.shape())[0];
    kDispatch.check_gradient(grad, buffer_shape(kDispatch, rows.shape(), sources.shape(), shape[1]),
                             grad.dtype());
    x_grad = allocate(shape, grad.dtype(), grad.place());
    unpermute(device,
              {describe(kDispatch, argument, rows, sources), data_of(grad), data_of(x_grad)});
  });
  return {x_grad};
}

Shapes combine_shapes(const Shape& y, const Shape& weights, const Shape& rows,
                      const Shape& sources) {
  const int64_t hidden = y.empty() ? kUnknown : y.back();
  kCombine.check_shape("y", y, buffer_shape(kCombine, rows, sources, hidden));
  kCombine.check_shape("routing.weights", weights, rows);
  const Shape shape{rows[0], hidden};
  kCombine.check_size("the result for this y and routing", shape);
  return {shape};
}

Tensors combine(const Tensor& y, const Tensor& weights, const Tensor& rows, const Tensor& sources) {
  Tensor out;
  kCombine.run(
      {{"y", y},
       {"routing.weights", weights},
       {"routing.rows", rows},
       {"routing.sources", sources}},
      [&](auto device) {
        out = allocate(combine_shapes(y.shape(), weights.shape(), rows.shape(), sources.shape())[0],
                       y.dtype(), y.place());
        const Floats scales = kCombine.floats({"routing.weights", weights});
        unpermute(device,
                  {describe(kCombine, {"y", y}, rows, sources, scales), data_of(y), data_of(out)});
      });
  return {out};
}

Tensors combine_grad(const Tensor& y, const Tensor& weights, const Tensor& rows,
                     const Tensor& sources, const Tensor& grad) {
  Tensors out;
  kCombine.run({{"y", y}, {"the output gradient", grad}}, [&](auto device) {
    kCombine.check_gradient(grad, {rows.shape()[0], y.shape().back()}, y.dtype());
    out = allocate({y.shape(), weights.shape()}, {y.dtype(), weights.dtype()}, y.place());
    const Floats scales = kCombine.floats({"routing.weights", weights});
    permute(device, {describe(kCombine, {"y", y}, rows, sources, scales),
                     int64s(sources),
                     data_of(grad),
                     data_of(out[0]),
                     data_of(y),
                     {data_of(out[1]), scales.type}});
  });
  return out;
}

Shapes combine_grad_shapes(const Shape& y, const Shape& weights, const Shape&, const Shape&,
                           const Shape&) {
  return {y, weights};
}

Dtypes dispatch_dtypes(DataType x, DataType, DataType) { return {x}; }
Dtypes combine_dtypes(DataType y, DataType, DataType, DataType) { return {y}; }

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;

PD_BUILD_OP(pco_moe_dispatch)
    .Inputs({"X", "Rows", "Sources"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kDispatch, dispatch))
    .SetInferShapeFn(PCO_INFER_SHAPES(dispatch_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(dispatch_dtypes));

PD_BUILD_GRAD_OP(pco_moe_dispatch)
    .Inputs({"Rows", "Sources", Grad("Out")})
    .Outputs({Grad("X")})
    .SetKernelFn(PCO_KERNEL(kDispatch, dispatch_grad))
    .SetInferShapeFn(PD_INFER_SHAPE(dispatch_grad_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_dispatch, kDispatch, "X", "Out");

PD_BUILD_OP(pco_moe_combine)
    .Inputs({"Y", "Weights", "Rows", "Sources"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kCombine, combine))
    .SetInferShapeFn(PCO_INFER_SHAPES(combine_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(combine_dtypes));

PD_BUILD_GRAD_OP(pco_moe_combine)
    .Inputs({"Y", "Weights", "Rows", "Sources", Grad("Out")})
    .Outputs({Grad("Y"), Grad("Weights")})
    .SetKernelFn(PCO_KERNEL(kCombine, combine_grad))
    .SetInferShapeFn(PD_INFER_SHAPE(combine_grad_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_combine, kCombine, "Y", "Out");
