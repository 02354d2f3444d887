// route: the kernels of top_k.h and then those of assign.h, in one call. With given experts, it is
// an op of its own.
#include "moe/routing/routing_op.h"

namespace pco::moe {
namespace {

constexpr Op kRoute("route");

// For the backward pass: the choices before any was dropped, and their weights before scaling.
enum { kChosen = kRoutingOutputs, kChosenWeights, kRouteOutputs };

void check_groups(int64_t n_expert, int64_t k, int64_t n_group, int64_t topk_group,
                  const std::string& group_score) {
  if (n_group < 1 || n_group > kMaxGroups || (n_expert > 0 && n_expert % n_group != 0)) {
    kRoute.fail("n_group must be from 1 to ", kMaxGroups, " and divide the ", n_expert,
                " experts, but is ", n_group);
  }
  if (topk_group < 1 || topk_group > n_group) {
    kRoute.fail("topk_group must be from 1 to n_group = ", n_group, ", but is ", topk_group);
  }
  if (n_expert < 0 || topk_group == n_group) return;
  const int64_t size = n_expert / n_group;
  if (k > topk_group * size) {
    kRoute.fail("k must be at most the ", topk_group * size,
                " experts of topk_group = ", topk_group, " groups, but is ", k);
  }
  if (size == 1 && group_score == "top2") {
    kRoute.fail("group_score must be 'max' for groups of one expert, but is 'top2'");
  }
}

Shapes route_shapes(const Shape& logits, const MaybeShape& bias, const MaybeShape& mask, int64_t k,
                    int64_t capacity, const std::string&, bool, const std::string&, int64_t n_group,
                    int64_t topk_group, const std::string& group_score, float) {
  const Shape choices = choices_shape(kRoute, logits, k);
  if (bias) kRoute.check_shape("bias", *bias, {logits[1]});
  if (mask) kRoute.check_shape("mask", *mask, {logits[0]});
  check_groups(logits[1], k, n_group, topk_group, group_score);
  Shapes shapes = routing_shapes(kRoute, choices, logits[1], capacity);
  shapes.resize(kRouteOutputs, choices);
  return shapes;
}

Dtypes route_dtypes(DataType logits, const MaybeDtype&, const MaybeDtype&) {
  Dtypes dtypes = routing_dtypes(weight_dtype(logits));
  dtypes.insert(dtypes.end(), {DataType::INT64, weight_dtype(logits)});
  return dtypes;
}

// `choose(TopK, Assign, Priority)` fills the first, and returns whether it has done the second too.
template <typename Device, typename Choose>
Tensors route(Device device, const Gate& gate, const Shapes& shapes, const Tensor& logits,
              int64_t capacity, const std::string& priority_name, Choose choose) {
  const Priority priority = choose_priority(kRoute, priority_name);
  Tensors out =
      allocate(shapes, route_dtypes(logits.dtype(), paddle::none, paddle::none), logits.place());
  Scratch scratch(logits.place());
  const Floats scores{scratch.take(priority == Priority::kScore ? bytes_of(out[kWeights]) : 0),
                      kRoute.float_type({"weights", out[kWeights]})};
  const TopK choices{
      gate,       {}, int64s(out[kChosen]), data_of(out[kChosenWeights]), data_of(out[kWeights]),
      scores.data};
  Assign work = describe_assign(kRoute.integers({"experts", out[kChosen]}), capacity, out);
  if (gate.n_token > 0 && choose(choices, work, priority)) return out;
  rank_choices(device, work, out, priority, scores, FirstInvalid{}, scratch);
  if (capacity != kNoCapacity)
    zero_dropped(kRoute, device, out[kRows], out[kWeights], out[kWeights]);
  return out;
}

Tensors forward(const Tensor& logits, const MaybeTensor& bias, const MaybeTensor& mask, int64_t k,
                int64_t capacity, const std::string& score, bool normalize,
                const std::string& priority_name, int64_t n_group, int64_t topk_group,
                const std::string& group_score, float scale) {
  Tensors out;
  const auto run = [&](auto device) {
    const Shapes shapes =
        route_shapes(logits.shape(), shape_if_given(bias), shape_if_given(mask), k, capacity, score,
                     normalize, priority_name, n_group, topk_group, group_score, scale);
    const Gate gate = describe_gate(kRoute, logits, k, score, normalize, scale, mask);
    const Selection selection{optional_data<float>(kRoute, "bias", bias, DataType::FLOAT32),
                              static_cast<int>(n_group), static_cast<int>(topk_group),
                              static_cast<int>(gate.n_expert / n_group),
                              kRoute.choose("group_score", group_score, {"max", "top2"}) == 1};
    const auto choose = [&](TopK choices, const Assign& work, Priority priority) {
      choices.selection = selection;
      if (priority == Priority::kToken && route_few(device, choices, work)) return true;
      return top_k(device, choices), false;
    };
    out = route(device, gate, shapes, logits, capacity, priority_name, choose);
  };
  kRoute.run({{"logits", logits}, {"bias", bias ? *bias : logits}, {"mask", mask ? *mask : logits}},
             run);
  return out;
}

Shapes replay_shapes(const Shape& logits, const Shape& experts, const MaybeShape& mask, int64_t k,
                     int64_t capacity, const std::string&, bool, const std::string&, float, bool) {
  const Shapes shapes =
      route_shapes(logits, paddle::none, mask, k, capacity, "", false, "", 1, 1, "", 1);
  kRoute.check_shape("experts", experts, shapes[kChosen]);
  return shapes;
}

Dtypes replay_dtypes(DataType logits, DataType, const MaybeDtype&) {
  return route_dtypes(logits, paddle::none, paddle::none);
}

Tensors replay_forward(const Tensor& logits, const Tensor& experts, const MaybeTensor& mask,
                       int64_t k, int64_t capacity, const std::string& score, bool normalize,
                       const std::string& priority, float scale, bool validate) {
  Tensors out;
  const Argument ids{"experts", experts};
  kRoute.run({{"logits", logits}, ids, {"mask", mask ? *mask : logits}}, [&](auto device) {
    const Shapes shapes = replay_shapes(logits.shape(), experts.shape(), shape_if_given(mask), k,
                                        capacity, score, normalize, priority, scale, validate);
    const Gate gate = describe_gate(kRoute, logits, k, score, normalize, scale, mask);
    const int64_t bad =
        kRoute.find_invalid(device, validate, logits.place(), [&](FirstInvalid invalid) {
          const auto choose = [&](const TopK& choices, const Assign&, Priority) {
            return replay(device, {choices, kRoute.integers(ids), invalid}), false;
          };
          out = route(device, gate, shapes, logits, capacity, priority, choose);
        });
    if (bad < 0) return;
    kRoute.fail("experts must hold ids from -1 to ", gate.n_expert - 1,
                ", with no expert twice for a token, but element ", bad, " is ",
                fetch(device, kRoute.integers(ids), bad));
  });
  return out;
}

Tensors replay_backward(const Tensor& logits, const Tensor& chosen, const Tensor& weights,
                        const Tensor& rows, const Tensor& grad, int64_t k, int64_t,
                        const std::string& score, bool normalize, const std::string&, float scale,
                        bool) {
  return {gate_gradient(kRoute, logits, chosen, weights, int64s(rows), grad, k, score, normalize,
                        scale)};
}

std::vector<std::string> replay_attributes() {
  return {"k: int64_t",      "capacity: int64_t",     "score: std::string",
          "normalize: bool", "priority: std::string", "scale: float",
          "validate: bool"};
}

// A static program passes it all the forward op's attributes, whichever it declares.
Tensors backward(const Tensor& logits, const Tensor& chosen, const Tensor& weights,
                 const Tensor& rows, const Tensor& grad, int64_t k, int64_t,
                 const std::string& score, bool normalize, const std::string&, int64_t, int64_t,
                 const std::string&, float scale) {
  return {gate_gradient(kRoute, logits, chosen, weights, int64s(rows), grad, k, score, normalize,
                        scale)};
}

Shapes backward_shapes(const Shape& logits, const Shape&, const Shape&, const Shape&,
                       const Shape&) {
  return {logits};
}

std::vector<std::string> route_attributes() {
  return {"k: int64_t",          "capacity: int64_t",        "score: std::string",
          "normalize: bool",     "priority: std::string",    "n_group: int64_t",
          "topk_group: int64_t", "group_score: std::string", "scale: float"};
}

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;

PD_BUILD_OP(pco_moe_route)
    .Inputs({"Logits", paddle::Optional("Bias"), paddle::Optional("Mask")})
    .Attrs(route_attributes())
    .Outputs({"Weights", "Experts", "Slots", "Counts", "Requested", "Rows", "Sources", "Chosen",
              "ChosenWeights"})
    .SetKernelFn(PCO_KERNEL(kRoute, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(route_shapes, kRouteOutputs))
    .SetInferDtypeFn(PD_INFER_DTYPE(route_dtypes));

PD_BUILD_GRAD_OP(pco_moe_route)
    .Inputs({"Logits", "Chosen", "ChosenWeights", "Rows", Grad("Weights")})
    .Attrs(route_attributes())
    .Outputs({Grad("Logits")})
    .SetKernelFn(PCO_KERNEL(kRoute, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_route, kRoute, "Logits", "Weights");

PD_BUILD_OP(pco_moe_replay)
    .Inputs({"Logits", "Given", paddle::Optional("Mask")})
    .Attrs(replay_attributes())
    .Outputs({"Weights", "Experts", "Slots", "Counts", "Requested", "Rows", "Sources", "Chosen",
              "ChosenWeights"})
    .SetKernelFn(PCO_KERNEL(kRoute, replay_forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(replay_shapes, kRouteOutputs))
    .SetInferDtypeFn(PD_INFER_DTYPE(replay_dtypes));

PD_BUILD_GRAD_OP(pco_moe_replay)
    .Inputs({"Logits", "Chosen", "ChosenWeights", "Rows", Grad("Weights")})
    .Attrs(replay_attributes())
    .Outputs({Grad("Logits")})
    .SetKernelFn(PCO_KERNEL(kRoute, replay_backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_replay, kRoute, "Logits", "Weights");
