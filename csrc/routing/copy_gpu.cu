// The grid goes through the vectors of each choice in turn, and a token's k reads meet in the
// cache. Short-lived threads keep the writes in order: with a block for each token, the same copy
// takes up to 17% longer on an H100. The same threads go through the rows, to zero the unused.
#include "common/vector_access.cuh"
#include "routing/move.h"

namespace pco::routing {
namespace {

constexpr int kThreads = 256;
constexpr int kVectors = 2;

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kThreads)
    copy_to_rows_kernel(Spread work, Divisor row_vectors, Divisor k) {
  gpu::begin_kernel();
  const int64_t size = work.n_token * work.hidden, n_choice = work.n_token * work.k;
  int64_t numbers[kVectors], columns[kVectors], rows[kVectors], sources[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t own = (int64_t{blockIdx.x} * kVectors + v) * kThreads + threadIdx.x;
    numbers[v] = row_vectors.divide(own);
    columns[v] = (own - numbers[v] * row_vectors.value()) * gpu::Vector<T>::kSize;
    rows[v] = numbers[v] < n_choice ? work.rows[numbers[v]] : -1;
    sources[v] = numbers[v] < work.n_row ? work.sources[numbers[v]] : -1;
  }
  gpu::Vector<T> vectors[kVectors];
  gpu::load<kWhole>(vectors, static_cast<const T*>(work.tokens), size, [&](int v) {
    return numbers[v] < n_choice ? k.divide(numbers[v]) * work.hidden + columns[v] : size;
  });
  int64_t named[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) named[v] = work.named_by(sources[v]);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    T* to = static_cast<T*>(work.by_row) + columns[v];
    const int64_t left = work.hidden - columns[v];
    const bool has_row = work.is_row(rows[v]);
    gpu::store<kWhole>(to + (has_row ? rows[v] : 0) * work.hidden, vectors[v], has_row ? left : 0);
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const bool is_unused = numbers[v] < work.n_row && named[v] != numbers[v];
    gpu::store<kWhole>(static_cast<T*>(work.by_row) + numbers[v] * work.hidden + columns[v], {},
                       is_unused ? work.hidden - columns[v] : 0);
  }
}

}  // namespace

void copy_to_rows(Gpu device, const Spread& work) {
  if (work.n_row == 0 || work.hidden == 0) return;
  visit_float(work.type, [&](auto element) {
    using T = Unsigned<sizeof(element)>;
    const Divisor row_vectors(ceil_div(work.hidden, gpu::Vector<T>::kSize));
    const int64_t n_vector = greater(work.n_token * work.k, work.n_row) * row_vectors.value();
    const bool whole = gpu::is_whole(static_cast<const T*>(work.tokens), work.hidden);
    gpu::launch(device, {ceil_div(n_vector, kThreads * kVectors), kThreads},
                whole ? copy_to_rows_kernel<T, true> : copy_to_rows_kernel<T, false>, work,
                row_vectors, Divisor(greater(work.k, 1)));
  });
}

}  // namespace pco::routing
