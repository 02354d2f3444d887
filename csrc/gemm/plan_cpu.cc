#include "core/memory.h"
#include "gemm/plan.h"

namespace pco::gemm {

void plan(Cpu, const Groups& groups, const Plan& plan, FirstInvalid invalid) {
  int64_t n_used = 0;
  for (int expert = 0; expert < groups.n_expert; ++expert) {
    const int64_t count = groups.counts[expert];
    plan.rows[expert] = groups.rows(expert, count, n_used);
    if (plan.rows[expert].count != count) invalid.report(expert);
    n_used += groups.cut(count);
  }
  plan.rows[groups.n_expert] = groups.rest(n_used);
}

void zero_rest(Cpu device, const Plan& plan, void* matrix, int64_t, int64_t row_bytes) {
  const Rows rest = plan.rows[plan.groups.n_expert];
  fill_zero(device, static_cast<char*>(matrix) + rest.first * row_bytes, rest.count * row_bytes);
}

}  // namespace pco::gemm
