#include "binding/register.h"
#include "moe/capacity/indices.h"
#include "moe/checks.h"

namespace pco::moe {
namespace {

constexpr Op kNumberCount("number_count");
constexpr Op kAssignPos("assign_pos");
constexpr Op kRandomRouting("random_routing");

Shapes number_count_shapes(const Shape& gate_idx, int64_t n_expert, bool) {
  kNumberCount.check_rank("gate_idx", gate_idx);
  check_counted_experts(kNumberCount, n_expert);
  return {{n_expert}};
}

Tensors number_count(const Tensor& gate_idx, int64_t n_expert, bool validate) {
  const Argument ids{"gate_idx", gate_idx};
  Tensor counts;
  kNumberCount.run({ids}, [&](auto device) {
    counts = allocate(number_count_shapes(gate_idx.shape(), n_expert, validate)[0], DataType::INT64,
                      gate_idx.place());
    const int64_t bad =
        kNumberCount.find_invalid(device, validate, gate_idx.place(), [&](FirstInvalid invalid) {
          fill_zero(device, data_of(counts), bytes_of(counts));
          count_keys(device, {gate_idx.numel(), n_expert, invalid}, kNumberCount.integers(ids),
                     int64s(counts));
        });
    if (bad >= 0) fail_on_id(kNumberCount, device, ids, bad, n_expert);
  });
  return {counts};
}

Shapes assign_pos_shapes(const Shape& gate_idx, const Shape& cum_count) {
  kAssignPos.check_rank("gate_idx", gate_idx);
  if (cum_count.size() != 1 || cum_count[0] > kMaxExperts) {
    kAssignPos.fail("cum_count must have shape [n_expert], below 2^31, but has ", cum_count);
  }
  return {{count_of(gate_idx)}};
}

Tensors assign_pos_op(const Tensor& gate_idx, const Tensor& cum_count) {
  const Argument ids{"gate_idx", gate_idx}, ends{"cum_count", cum_count};
  Tensor places;
  kAssignPos.run({ids, ends}, [&](auto device) {
    places = allocate(assign_pos_shapes(gate_idx.shape(), cum_count.shape())[0], DataType::INT64,
                      gate_idx.place());
    const AssignPos work{kAssignPos.integers(ids), kAssignPos.integers(ends), places.numel(),
                         int64s(places)};
    if (work.n_token == 0) return;
    const Keys keys{work.n_token, cum_count.numel(), {}, work.places, work.n_token};
    Scratch scratch(gate_idx.place());
    assign_pos(device, keys, work, scratch.take(scratch_bytes(device, keys)));
  });
  return {places};
}

Shapes random_routing_shapes(const Shape& topk_idx, const Shape& topk_value, const Shape& prob) {
  if (topk_idx.size() != 2 || !may_equal(topk_idx[1], 2)) {
    kRandomRouting.fail("topk_idx must have shape [tokens, 2], but has ", topk_idx);
  }
  kRandomRouting.check_shape("topk_value", topk_value, topk_idx);
  kRandomRouting.check_shape("prob", prob, {topk_idx[0]});
  return {topk_idx};
}

Tensors random_routing(const Tensor& topk_idx, const Tensor& topk_value, const Tensor& prob) {
  const Argument ids{"topk_idx", topk_idx}, weights{"topk_value", topk_value}, draws{"prob", prob};
  const Op& op = kRandomRouting;
  Tensor kept;
  op.run({ids, weights, draws}, [&](auto device) {
    kept = allocate(random_routing_shapes(topk_idx.shape(), topk_value.shape(), prob.shape())[0],
                    topk_idx.dtype(), topk_idx.place());
    for_each(device, kept.numel(),
             RandomRouting{op.integers(ids), op.floats(weights), op.floats(draws), data_of(kept)});
  });
  return {kept};
}

Dtypes number_count_dtypes(DataType) { return {DataType::INT64}; }
Dtypes assign_pos_dtypes(DataType, DataType) { return {DataType::INT64}; }
Dtypes random_routing_dtypes(DataType topk_idx, DataType, DataType) { return {topk_idx}; }

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;

PD_BUILD_OP(pco_number_count)
    .Inputs({"GateIdx"})
    .Attrs({"n_expert: int64_t", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kNumberCount, number_count))
    .SetInferShapeFn(PCO_INFER_SHAPES(number_count_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(number_count_dtypes));

PD_BUILD_OP(pco_assign_pos)
    .Inputs({"GateIdx", "CumCount"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kAssignPos, assign_pos_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(assign_pos_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(assign_pos_dtypes));

PD_BUILD_OP(pco_random_routing)
    .Inputs({"TopKIdx", "TopKValue", "Prob"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kRandomRouting, random_routing))
    .SetInferShapeFn(PCO_INFER_SHAPES(random_routing_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(random_routing_dtypes));
