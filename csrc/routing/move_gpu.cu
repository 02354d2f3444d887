// A block takes a token. Its threads hold the token's vectors in registers while they go through
// its k rows, so each byte moves once, and memory bandwidth is the limit.
//
// `kWhole` kernels serve rows of whole, aligned vectors, and the others any row.
#include "common/vector_access.cuh"
#include "common/warp.cuh"
#include "routing/move.h"
#include "routing/top_k.h"
#include "routing/unused_rows.cuh"

namespace pco::routing {
namespace {

using gpu::kWarp;
using gpu::Vector;

// The fastest on an H100.
constexpr int kMostThreads = 128;
constexpr int kVectors = 2;
// For a multiprocessor. Left alone, the kernels for any row take so many registers that too few
// loads are in flight.
template <bool kWhole>
constexpr int kLeastBlocks = kWhole ? 8 : 7;

// This thread's vectors in one stretch of any row.
template <typename T, bool kWhole>
struct Stretch {
  static constexpr int kWidth = Vector<T>::kSize;
  int64_t start, hidden;

  __device__ bool is_left() const { return start < hidden; }
  __device__ void advance() { start += kVectors * blockDim.x * kWidth; }
  __device__ int64_t column(int v) const { return start + (v * blockDim.x + threadIdx.x) * kWidth; }

  // Of each row in turn. Past a row's end, or for row -1, they are zeros.
  template <int kRows>
  __device__ void load(Vector<T> (&vectors)[kRows * kVectors], const void* matrix, int64_t n_row,
                       const int64_t (&rows)[kRows]) const {
    const int64_t size = n_row * hidden;
    gpu::load<kWhole>(vectors, static_cast<const T*>(matrix), size, [&](int i) {
      const int64_t row = rows[i / kVectors], own = column(i % kVectors);
      return row >= 0 && own < hidden ? row * hidden + own : size;
    });
#pragma unroll
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int64_t left = hidden - column(i % kVectors);
      if (!kWhole && left > 0 && left < kWidth) vectors[i].take({}, left);
    }
  }

  __device__ void store(void* matrix, int64_t row, const Vector<T> (&vectors)[kVectors]) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      gpu::store<kWhole>(static_cast<T*>(matrix) + row * hidden + column(v), vectors[v],
                         hidden - column(v));
    }
  }
};

// A token's choices, one in each lane of every warp.
template <typename Sum>
class Choices {
 public:
  __device__ Choices(const Movement& work, int64_t token) {
    if (gpu::lane() >= work.k) return;
    row_ = work.row(token * work.k + gpu::lane());
    weight_ = work.weight<Sum>(token * work.k + gpu::lane());
  }

  __device__ int64_t row(int j) const { return gpu::shuffle(row_, j); }
  __device__ Sum weight(int j) const { return gpu::shuffle(weight_, j); }

 private:
  int64_t row_ = -1;
  Sum weight_ = 0;
};

// Two choices at a time, to have both their rows in flight.
template <typename T, bool kWhole>
__global__ void PCO_LAUNCH_BOUNDS(kMostThreads, kLeastBlocks<kWhole>) collect_kernel(Collect work) {
  gpu::begin_kernel();
  using Sum = Accumulator<T>;
  constexpr int kWidth = Vector<T>::kSize;
  const Choices<Sum> choices(work, blockIdx.x);
  for (Stretch<T, kWhole> stretch{0, work.hidden}; stretch.is_left(); stretch.advance()) {
    Sum sums[kVectors][kWidth] = {};
    for (int j = 0; j < work.k; j += 2) {
      const int64_t rows[2] = {choices.row(j), choices.row(j + 1)};
      Vector<T> terms[2 * kVectors];
      stretch.load(terms, work.by_row, work.n_row, rows);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const Sum given = choices.weight(j + n), weight = rows[n] < 0 ? 0 : given;
#pragma unroll
        for (int i = 0; i < kVectors * kWidth; ++i) {
          sums[i / kWidth][i % kWidth] +=
              weight * static_cast<Sum>(terms[n * kVectors + i / kWidth].get(i % kWidth));
        }
      }
    }
    Vector<T> out[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) out[v] = gpu::round_to<T>(sums[v]);
    stretch.store(work.tokens, blockIdx.x, out);
  }
}

template <typename T, bool kWhole>
__device__ inline void scale_token(const Spread& work, int64_t token) {
  using Sum = Accumulator<T>;
  constexpr int kWidth = Vector<T>::kSize;
  __shared__ Sum warp_dots[kMostThreads / kWarp][kMostChoices];
  const Choices<Sum> choices(work, token);
  Sum own_dot = 0;  // This warp's part of the dot product of choice `lane`.
  for (Stretch<T, kWhole> stretch{0, work.hidden}; stretch.is_left(); stretch.advance()) {
    Vector<T> own[kVectors];
    stretch.load(own, work.tokens, work.n_token, {token});
    for (int j = 0; j < work.k; j += 2) {
      const int64_t rows[2] = {choices.row(j), choices.row(j + 1)};
      Vector<T> partners[2 * kVectors];
      stretch.load(partners, work.partners, work.n_row, rows);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const Sum weight = choices.weight(j + n);
        if (rows[n] < 0) continue;
        Vector<T> scaled[kVectors];
        Sum dot = 0;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          Sum products[kWidth];
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            const Sum element = static_cast<Sum>(own[v].get(i));
            products[i] = weight * element;
            dot += element * static_cast<Sum>(partners[n * kVectors + v].get(i));
          }
          scaled[v] = gpu::round_to<T>(products);
        }
        stretch.store(work.by_row, rows[n], scaled);
        dot = gpu::warp_sum(dot);
        if (gpu::lane() == j + n) own_dot += dot;
      }
    }
  }
  warp_dots[gpu::warp_in_block()][gpu::lane()] = own_dot;
  __syncthreads();
  if (threadIdx.x >= work.k) return;
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) own_dot += warp_dots[warp][threadIdx.x];
  work.dots.set(token * work.k + threadIdx.x, own_dot);
}

template <typename T, bool kWhole>
__global__ void PCO_LAUNCH_BOUNDS(kMostThreads, kLeastBlocks<kWhole>)
    spread_kernel(Spread work, int64_t n_zeroing) {
  gpu::begin_kernel();
  if (blockIdx.x < n_zeroing) return zero_unused_rows<T, kWhole>(work, n_zeroing);
  scale_token<T, kWhole>(work, blockIdx.x - n_zeroing);
}

// Calls `function(element, whole, threads)` for a row's type, alignment and length.
template <typename Function>
void visit_rows(const Movement& work, const void* a, const void* b, Function function) {
  visit_float(work.type, [&](auto element) {
    using T = decltype(element);
    const bool whole =
        gpu::is_whole(static_cast<const T*>(a), work.hidden) && gpu::misalignment(b) == 0;
    // The fewest stretches, shared out evenly.
    const int64_t warps =
        greater<int64_t>(ceil_div(work.hidden, kVectors * kWarp * Vector<T>::kSize), 1);
    const int threads = ceil_div(warps, ceil_div(warps, kMostThreads / kWarp)) * kWarp;
    visit_bool(whole, [&](auto is_whole) { function(element, is_whole, threads); });
  });
}

}  // namespace

void collect(Gpu device, const Collect& work) {
  if (work.n_token == 0) return;
  visit_rows(work, work.by_row, nullptr, [&](auto element, auto whole, int threads) {
    gpu::launch(device, {work.n_token, threads},
                collect_kernel<decltype(element), decltype(whole)::value>, work);
  });
}

void spread(Gpu device, const Spread& work) {
  if (!work.weights.data) return copy_to_rows(device, work);
  if (work.n_token == 0 && work.n_row == 0) return;
  visit_rows(work, work.tokens, work.partners, [&](auto element, auto whole, int threads) {
    const int64_t n_zeroing = zeroing_blocks(work, threads);
    gpu::launch(device, {n_zeroing + work.n_token, threads},
                spread_kernel<decltype(element), decltype(whole)::value>, work, n_zeroing);
  });
}

}  // namespace pco::routing
