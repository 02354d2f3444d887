#pragma once

#include "core/for_each.h"
#include "cpu/threads.h"

namespace pco {

template <typename Step>
void for_each(Cpu, int64_t count, const Step& step) {
  cpu::parallel_for(count, 2 * sizeof(int64_t), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) step(i);
  });
}

}  // namespace pco
