#ifdef __x86_64__
#include "cpu/vectors_avx512.h"
#include "gemm/kernels.h"

PCO_BEGIN_TARGET(PCO_AVX512)
#include "gemm/dense/dots_cpu.h"

void pco::gemm::dense::dots_avx512(const Product& product, const CpuTask& task, int first,
                                   int end) {
  dots<cpu::Avx512>(product, task, first, end);
}
PCO_END_TARGET
#endif
