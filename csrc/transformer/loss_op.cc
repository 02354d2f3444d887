// linear_cross_entropy. The forward pass finds the gradients too, while it has the logits, and the
// backward pass only scales them. That saves one product of four. Otherwise the backward pass
// computes the logits again: for the weight if each token has a factor of its own, and in float16,
// whose gradients would underflow without the loss's scale.
#include "binding/register.h"
#include "transformer/loss_passes.h"

namespace pco::transformer {
namespace {

using Flags = std::vector<int>;  // For x and the weight.

enum Reduction { kNone, kSum, kMean };

Reduction choose_reduction(const std::string& name) {
  return Reduction(kLoss.choose("reduction", name, {"none", "sum", "mean"}));
}

bool is_set(const Flags& flags, size_t i) { return i < flags.size() && flags[i]; }

// The loss, and the gradients that are `kept` for the backward pass. The others are empty.
template <typename T>
Shapes output_shapes(const LossInputs<T>& inputs, const std::string& reduction, const Flags& kept) {
  const bool has_tokens = choose_reduction(reduction) == kNone;
  const bool keeps_weight = is_set(kept, 1) && !has_tokens && !inputs.weight.quantized;
  return {has_tokens ? shape_of(*inputs.labels) : Shape{},
          is_set(kept, 0) ? shape_of(*inputs.x) : Shape{0},
          keeps_weight ? shape_of(inputs.weight.tensors[0]) : Shape{0}};
}

Shapes loss_shapes(const Shapes& operands, const Shapes& fixed, const std::string& description,
                   bool transposed, int64_t, const std::string& reduction, bool, const Flags&,
                   const Flags& kept) {
  return output_shapes<Shape>({operands, fixed, description, transposed}, reduction, kept);
}

Dtypes loss_dtypes(const Dtypes& operands, const Dtypes&) {
  return {DataType::FLOAT32, operands.at(0), operands.at(0)};
}

Tensors forward(const Tensors& operands, const Tensors& fixed, const std::string& description,
                bool transposed, int64_t ignored, const std::string& reduction_name, bool validate,
                const Flags&, const Flags& kept) {
  const LossInputs<Tensor> inputs(operands, fixed, description, transposed);
  const Tensor& x = *inputs.x;
  Tensors out;
  kLoss.run({{"x", x}, {"labels", *inputs.labels}}, [&](auto device) {
    out = allocate(output_shapes(inputs, reduction_name, kept), loss_dtypes({x.dtype()}, {}),
                   x.place());
    const Reduction reduction = choose_reduction(reduction_name);
    LossPass pass(device, inputs, ignored, validate);
    const int64_t* divisor = reduction == kMean ? pass.count() : nullptr;
    const Tensor losses = pass.run({nullptr, false, divisor}, out[1], out[2]);
    if (reduction == kNone) return void(out[0] = losses);
    sum_losses(device, {static_cast<const float*>(data_of(losses)), losses.numel(), divisor,
                        static_cast<float*>(out[0].data())});
  });
  return out;
}

Tensors backward(const Tensors& operands, const Tensors& fixed, const Tensor& kept_x_grad,
                 const Tensor& kept_weight_grad, const Tensor& grad, const std::string& description,
                 bool transposed, int64_t ignored, const std::string& reduction_name, bool validate,
                 const Flags& wanted, const Flags&) {
  const LossInputs<Tensor> inputs(operands, fixed, description, transposed);
  const Tensor& x = *inputs.x;
  Tensors grads;
  kLoss.run({{"x", x}, {"the output gradient", grad}}, [&](auto device) {
    const Reduction reduction = choose_reduction(reduction_name);
    kLoss.check_gradient(grad, output_shapes(inputs, reduction_name, {})[0], DataType::FLOAT32);
    Factors factors{static_cast<const float*>(data_of(grad)), reduction == kNone};
    Tensors missing(2, allocate({0}, x.dtype(), x.place()));
    for (size_t i = 0; i < operands.size(); ++i) {
      const Tensor& kept = i == 0 ? kept_x_grad : kept_weight_grad;
      const Shape shape = is_set(wanted, i) ? operands[i].shape() : Shape{0};
      Tensor& own = grads.emplace_back(allocate(shape, operands[i].dtype(), x.place()));
      if (own.numel() == 0) continue;
      kLoss.check_dtype({"a weight that is trained", own}, x.dtype());
      if (kept.numel() != own.numel()) {
        missing[i] = own;
      } else {
        scale_rows(device, {kLoss.up_to_float32({"x", x}), kept.data(), own.data(),
                            own.numel() / shape.back(), shape.back(), factors});
      }
    }
    if (missing[0].numel() + missing[1].numel() == 0) return;
    LossPass pass(device, inputs, ignored, validate);
    if (reduction == kMean) factors.divisor = pass.count();
    pass.run(factors, missing[0], missing[1]);
  });
  return grads;
}

// `wanted` says which gradients the backward pass gives, and `kept` which the forward pass may
// find.
std::vector<std::string> attributes() {
  return {"description: std::string", "transposed: bool", "ignore_index: int64_t",
          "reduction: std::string",   "validate: bool",   "wanted: std::vector<int>",
          "kept: std::vector<int>"};
}

}  // namespace
}  // namespace pco::transformer

using namespace pco::transformer;
using paddle::Grad;
using paddle::Vec;

PD_BUILD_OP(pco_linear_cross_entropy)
    .Inputs({Vec("Operands"), Vec("Fixed")})
    .Attrs(attributes())
    .Outputs({"Out", "KeptForX", "KeptForWeight"})
    .SetKernelFn(PCO_KERNEL(kLoss, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(loss_shapes, 3))
    .SetInferDtypeFn(PD_INFER_DTYPE(loss_dtypes));

PD_BUILD_GRAD_OP(pco_linear_cross_entropy)
    .Inputs({Vec("Operands"), Vec("Fixed"), "KeptForX", "KeptForWeight", Grad("Out")})
    .Attrs(attributes())
    .Outputs({Grad(Vec("Operands"))})
    .SetKernelFn(PCO_KERNEL(kLoss, backward));

PCO_REFUSE_DOUBLE_GRAD_OF_LIST(pco_linear_cross_entropy, kLoss);
