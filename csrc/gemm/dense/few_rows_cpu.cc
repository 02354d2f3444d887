// A plain product of a few rows on the CPU, as in decoding. Reading the weights is all that counts,
// so they are read once, as they are stored. BLAS would need 16-bit ones converted first.
#include <algorithm>

#include "cpu/threads.h"
#include "gemm/kernels.h"

namespace pco::gemm::dense {
namespace {

// The rows of `b` that are read side by side. Their terms are summed before they join the running
// sum, which also keeps its rounding error small. They lie far apart, so that each begins a long
// stream: neighbours would share pages, which defeats the CPU's prefetcher and can halve the speed.
constexpr int kStep = 8;
constexpr int kColumnsTogether = 64;  // Threads share the columns in whole cache lines.

// The terms are `span` rows apart.
template <int kTerms, typename T, typename B, typename Sum>
PCO_CPU_CLONES void add_terms(const T* a, const B* b, int64_t span, int64_t ldb, int n,
                              Sum* __restrict sums) {
  const int64_t pitch = span * ldb;
  Sum factors[kTerms];
  for (int k = 0; k < kTerms; ++k) factors[k] = static_cast<Sum>(a[k * span]);
  for (int i = 0; i < n; ++i) {
    Sum sum = 0;
#pragma GCC unroll 8
    for (int k = 0; k < kTerms; ++k) sum += factors[k] * static_cast<Sum>(b[k * pitch + i]);
    sums[i] += sum;
  }
}

template <typename T, typename B>
void multiply(const Product& product, const CpuTask& task) {
  const int64_t k = product.k, n = product.n, span = k / kStep;
  const Rows rows = task.rows;
  const auto multiply_columns = [&](int64_t first_group, int64_t end_group) {
    const int64_t left = first_group * kColumnsTogether;
    const int count = min(end_group * kColumnsTogether, n) - left;
    const T* a = product.a_data<T>() + rows.first * k;
    const B* b = product.b[task.part].elements().of<B>(task.expert) + left;
    auto* sums = static_cast<Accumulator<T>*>(task.sums) + left;
    for (int row = 0; row < rows.count; ++row) std::fill_n(sums + row * n, count, 0);
    const auto add_rows = [&](auto add, int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) {
        for (int row = 0; row < rows.count; ++row)
          add(a + row * k + i, b + i * n, span, n, count, sums + row * n);
      }
    };
    add_rows(add_terms<kStep, T, B, Accumulator<T>>, 0, span);
    add_rows(add_terms<1, T, B, Accumulator<T>>, span * kStep, k);
  };
  cpu::parallel_for(ceil_div(n, kColumnsTogether), k * kColumnsTogether * sizeof(B),
                    multiply_columns);
}

}  // namespace

void multiply_few_rows(Cpu, const Product& product, const CpuTask& task) {
  visit_float(product.b_type(), [&](auto element) {
    using B = decltype(element);
    if constexpr (sizeof(B) < sizeof(float)) {
      if (product.type == FloatType::kFloat32) return multiply<float, B>(product, task);
    }
    multiply<B, B>(product, task);
  });
}

}  // namespace pco::gemm::dense
