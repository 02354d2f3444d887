#include "gpu/for_each.cuh"
#include "moe/padding.h"

template void pco::for_each(Gpu, int64_t, const moe::ListOwnRows&);
