#include "binding/register.h"
#include "moe/capacity/limit.h"
#include "moe/checks.h"

namespace pco::moe {
namespace {

constexpr Op kLimit("limit_by_capacity");

Shapes limit_shapes(const Shape& counts, const Shape& capacity, int64_t n_worker) {
  if (capacity.size() != 1) kLimit.fail("capacity must have shape [n_expert], but has ", capacity);
  check_expert_count(kLimit, counts, n_worker, capacity[0]);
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
    if (granted.numel() > 0) limit(device, work);
  });
  return {granted};
}

Dtypes limit_dtypes(DataType counts, DataType) { return {counts}; }

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;

PD_BUILD_OP(pco_limit_by_capacity)
    .Inputs({"ExpertCount", "Capacity"})
    .Attrs({"n_worker: int64_t"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kLimit, limit_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(limit_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(limit_dtypes));
