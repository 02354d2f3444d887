#include "binding/register.h"
#include "moe/assign.h"
#include "moe/checks.h"
#include "moe/top_k.h"

namespace pco::moe {
namespace {

constexpr Op kAssign("assign");

enum Output { kWeights, kExperts, kSlots, kCounts, kRequested, kRows, kSources, kOutputCount };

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
  if (capacity < kNoCapacity || capacity > kMaxSlots / max<int64_t>(n_expert, 1)) {
    kAssign.fail("capacity must be from 0 to 2^28 / n_expert, but is ", capacity);
  }
  const Shape sources =
      capacity == kNoCapacity ? Shape{count_of(experts)} : Shape{n_expert, capacity};
  return {experts, experts, experts, {n_expert}, {n_expert}, experts, sources};
}

Dtypes assign_dtypes(DataType, DataType weights, const paddle::optional<DataType>&) {
  Dtypes dtypes(kOutputCount, DataType::INT64);
  dtypes[kWeights] = weights;
  return dtypes;
}

// From a place in the queue to its choice, when all first choices come before any second one.
IndexMap choice_by_choice(const Shape& shape) {
  IndexMap order;
  order.add_outer_axis(shape[0], shape[1]);
  order.add_outer_axis(shape[1], 1);
  return order;
}

template <typename Device>
void zero_dropped(Device device, const Tensor& rows, const Tensor& from, Tensor& to) {
  for_each(device, rows.numel(),
           ZeroDropped{int64s(rows), kAssign.floats({"weights", from}),
                       kAssign.floats({"weights", to})});
}

// Without `scores`, the weights decide under the priority "score".
Tensors forward(const Tensor& experts, const Tensor& weights,
                const paddle::optional<Tensor>& scores, int64_t n_expert, int64_t capacity,
                const std::string& priority_name, bool validate) {
  const Argument ids{"experts", experts}, ranked_by{"scores", scores ? *scores : weights};
  Tensors out;
  kAssign.run({ids, {"weights", weights}, ranked_by}, [&](auto device) {
    const auto priority = static_cast<Priority>(
        kAssign.choose("priority", priority_name, {"token", "choice", "score"}));
    out = allocate(assign_shapes(experts.shape(), weights.shape(), ranked_by.tensor.shape(),
                                 n_expert, capacity, priority_name, validate),
                   assign_dtypes(experts.dtype(), weights.dtype(), paddle::none), experts.place());
    Assign work{kAssign.integers(ids),
                IndexMap(),
                nullptr,
                capacity,
                int64s(out[kExperts]),
                int64s(out[kSlots]),
                int64s(out[kCounts]),
                int64s(out[kRequested]),
                int64s(out[kRows]),
                int64s(out[kSources])};
    const int64_t n_choice = experts.numel();
    Scratch scratch(experts.place());
    const auto rank = [&](FirstInvalid invalid) {
      if (priority == Priority::kChoice && n_choice > 0)
        work.order = choice_by_choice(experts.shape());
      if (priority == Priority::kScore && n_choice > 0) {
        const ScoreOrder order{kAssign.floats(ranked_by), n_choice};
        work.sorted = sort_by_score(device, order, scratch.take(scratch_bytes(device, order)));
      }
      const Keys keys{n_choice, n_expert, invalid, work.sources, out[kSources].numel()};
      assign(device, keys, work, scratch.take(scratch_bytes(device, keys)));
      zero_dropped(device, out[kRows], weights, out[kWeights]);
    };
    const int64_t bad = kAssign.find_invalid(device, validate, experts.place(), rank);
    if (bad < 0) return;
    const int64_t choice = work.sorted ? fetch(device, work.sorted + bad) : work.order(bad);
    fail_on_id(kAssign, device, ids, choice, n_expert);
  });
  return out;
}

Tensors backward(const Tensor& rows, const Tensor& grad) {
  Tensor weights_grad;
  kAssign.run({{"the weights' gradient", grad}, {"rows", rows}}, [&](auto device) {
    kAssign.check_gradient(grad, rows.shape(), grad.dtype());
    weights_grad = allocate(grad.shape(), grad.dtype(), grad.place());
    zero_dropped(device, rows, grad, weights_grad);
  });
  return {weights_grad};
}

Shapes backward_shapes(const Shape& rows, const Shape&) { return {rows}; }

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;

PD_BUILD_OP(pco_moe_assign)
    .Inputs({"Experts", "Weights", paddle::Optional("Scores")})
    .Attrs({"n_expert: int64_t", "capacity: int64_t", "priority: std::string", "validate: bool"})
    .Outputs({"KeptWeights", "KeptExperts", "Slots", "Counts", "Requested", "Rows", "Sources"})
    .SetKernelFn(PCO_KERNEL(kAssign, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(assign_shapes, kOutputCount))
    .SetInferDtypeFn(PD_INFER_DTYPE(assign_dtypes));

PD_BUILD_GRAD_OP(pco_moe_assign)
    .Inputs({"Rows", Grad("KeptWeights")})
    .Outputs({Grad("Weights")})
    .SetKernelFn(PCO_KERNEL(kAssign, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_assign, kAssign, "Weights", "KeptWeights");
