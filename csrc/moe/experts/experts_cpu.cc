#include "cpu/for_each.h"
#include "moe/experts/experts.h"

template void pco::for_each(Cpu, int64_t, const moe::RowWeights&);
template void pco::for_each(Cpu, int64_t, const moe::WeightGrads&);
