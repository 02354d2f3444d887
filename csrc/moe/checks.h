// Argument checks that several MoE ops share.
#pragma once

#include "binding/op.h"

namespace pco::moe {

// Expert ids are ranked as 32-bit keys.
constexpr int64_t kMaxExperts = INT32_MAX;

// The next two limits bound the memory that a mere integer can ask for, so that a mistyped one does
// not get the process killed. This one is for `n_expert`: a count for each expert is then 128 MiB.
constexpr int64_t kMaxCountedExperts = int64_t{1} << 24;
// For the slots of all experts together. Their table is then 2 GiB.
constexpr int64_t kMaxSlots = int64_t{1} << 28;

inline void check_counted_experts(const Op& op, int64_t n_expert) {
  if (n_expert < 0 || n_expert > kMaxCountedExperts) {
    op.fail("n_expert must be from 0 to ", kMaxCountedExperts, ", but is ", n_expert);
  }
}

// `expert_count` must be [n_worker, n_expert], or that flattened.
inline void check_expert_count(const Op& op, const Shape& counts, int64_t n_worker,
                               int64_t n_expert) {
  if (n_worker < 1) op.fail("n_worker must be at least 1, but is ", n_worker);
  if (n_expert > kMaxExperts / n_worker) {
    op.fail("n_worker * n_expert must be at most ", kMaxExperts, ", but is ", n_worker, " * ",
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

// Raises for element `index` of `ids`, which a kernel has reported.
template <typename Device>
[[noreturn]] void fail_on_id(const Op& op, Device device, const Argument& ids, int64_t index,
                             int64_t n_expert) {
  op.fail(ids.name, " must hold ids from -1 to ", n_expert - 1, ", but element ", index, " is ",
          fetch(device, op.integers(ids), index));
}

}  // namespace pco::moe
