#include "moe/routing/balance.h"
#include "moe/routing/routing_op.h"

namespace pco::moe {
namespace {

constexpr Op kLoss("gate_loss");
constexpr Op kStep("update_bias");

Shapes loss_shapes(const Shape& logits, const Shape& load, const MaybeShape& mask, int64_t k,
                   const std::string&, float, float) {
  choices_shape(kLoss, logits, k);
  if (load.size() != 1 || !may_equal(load[0], logits[1])) {
    kLoss.fail("load must have shape [n_expert] for logits of shape ", logits, ", but has ", load);
  }
  if (mask) kLoss.check_shape("mask", *mask, {logits[0]});
  return {Shape{}};
}

Dtypes loss_dtypes(DataType logits, DataType, const MaybeDtype&) { return {weight_dtype(logits)}; }

GateLoss describe(const Tensor& logits, const Tensor& load, const MaybeTensor& mask, int64_t k,
                  const std::string& score, Losses<float> weights) {
  loss_shapes(logits.shape(), load.shape(), shape_if_given(mask), k, score, weights.balance,
              weights.z);
  kLoss.check_dtype({"load", load}, DataType::INT64);
  return {describe_gate(kLoss, logits, k, score, true, 1, mask), int64s(load), weights};
}

Tensors forward(const Tensor& logits, const Tensor& load, const MaybeTensor& mask, int64_t k,
                const std::string& score, float balance_weight, float z_weight) {
  Tensor loss;
  kLoss.run({{"load", load}, {"logits", logits}, {"mask", mask ? *mask : load}}, [&](auto device) {
    const GateLoss work = describe(logits, load, mask, k, score, {balance_weight, z_weight});
    loss = allocate(Shape{}, weight_dtype(logits.dtype()), load.place());
    Scratch scratch(load.place());
    void* partial = scratch.take(n_partial_sum(work) * sizeof(Losses<double>));
    gate_loss(device, work, static_cast<Losses<double>*>(partial), kLoss.floats({"loss", loss}));
  });
  return {loss};
}

Tensors backward(const Tensor& logits, const Tensor& load, const MaybeTensor& mask,
                 const Tensor& grad, int64_t k, const std::string& score, float balance_weight,
                 float z_weight) {
  const Argument loss_grad{"the output gradient", grad};
  Tensor logits_grad;
  kLoss.run({{"load", load}, {"logits", logits}, loss_grad}, [&](auto device) {
    kLoss.check_gradient(grad, {}, weight_dtype(logits.dtype()));
    const GateLoss work = describe(logits, load, mask, k, score, {balance_weight, z_weight});
    logits_grad = allocate(logits.shape(), logits.dtype(), load.place());
    if (work.n_token == 0) return;
    gate_loss_grad(device, work, kLoss.floats(loss_grad), data_of(logits_grad));
  });
  return {logits_grad};
}

Shapes backward_shapes(const Shape& logits, const Shape&, const MaybeShape&, const Shape&, int64_t,
                       const std::string&, float, float) {
  return {logits};
}

Shapes step_shapes(const Shape& bias, const Shape& load, float) {
  if (bias.size() != 1 || bias[0] == 0 || bias[0] > kMaxGateExperts) {
    kStep.fail("bias must have shape [n_expert] with 1 to ", kMaxGateExperts, " experts, but has ",
               bias);
  }
  kStep.check_shape("load", load, bias);
  return {bias};
}

Dtypes step_dtypes(DataType bias, DataType) { return {bias}; }

Tensors step(const Tensor& bias, const Tensor& load, float rate) {
  Tensor updated;
  kStep.run({{"bias", bias}, {"load", load}}, [&](auto device) {
    kStep.check_dtype({"bias", bias}, DataType::FLOAT32);
    kStep.check_dtype({"load", load}, DataType::INT64);
    updated =
        allocate(step_shapes(bias.shape(), load.shape(), rate)[0], bias.dtype(), bias.place());
    step_bias(device,
              {static_cast<const float*>(data_of(bias)), int64s(load),
               static_cast<int>(bias.numel()), rate, static_cast<float*>(data_of(updated))});
  });
  return {updated};
}

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;

PD_BUILD_OP(pco_moe_gate_loss)
    .Inputs({"Logits", "Load", paddle::Optional("Mask")})
    .Attrs({"k: int64_t", "score: std::string", "balance_weight: float", "z_weight: float"})
    .Outputs({"Loss"})
    .SetKernelFn(PCO_KERNEL(kLoss, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(loss_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(loss_dtypes));

PD_BUILD_GRAD_OP(pco_moe_gate_loss)
    .Inputs({"Logits", "Load", paddle::Optional("Mask"), Grad("Loss")})
    .Attrs({"k: int64_t", "score: std::string", "balance_weight: float", "z_weight: float"})
    .Outputs({Grad("Logits")})
    .SetKernelFn(PCO_KERNEL(kLoss, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_gate_loss, kLoss, "Logits", "Loss");

PD_BUILD_OP(pco_moe_step_bias)
    .Inputs({"Bias", "Load"})
    .Attrs({"rate: float"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kStep, step))
    .SetInferShapeFn(PCO_INFER_SHAPES(step_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(step_dtypes));
