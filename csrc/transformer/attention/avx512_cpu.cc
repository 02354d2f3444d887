#ifdef __x86_64__
#include <algorithm>
#include <new>

#include "cpu/vectors_avx512.h"
#include "transformer/attention/kernels.h"
#include "transformer/rows_cpu.h"

PCO_BEGIN_TARGET(PCO_AVX512)
#include "transformer/attention/few_rows_cpu.h"
#include "transformer/attention/many_rows_cpu.h"

void pco::transformer::attend_avx512(const Attention& work, const Splits& splits, const Task& task,
                                     int n_head, void* scratch) {
  if (work.n_row() > kFewRows)
    return attend_many_rows<cpu::Avx512>(work, splits, task, n_head, scratch);
  attend_few_rows<cpu::Avx512>(work, splits, task, n_head, scratch);
}
PCO_END_TARGET
#endif
