#ifdef __x86_64__
#include <algorithm>

#include "cpu/vectors_avx512.h"
#include "transformer/attention/kernels.h"

PCO_BEGIN_TARGET(PCO_AVX512)
#include "transformer/attention/few_rows_cpu.h"
#include "transformer/attention/many_rows_cpu.h"

void pco::transformer::attend_avx512(const Attention& work, const Splits& splits, const Task& task,
                                     float* scratch) {
  (work.n_row() <= kFewRows ? attend_few_rows<cpu::Avx512>
                            : attend_many_rows<cpu::Avx512>)(work, splits, task, scratch);
}
PCO_END_TARGET
#endif
