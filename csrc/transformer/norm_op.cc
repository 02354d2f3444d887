// rms_norm, with and without a residual. These are two ops, since the second has another output.
#include "binding/register.h"
#include "transformer/norm.h"

namespace pco::transformer {
namespace {

constexpr Op kNorm("rms_norm");

Shapes norm_shapes(const Shape& x, const Shape& weight, float, bool) {
  kNorm.check_rank("x", x);
  if (x.empty() || x.back() == 0 || x.back() > kMaxNormWidth) {
    kNorm.fail("x must have shape [..., width], with a width from 1 to ", kMaxNormWidth,
               ", but has ", x);
  }
  kNorm.check_shape("weight", weight, {x.back()});
  return {x};
}

Shapes add_shapes(const Shape& x, const Shape& residual, const Shape& weight, float, bool) {
  norm_shapes(x, weight, 0, false);
  kNorm.check_shape("residual", residual, x);
  return {x, x};
}

NormRows rows_of(const Tensor& x, const Tensor& weight, float epsilon) {
  norm_shapes(x.shape(), weight.shape(), epsilon, false);
  kNorm.up_to_float32({"weight", weight});
  const int width = x.shape().back();
  return {kNorm.up_to_float32({"x", x}), x.numel() / width, width, kNorm.floats({"weight", weight}),
          epsilon};
}

Tensors forward_with(const Tensor& x, const Tensor* residual, const Tensor& weight, float epsilon) {
  Tensors out;
  kNorm.run({{"x", x}, {"residual", residual ? *residual : x}, {"weight", weight}},
            [&](auto device) {
              Norm work{rows_of(x, weight, epsilon), data_of(x)};
              work.out = data_of(out.emplace_back(allocate(x.shape(), x.dtype(), x.place())));
              if (residual) {
                kNorm.check_shape("residual", residual->shape(), x.shape());
                kNorm.check_dtype({"residual", *residual}, x.dtype());
                work.residual = data_of(*residual);
                work.sum = data_of(out.emplace_back(allocate(x.shape(), x.dtype(), x.place())));
              }
              if (work.n_row > 0) normalize(device, work);
            });
  return out;
}

Tensors forward(const Tensor& x, const Tensor& weight, float epsilon, bool) {
  return forward_with(x, nullptr, weight, epsilon);
}

Tensors add_forward(const Tensor& x, const Tensor& residual, const Tensor& weight, float epsilon,
                    bool) {
  return forward_with(x, &residual, weight, epsilon);
}

// The gradients of `n_input` inputs that were summed, and then that of the weight. A frozen weight
// gets zeros. Either given gradient is undefined if nothing used its output.
Tensors backward_with(int n_input, const Tensor& sum, const Tensor& weight, const Tensor& out_grad,
                      const Tensor& sum_grad, float epsilon, bool trains_weight) {
  Tensors grads;
  kNorm.run({{"x", sum}, {"weight", weight}}, [&](auto device) {
    const Tensor grad = is_given(out_grad) ? out_grad : zeros(device, sum.shape(), sum);
    for (const Tensor* given : {&grad, &sum_grad}) {
      if (!is_given(*given)) continue;
      kNorm.check_placement({{"x", sum}, {"the output gradient", *given}});
      kNorm.check_gradient(*given, sum.shape(), sum.dtype());
    }
    NormGrad work{rows_of(sum, weight, epsilon), data_of(sum), data_of(grad),
                  is_given(sum_grad) ? data_of(sum_grad) : nullptr};
    for (int i = 0; i < n_input; ++i) {
      work.grads[i] = data_of(grads.emplace_back(allocate(sum.shape(), sum.dtype(), sum.place())));
    }
    const bool has_weight_grad = trains_weight && work.n_row > 0;
    grads.push_back(has_weight_grad ? allocate(weight.shape(), weight.dtype(), weight.place())
                                    : zeros(device, weight.shape(), weight));
    if (work.n_row == 0) return;
    Scratch scratch(sum.place());
    work.n_part = parts_for(device, work);
    if (has_weight_grad) {
      work.parts = static_cast<float*>(scratch.take(work.n_part * work.width * sizeof(float)));
      work.weight_grad = kNorm.floats({"weight", grads.back()});
    }
    normalize_grad(device, work);
  });
  return grads;
}

Tensors backward(const Tensor& x, const Tensor& weight, const Tensor& grad, float epsilon,
                 bool trains_weight) {
  return backward_with(1, x, weight, grad, {}, epsilon, trains_weight);
}

Tensors add_backward(const Tensor& sum, const Tensor& weight, const Tensor& out_grad,
                     const Tensor& sum_grad, float epsilon, bool trains_weight) {
  return backward_with(2, sum, weight, out_grad, sum_grad, epsilon, trains_weight);
}

Shapes backward_shapes(const Shape& x, const Shape& weight, const Shape&) { return {x, weight}; }

Shapes add_backward_shapes(const Shape& sum, const Shape& weight, const Shape&, const Shape&) {
  return {sum, sum, weight};
}

Dtypes norm_dtypes(DataType x, DataType) { return {x}; }
Dtypes add_dtypes(DataType x, DataType, DataType) { return {x, x}; }

}  // namespace
}  // namespace pco::transformer

using namespace pco::transformer;
using paddle::Grad;

PD_BUILD_OP(pco_rms_norm)
    .Inputs({"X", "Weight"})
    .Attrs({"epsilon: float", "trains_weight: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kNorm, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(norm_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(norm_dtypes));

PD_BUILD_GRAD_OP(pco_rms_norm)
    .Inputs({"X", "Weight", Grad("Out")})
    .Attrs({"epsilon: float", "trains_weight: bool"})
    .Outputs({Grad("X"), Grad("Weight")})
    .SetKernelFn(PCO_KERNEL(kNorm, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_rms_norm, kNorm, "X", "Out");

PD_BUILD_OP(pco_add_rms_norm)
    .Inputs({"X", "Residual", "Weight"})
    .Attrs({"epsilon: float", "trains_weight: bool"})
    .Outputs({"Out", "Sum"})
    .SetKernelFn(PCO_KERNEL(kNorm, add_forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(add_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(add_dtypes));

PD_BUILD_GRAD_OP(pco_add_rms_norm)
    .Inputs({"Sum", "Weight", Grad("Out"), Grad("Sum")})
    .Attrs({"epsilon: float", "trains_weight: bool"})
    .Outputs({Grad("X"), Grad("Residual"), Grad("Weight")})
    .SetKernelFn(PCO_KERNEL(kNorm, add_backward))
    .SetInferShapeFn(PD_INFER_SHAPE(add_backward_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_add_rms_norm, kNorm, "X", "Out");
