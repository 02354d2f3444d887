// Calls `step(i)` for each i below `count`, for light element-wise work. An op instantiates it for
// its functors in both of its kernel files, with cpu/for_each.h and gpu/for_each.cuh.
#pragma once

#include "core/base.h"

namespace pco {

// The widest unit that a step can copy.
struct alignas(16) Bytes16 {
  uint32_t words[4];
};

template <typename Step>
void for_each(Cpu, int64_t count, const Step& step);
template <typename Step>
void for_each(Gpu, int64_t count, const Step& step);

}  // namespace pco
