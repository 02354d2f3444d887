#include "cpu/for_each.h"
#include "moe/padding.h"

template void pco::for_each(Cpu, int64_t, const moe::ListOwnRows&);
