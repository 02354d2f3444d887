#include "moe/routing/routing_op.h"

namespace pco::moe {
namespace {

constexpr Op kAssign("assign");

Shapes assign_shapes(const Shape& experts, const Shape& weights,
                     const paddle::optional<Shape>& scores, int64_t n_expert, int64_t capacity,
                     const std::string&, bool) {
  if (experts.size() != 2 || experts[1] > kMaxChoices) {
    kAssign.fail("experts must have shape [tokens, k] with k at most ", kMaxChoices, ", but has ",
                 experts);
  }
  kAssign.check_shape("weights", weights, experts);
  if (scores) kAssign.check_shape("scores", *scores, experts);
  check_counted_experts(kAssign, n_expert);
  return routing_shapes(kAssign, experts, n_expert, capacity);
}

Dtypes assign_dtypes(DataType, DataType weights, const paddle::optional<DataType>&) {
  return routing_dtypes(weights);
}

// Without `scores`, the weights decide under the priority "score".
Tensors forward(const Tensor& experts, const Tensor& weights,
                const paddle::optional<Tensor>& scores, int64_t n_expert, int64_t capacity,
                const std::string& priority_name, bool validate) {
  const Argument ids{"experts", experts}, ranked_by{"scores", scores ? *scores : weights};
  Tensors out;
  kAssign.run({ids, {"weights", weights}, ranked_by}, [&](auto device) {
    const Priority priority = choose_priority(kAssign, priority_name);
    out = allocate(assign_shapes(experts.shape(), weights.shape(), ranked_by.tensor.shape(),
                                 n_expert, capacity, priority_name, validate),
                   assign_dtypes(experts.dtype(), weights.dtype(), paddle::none), experts.place());
    Assign work = describe_assign(kAssign.integers(ids), capacity, out);
    Scratch scratch(experts.place());
    const auto rank = [&](FirstInvalid invalid) {
      rank_choices(device, work, out, priority, kAssign.floats(ranked_by), invalid, scratch);
      zero_dropped(kAssign, device, out[kRows], weights, out[kWeights]);
    };
    const int64_t bad = kAssign.find_invalid(device, validate, experts.place(), rank);
    if (bad < 0) return;
    const int64_t choice = work.sorted ? fetch(device, work.sorted + bad) : work.order(bad);
    fail_on_id(kAssign, device, ids, choice, n_expert);
  });
  return out;
}

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;

PD_BUILD_OP(pco_moe_assign)
    .Inputs({"Experts", "Weights", paddle::Optional("Scores")})
    .Attrs({"n_expert: int64_t", "capacity: int64_t", "priority: std::string", "validate: bool"})
    .Outputs({"KeptWeights", "KeptExperts", "Slots", "Counts", "Requested", "Rows", "Sources"})
    .SetKernelFn(PCO_KERNEL(kAssign, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(assign_shapes, kRoutingOutputs))
    .SetInferDtypeFn(PD_INFER_DTYPE(assign_dtypes));

PD_BUILD_GRAD_OP(pco_moe_assign)
    .Inputs({"Rows", Grad("KeptWeights")})
    .Outputs({Grad("Weights")})
    .SetKernelFn(PCO_KERNEL(kAssign, kept_weights_grad<kAssign>))
    .SetInferShapeFn(PD_INFER_SHAPE(kept_weights_grad_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_assign, kAssign, "Weights", "KeptWeights");
