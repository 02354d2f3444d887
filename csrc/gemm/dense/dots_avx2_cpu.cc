#ifdef __x86_64__
#include "cpu/vectors_avx2.h"
#include "gemm/kernels.h"

PCO_BEGIN_TARGET(PCO_AVX2)
#include "gemm/dense/dots_cpu.h"

void pco::gemm::dense::dots_avx2(const Product& product, const CpuTask& task, int first, int end) {
  dots<cpu::Avx2>(product, task, first, end);
}
PCO_END_TARGET
#endif
