// Calls `step(i)` for each i below `count`, for light element-wise work. An op instantiates it for
// its functors in both of its kernel files, with cpu/for_each.h and gpu/for_each.cuh.
#pragma once

#include "core/base.h"

namespace pco {

template <typename Step>
void for_each(Cpu, int64_t count, const Step& step);
template <typename Step>
void for_each(Gpu, int64_t count, const Step& step);

}  // namespace pco
