#include "gpu/for_each.cuh"
#include "moe/experts/experts.h"

template void pco::for_each(Gpu, int64_t, const moe::RowWeights&);
template void pco::for_each(Gpu, int64_t, const moe::WeightGrads&);
