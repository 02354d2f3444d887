// limit_by_capacity. Workers are served in index order, and negative numbers count as 0.
#pragma once

#include "core/numbers.h"

namespace pco::moe {

// granted[w, e] is as much of requests[w, e] as earlier workers have left of capacity[e].
struct Limit {
  Integers requests;
  Integers capacity;
  int64_t n_worker;  // Neither size is 0.
  int64_t n_expert;
  void* granted;  // Of the type of `requests`.
};

void limit(Cpu, const Limit&);
void limit(Gpu, const Limit&);

}  // namespace pco::moe
