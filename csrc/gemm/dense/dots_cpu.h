// A few float32 rows times a matrix that is stored [N, K], for any instruction set of
// cpu/vectors.h. Reading the matrix is all that counts, so it is read once, as it is stored.
#pragma once

#include "gemm/kernels.h"

namespace pco::gemm::dense {

// For the rows of `b` from `first` to `end`.
using DotsKernel = void(const Product&, const CpuTask&, int first, int end);
DotsKernel dots_avx2, dots_avx512;

namespace {

// The rows of `b` that are read side by side. They lie far apart, so that each begins a long stream
// for the CPU's prefetcher.
constexpr int kStreams = 4;

// Each result is one vector of running sums, whatever the tile, and then the last few terms.
template <typename Isa, int kRows, typename B>
void dot_tile(const float* a, const B* const (&b)[kStreams], int64_t k, float (&results)[8]) {
  typename Isa::Vector sums[8] = {};
  const int64_t whole = k - k % Isa::kLanes;
#pragma GCC unroll 2
  for (int64_t i = 0; i < whole; i += Isa::kLanes) {
#pragma GCC unroll 8
    for (int s = 0; s < kRows * kStreams; ++s) {
      const int row = s / kStreams, stream = s % kStreams;
      sums[s] = Isa::fma(Isa::load(a + row * k + i), Isa::load(b[stream] + i), sums[s]);
    }
  }
  Isa::sum_each(sums, results);
  for (int s = 0; whole < k && s < kRows * kStreams; ++s) {
    double rest = 0;  // Its products are exact, so it does not matter which the compiler fuses.
    for (int64_t i = whole; i < k; ++i) {
      rest += double{a[s / kStreams * k + i]} * static_cast<float>(b[s % kStreams][i]);
    }
    results[s] += rest;
  }
}

template <typename Isa, typename B>
void dots_of(const Product& product, const CpuTask& task, int first, int end) {
  const int64_t k = product.k, n = product.n;
  const float* a = product.a_data<float>() + (task.rows.first + task.part * product.m) * k;
  const B* matrix = product.b[task.part].elements().of<B>(task.expert);
  const int span = ceil_div(end - first, kStreams);
  for (int column = first; column < first + span; ++column) {
    const auto column_of = [&](int stream) { return min(column + stream * span, end - 1); };
    const B* b[kStreams];
    for (int stream = 0; stream < kStreams; ++stream) b[stream] = matrix + column_of(stream) * k;
    for (int row = 0; row < task.rows.count; row += 2) {
      const int n_row = min(task.rows.count - row, 2);
      float results[8];
      (n_row == 2 ? dot_tile<Isa, 2, B> : dot_tile<Isa, 1, B>)(a + row * k, b, k, results);
      for (int s = 0; s < n_row * kStreams; ++s) {
        static_cast<float*>(task.sums)[(row + s / kStreams) * n + column_of(s % kStreams)] =
            results[s];
      }
    }
  }
}

template <typename Isa>
void dots(const Product& product, const CpuTask& task, int first, int end) {
  const FloatType type = product.b_type();
  const auto kernel = type == FloatType::kFloat32    ? dots_of<Isa, float>
                      : type == FloatType::kBFloat16 ? dots_of<Isa, BFloat16>
                                                     : dots_of<Isa, Float16>;
  kernel(product, task, first, end);
}

}  // namespace
}  // namespace pco::gemm::dense
