// A plain product of a few rows on the CPU, as in decoding. Reading the weights is all that counts,
// so they are read once, as they are stored. BLAS would need 16-bit ones converted first.
#include <algorithm>

#include "cpu/threads.h"
#include "gemm/product.h"

namespace pco::gemm {
namespace {

// The rows of `b` that are read side by side. Their terms are summed before they join the running
// sum, which also keeps its rounding error small. They lie far apart, so that each begins a long
// stream: neighbours would share pages, which defeats the CPU's prefetcher and can halve the speed.
constexpr int kStep = 8;
constexpr int kColumnsTogether = 64;  // Threads share the columns in whole cache lines.

// The terms are `span` rows apart.
template <int kDepth, typename T, typename Sum>
PCO_CPU_CLONES void add_terms(const T* a, const T* b, int64_t span, int64_t width, int n,
                              Sum* __restrict sums) {
  const int64_t pitch = span * width;
  Sum factors[kDepth];
  for (int k = 0; k < kDepth; ++k) factors[k] = static_cast<Sum>(a[k * span]);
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
    const int64_t depth = product.depth, width = product.width(), span = depth / kStep;
    const auto multiply_columns = [&](int64_t first_group, int64_t end_group) {
      const int64_t left = first_group * kColumnsTogether;
      const int n = min(end_group * kColumnsTogether, width) - left;
      const T* a = static_cast<const T*>(product.a) + rows.first * depth;
      const T* b = product.b[part].of<T>(expert) + left;
      auto* sums = static_cast<Accumulator<T>*>(result) + left;
      for (int row = 0; row < rows.count; ++row) std::fill_n(sums + row * width, n, 0);
      const auto add_rows = [&](auto add, int64_t first, int64_t end) {
        for (int64_t k = first; k < end; ++k) {
          for (int row = 0; row < rows.count; ++row)
            add(a + row * depth + k, b + k * width, span, width, n, sums + row * width);
        }
      };
      add_rows(add_terms<kStep, T, Accumulator<T>>, 0, span);
      add_rows(add_terms<1, T, Accumulator<T>>, span * kStep, depth);
    };
    cpu::parallel_for(ceil_div(width, kColumnsTogether), depth * kColumnsTogether * sizeof(T),
                      multiply_columns);
  });
}

}  // namespace pco::gemm
