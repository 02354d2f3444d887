#include "moe/routing/compact.h"
#include "moe/routing/routing_op.h"

namespace pco::moe {
namespace {

constexpr Op kCompact("compact");

// It gives the fields of a `Routing`, but for `requested`, which stays as it was.
constexpr int kCompactOutputs = kRoutingOutputs - 1;

Shapes compact_shapes(const Shape& weights, const Shape& experts, const Shape& slots,
                      const Shape& counts, const MaybeShape& limits, int64_t, int64_t, int64_t,
                      bool pad_idle) {
  if (experts.size() != 2 || experts[1] == 0 || experts[1] > kMaxChoices) {
    kCompact.fail("experts must have shape [tokens, k] with k from 1 to ", kMaxChoices,
                  ", but has ", experts);
  }
  if (counts.size() != 1 || counts[0] == 0 || counts[0] > kMaxGateExperts) {
    kCompact.fail("counts must have shape [n_expert] with 1 to ", kMaxGateExperts,
                  " experts, but has ", counts);
  }
  kCompact.check_shape("weights", weights, experts);
  kCompact.check_shape("slots", slots, experts);
  if (limits) kCompact.check_shape("limits", *limits, counts);
  const int64_t n_choice = count_of(experts), n_spare = pad_idle ? counts[0] : 0;
  const int64_t n_row = min(n_choice, n_spare) < 0 ? kUnknown : n_choice + n_spare;
  return {experts, experts, experts, counts, experts, {n_row}};
}

Dtypes compact_dtypes(DataType weights, DataType, DataType, DataType, const MaybeDtype&) {
  Dtypes dtypes = routing_dtypes(weights);
  dtypes.resize(kCompactOutputs);
  return dtypes;
}

Tensors forward(const Tensor& weights, const Tensor& experts, const Tensor& slots,
                const Tensor& counts, const MaybeTensor& limits, int64_t numerator, int64_t offset,
                int64_t denominator, bool pad_idle) {
  const Argument integers[] = {{"counts", counts},
                               {"experts", experts},
                               {"slots", slots},
                               {"limits", limits ? *limits : counts}};
  Tensors out;
  const auto run = [&](auto device) {
    for (const Argument& argument : integers) kCompact.check_dtype(argument, DataType::INT64);
    out = allocate(compact_shapes(weights.shape(), experts.shape(), slots.shape(), counts.shape(),
                                  shape_if_given(limits), numerator, offset, denominator, pad_idle),
                   compact_dtypes(weights.dtype(), {}, {}, {}, paddle::none), counts.place());
    int64_t* rows = int64s(out[4]);
    const Share share{static_cast<uint64_t>(numerator), static_cast<uint64_t>(offset),
                      static_cast<uint64_t>(denominator)};
    compact(device,
            {experts.numel(),
             static_cast<int>(experts.shape()[1]),
             static_cast<int>(counts.numel()),
             int64s(experts),
             int64s(slots),
             int64s(counts),
             limits ? int64s(*limits) : nullptr,
             share,
             pad_idle,
             int64s(out[1]),
             int64s(out[2]),
             int64s(out[3]),
             rows,
             int64s(out[5]),
             {rows, kCompact.floats({"weights", weights}), kCompact.floats({"weights", out[0]})}});
  };
  kCompact.run({integers[0], integers[1], integers[2], integers[3], {"weights", weights}}, run);
  return out;
}

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;

PD_BUILD_OP(pco_moe_compact)
    .Inputs({"Weights", "Experts", "Slots", "Counts", paddle::Optional("Limits")})
    .Attrs({"share_numerator: int64_t", "share_offset: int64_t", "share_denominator: int64_t",
            "pad_idle: bool"})
    .Outputs({"KeptWeights", "KeptExperts", "KeptSlots", "KeptCounts", "Rows", "Sources"})
    .SetKernelFn(PCO_KERNEL(kCompact, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(compact_shapes, kCompactOutputs))
    .SetInferDtypeFn(PD_INFER_DTYPE(compact_dtypes));

PD_BUILD_GRAD_OP(pco_moe_compact)
    .Inputs({"Rows", Grad("KeptWeights")})
    .Outputs({Grad("Weights")})
    .SetKernelFn(PCO_KERNEL(kCompact, kept_weights_grad<kCompact>))
    .SetInferShapeFn(PD_INFER_SHAPE(kept_weights_grad_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_compact, kCompact, "Weights", "KeptWeights");
