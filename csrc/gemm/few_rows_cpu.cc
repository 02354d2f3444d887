// A plain product of a few rows on the CPU, as in decoding. Reading the weights is all that counts,
// so they are read once, as they are stored. BLAS would need 16-bit ones converted first.
#include <algorithm>

#include "cpu/threads.h"
#include "gemm/product.h"

namespace pco::gemm {
namespace {

// The rows of `b` that are read side by side. Their terms are summed before they join the running
// sum, which also keeps its rounding error small.
constexpr int kStep = 8;
constexpr int kColumnsTogether = 64;  // Threads share the columns in whole cache lines.

template <int kDepth, typename T, typename Sum>
PCO_CPU_CLONES void add_terms(const T* a, const T* b, int64_t pitch, int n, Sum* __restrict sums) {
  Sum factors[kDepth];
  for (int k = 0; k < kDepth; ++k) factors[k] = static_cast<Sum>(a[k]);
  for (int i = 0; i < n; ++i) {
    Sum sum = 0;
#pragma GCC unroll 8
    for (int k = 0; k < kDepth; ++k) sum += factors[k] * static_cast<Sum>(b[k * pitch + i]);
    sums[i] += sum;
  }
}

}  // namespace

void multiply_few_rows(Cpu, const Product& product, int expert, Rows rows, int part, void* result) {
  visit_float(product.type, [&](auto element) {
    using T = decltype(element);
    const int64_t depth = product.depth, width = product.width();
    const auto multiply_columns = [&](int64_t first_group, int64_t end_group) {
      const int64_t left = first_group * kColumnsTogether;
      const int n = min(end_group * kColumnsTogether, width) - left;
      const T* a = static_cast<const T*>(product.a) + rows.first * depth;
      const T* b = product.b[part].of<T>(expert) + left;
      auto* sums = static_cast<Accumulator<T>*>(result) + left;
      for (int row = 0; row < rows.count; ++row) std::fill_n(sums + row * width, n, 0);
      for (int64_t k = 0; k < depth;) {
        const bool is_whole = k + kStep <= depth;
        for (int row = 0; row < rows.count; ++row) {
          const auto add =
              is_whole ? add_terms<kStep, T, Accumulator<T>> : add_terms<1, T, Accumulator<T>>;
          add(a + row * depth + k, b + k * width, width, n, sums + row * width);
        }
        k += is_whole ? kStep : 1;
      }
    };
    cpu::parallel_for(ceil_div(width, kColumnsTogether), depth * kColumnsTogether * sizeof(T),
                      multiply_columns);
  });
}

}  // namespace pco::gemm
