// An op for test_cuda.py. It has a portable kernel and one for Hopper, and says which has run.
#pragma once

#include "core/base.h"

namespace pco::probe {

// `out` gets the architecture of the kernel's code, and whether the kernel is launched early.
inline void probe(Cpu, int64_t* out) { out[0] = out[1] = 0; }
void probe(Gpu, int64_t* out);
void probe_sm90(Gpu, int64_t* out);

}  // namespace pco::probe
