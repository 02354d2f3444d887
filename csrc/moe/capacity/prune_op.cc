#include "binding/register.h"
#include "moe/capacity/prune.h"
#include "moe/checks.h"

namespace pco::moe {
namespace {

constexpr Op kPrune("prune_gate_by_capacity");

Shapes prune_shapes(const Shape& ids, const Shape& counts, int64_t n_expert, int64_t n_worker,
                    bool) {
  kPrune.check_rank("gate_idx", ids);
  if (n_expert < 0) kPrune.fail("n_expert must be at least 0, but is ", n_expert);
  check_expert_count(kPrune, counts, n_worker, n_expert);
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
    const int64_t bad =
        kPrune.find_invalid(device, validate, ids.place(), [&](FirstInvalid invalid) {
          const Keys keys{ids.numel(), counts.numel(), invalid};
          Scratch scratch(ids.place());
          kPrune.integers(ids_argument).visit([&](auto* data) {
            using T = std::decay_t<decltype(*data)>;
            prune(device, keys, Prune<T>{data, budgets, static_cast<T*>(kept.data())},
                  scratch.take(scratch_bytes(device, keys)));
          });
        });
    if (bad >= 0) fail_on_id(kPrune, device, ids_argument, bad, counts.numel());
  });
  return {kept};
}

Dtypes prune_dtypes(DataType ids, DataType) { return {ids}; }

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;

PD_BUILD_OP(pco_prune_gate_by_capacity)
    .Inputs({"GateIdx", "ExpertCount"})
    .Attrs({"n_expert: int64_t", "n_worker: int64_t", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kPrune, prune_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(prune_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(prune_dtypes));
