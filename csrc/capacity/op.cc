#include "common/op.h"

#include "capacity/kernels.h"

namespace pco::capacity {
namespace {

constexpr Op kLimit("limit_by_capacity");
constexpr Op kPrune("prune_gate_by_capacity");

// `expert_count` must be [n_worker, n_expert], or that flattened.
void check_counts(const Op& op, const Shape& counts, int64_t n_worker, int64_t n_expert) {
  if (n_worker < 1) op.fail("n_worker must be at least 1, but is ", n_worker);
  if (n_expert > kMostExperts / n_worker) {
    op.fail("n_worker * n_expert must be at most ", kMostExperts, ", but is ", n_worker, " * ",
            n_expert);
  }
  const int64_t total = n_expert < 0 ? kUnknown : n_worker * n_expert;
  const bool flat = counts.size() == 1 && may_equal(counts[0], total);
  const bool matrix =
      counts.size() == 2 && may_equal(counts[0], n_worker) && may_equal(counts[1], n_expert);
  if (!flat && !matrix) {
    op.fail("expert_count must have shape [n_worker, n_expert] = ", Shape{n_worker, n_expert},
            " or ", Shape{total}, ", but has ", counts);
  }
}

Shapes limit_shapes(const Shape& counts, const Shape& capacity, int64_t n_worker) {
  if (capacity.size() != 1) kLimit.fail("capacity must have shape [n_expert], but has ", capacity);
  check_counts(kLimit, counts, n_worker, capacity[0]);
  return {counts};
}

Tensors limit_op(const Tensor& counts, const Tensor& capacity, int64_t n_worker) {
  const Argument counts_argument{"expert_count", counts}, capacity_argument{"capacity", capacity};
  Tensor granted;
  kLimit.run({counts_argument, capacity_argument}, [&](auto device) {
    granted = allocate(limit_shapes(counts.shape(), capacity.shape(), n_worker)[0], counts.dtype(),
                       counts.place());
    const Limit work{kLimit.integers(counts_argument), kLimit.integers(capacity_argument), n_worker,
                     capacity.numel(), data_of(granted)};
    if (granted.numel() == 0) return;
    Scratch scratch(counts.place());
    limit(device, work, scratch.take(scratch_bytes(device, work)));
  });
  return {granted};
}

Shapes prune_shapes(const Shape& ids, const Shape& counts, int64_t n_expert, int64_t n_worker,
                    bool) {
  kPrune.check_rank("gate_idx", ids);
  if (n_expert < 0) kPrune.fail("n_expert must be at least 0, but is ", n_expert);
  check_counts(kPrune, counts, n_worker, n_expert);
  return {ids};
}

Tensors prune_op(const Tensor& ids, const Tensor& counts, int64_t n_expert, int64_t n_worker,
                 bool validate) {
  const Argument ids_argument{"gate_idx", ids}, counts_argument{"expert_count", counts};
  Tensor kept;
  kPrune.run({ids_argument, counts_argument}, [&](auto device) {
    kept = allocate(prune_shapes(ids.shape(), counts.shape(), n_expert, n_worker, validate)[0],
                    ids.dtype(), ids.place());
    const Integers budgets = kPrune.integers(counts_argument);
    if (ids.numel() == 0) return;
    kPrune.validate_ids(device, validate, ids_argument, counts.numel(), [&](int64_t* bad_from_end) {
      const Keys keys{ids.numel(), counts.numel(), bad_from_end};
      Scratch scratch(ids.place());
      kPrune.integers(ids_argument).visit([&](auto* data) {
        using T = std::decay_t<decltype(*data)>;
        prune(device, keys, Prune<T>{data, budgets, static_cast<T*>(kept.data())},
              scratch.take(prune_scratch_bytes(device, keys)));
      });
    });
  });
  return {kept};
}

Dtypes dtype_of_first(DataType first, DataType) { return {first}; }

}  // namespace
}  // namespace pco::capacity

using namespace pco::capacity;

PD_BUILD_OP(pco_limit_by_capacity)
    .Inputs({"ExpertCount", "Capacity"})
    .Attrs({"n_worker: int64_t"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(limit_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(limit_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtype_of_first));

PD_BUILD_OP(pco_prune_gate_by_capacity)
    .Inputs({"GateIdx", "ExpertCount"})
    .Attrs({"n_expert: int64_t", "n_worker: int64_t", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(prune_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(prune_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtype_of_first));
