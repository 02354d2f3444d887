// The grid goes through the vectors of each choice in turn, and a token's k reads meet in the
// cache. Short-lived threads keep the writes in order: with a block for each token, the same copy
// takes up to 17% longer on an H100.
#include "routing/unused_rows.cuh"

namespace pco::routing {
namespace {

constexpr int kThreads = 256;
constexpr int kVectors = 2;

// Rows of an odd width get vectors that are aligned where they go. Shifting the loads costs less
// than shifting the stores, though they must then wait for the row.
template <typename T, bool kWhole, bool kOddWidth>
__global__ void __launch_bounds__(kThreads)
    copy_to_rows_kernel(Spread work, int64_t n_zeroing, Divisor row_vectors, Divisor k) {
  gpu::begin_kernel();
  const int64_t block = blockIdx.x - n_zeroing;
  if (block < 0) return zero_unused_rows<T, kWhole>(work, n_zeroing);
  const int64_t size = work.n_token * work.hidden, n_choice = work.n_token * work.k;
  int64_t choices[kVectors], columns[kVectors], rows[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t own = (block * kVectors + v) * kThreads + threadIdx.x;
    choices[v] = row_vectors.divide(own);
    columns[v] = (own - choices[v] * row_vectors.value()) * gpu::Vector<T>::kSize;
    rows[v] = choices[v] < n_choice ? work.rows[choices[v]] : -1;
  }
  const auto row_start = [&](int v) {
    return static_cast<T*>(work.by_row) + (work.is_row(rows[v]) ? rows[v] : 0) * work.hidden;
  };
  if constexpr (kOddWidth) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) columns[v] -= gpu::lead_of(row_start(v));
  }
  gpu::Vector<T> vectors[kVectors];
  gpu::load<kWhole>(vectors, static_cast<const T*>(work.tokens), size, [&](int v) {
    return choices[v] < n_choice ? k.divide(choices[v]) * work.hidden + columns[v] : size;
  });
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t past = work.is_row(rows[v]) ? work.hidden - columns[v] : 0;
    gpu::store<kWhole>(row_start(v) + columns[v], vectors[v], past,
                       kOddWidth ? -lesser<int64_t>(columns[v], 0) : 0);
  }
}

}  // namespace

void copy_to_rows(Gpu device, const Spread& work) {
  if (work.n_row == 0 || work.hidden == 0) return;
  visit_float(work.type, [&](auto element) {
    using T = Unsigned<sizeof(element)>;
    const Divisor row_vectors(gpu::vectors_under_rows(static_cast<T*>(work.by_row), work.hidden));
    const int64_t n_vector = work.n_token * work.k * row_vectors.value();
    const int64_t n_zeroing = zeroing_blocks(work, kThreads);
    const bool whole = gpu::is_whole(static_cast<const T*>(work.tokens), work.hidden);
    const auto kernel = whole ? copy_to_rows_kernel<T, true, false>
                        : work.hidden % gpu::Vector<T>::kSize
                            ? copy_to_rows_kernel<T, false, true>
                            : copy_to_rows_kernel<T, false, false>;
    gpu::launch(device, {n_zeroing + ceil_div(n_vector, kThreads * kVectors), kThreads}, kernel,
                work, n_zeroing, row_vectors, Divisor(greater(work.k, 1)));
  });
}

}  // namespace pco::routing
