// Calls `step(i)` for each i below `count`, for light work on small arrays. A family instantiates
// it for its steps, once with for_each_cpu.h and once with for_each.cuh.
#pragma once

#include "common/base.h"

namespace pco {

template <typename Step>
void for_each(Cpu, int64_t count, const Step& step);
template <typename Step>
void for_each(Gpu, int64_t count, const Step& step);

}  // namespace pco
