#include "gpu/for_each.cuh"
#include "moe/permute/padding.h"

template void pco::for_each(Gpu, int64_t, const moe::ListOwnRows&);
