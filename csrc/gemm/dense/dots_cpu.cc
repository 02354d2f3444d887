// Chooses the instruction set, and shares the rows of the matrix among threads.
#include "gemm/dense/dots_cpu.h"

#include "cpu/threads.h"
#include "cpu/vectors.h"

namespace pco::gemm::dense {

void multiply_dots(Cpu, const Product& product, const CpuTask& task) {
  DotsKernel* kernel = dots<cpu::Baseline>;
#ifdef __x86_64__
  if (const Isa isa = allowed_isa(); isa != Isa::kBaseline) {
    kernel = isa == Isa::kAvx512 ? dots_avx512 : dots_avx2;
  }
#endif
  const int64_t bytes = int64_t{product.k} * size_of(product.b_type()) * task.rows.count;
  cpu::parallel_for(product.n, bytes,
                    [&](int first, int end) { kernel(product, task, first, end); });
}

}  // namespace pco::gemm::dense
