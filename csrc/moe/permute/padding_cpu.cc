#include "cpu/for_each.h"
#include "moe/permute/padding.h"

template void pco::for_each(Cpu, int64_t, const moe::ListOwnRows&);
