// Memory bandwidth is the limit of all three kernels. In the two with weights, a block takes a
// token. Its threads keep the token's vectors in registers while they go through its k rows, so
// each byte moves once.
#include "gpu/vector_access.cuh"
#include "gpu/warp.cuh"
#include "moe/permute/permute.h"
#include "moe/routing/top_k.h"

namespace pco::moe {
namespace {

using gpu::kWarp;
using gpu::Vector;

// Tuned on an H100.
constexpr int kMaxThreads = 128;
constexpr int kCopyThreads = 256;
constexpr int kVectors = 2;
// Latency is the limit of a sum with up to k times this many results.
constexpr int kFewElements = 8192;
// Caps the registers. Without it, occupancy is too low to hide the memory's latency.
constexpr int kMinBlocks = 7;

// The columns that a block takes in one step, and this thread's vectors among them.
template <typename T>
struct ColumnTile {
  int64_t start, hidden;

  __device__ bool is_valid() const { return start < hidden; }
  __device__ void advance() { start += kVectors * blockDim.x * Vector<T>::kSize; }
  __device__ int64_t column(int v) const {
    return start + (v * blockDim.x + threadIdx.x) * Vector<T>::kSize;
  }

  // Loads them from each of the rows. Past a row's end, or for row -1, they are zeros.
  template <int kRows>
  __device__ void load(Vector<T> (&vectors)[kRows * kVectors], const void* matrix,
                       const int64_t (&rows)[kRows]) const {
    gpu::load<false>(vectors, [&](int i) {
      const int64_t row = rows[i / kVectors], own = column(i % kVectors);
      return gpu::Span<T>{static_cast<const T*>(matrix) + row * hidden + own,
                          row < 0 ? 0 : hidden - own};
    });
  }

  __device__ void store(void* matrix, int64_t row, const Vector<T> (&vectors)[kVectors]) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      gpu::store<false>(static_cast<T*>(matrix) + row * hidden + column(v), vectors[v],
                        hidden - column(v));
    }
  }
};

// A token's choices, one in each lane of every warp.
template <typename Sum>
class Choices {
 public:
  __device__ Choices(const Permutation& work, int64_t token) {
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
template <typename T>
__global__ void PCO_LAUNCH_BOUNDS(kMaxThreads, kMinBlocks) unpermute_kernel(Unpermute work) {
  gpu::wait_for_previous_kernel();
  using Sum = Accumulator<T>;
  constexpr int kWidth = Vector<T>::kSize;
  const Choices<Sum> choices(work, blockIdx.x);
  for (ColumnTile<T> tile{0, work.hidden}; tile.is_valid(); tile.advance()) {
    Sum sums[kVectors][kWidth] = {};
    for (int j = 0; j < work.k; j += 2) {
      const int64_t rows[2] = {choices.row(j), choices.row(j + 1)};
      Vector<T> terms[2 * kVectors];
      tile.load(terms, work.by_row, rows);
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
    tile.store(work.tokens, blockIdx.x, out);
  }
}

// For few tokens, where latency is the limit. A thread takes one element, with many rows in flight.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    unpermute_few_kernel(Unpermute work, Divisor token_blocks) {
  constexpr int kAtOnce = 8;
  gpu::wait_for_previous_kernel();
  using Sum = Accumulator<T>;
  const int token = token_blocks.divide_small(blockIdx.x), hidden = work.hidden;
  const int column = (blockIdx.x - token * int(token_blocks.value())) * kMaxThreads + threadIdx.x;
  const T* from = static_cast<const T*>(work.by_row) + min(column, hidden - 1);
  const Choices<Sum> choices(work, token);
  Sum sum = 0;
#pragma unroll 1
  for (int j = 0; j < work.k; j += kAtOnce) {
    T terms[kAtOnce];
    Sum weights[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int64_t row = choices.row(j + n);
      const Sum given = choices.weight(j + n);
      terms[n] = row < 0 ? T{} : from[row * hidden], weights[n] = row < 0 ? 0 : given;
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) sum += weights[n] * static_cast<Sum>(terms[n]);
  }
  if (column < hidden) static_cast<T*>(work.tokens)[token * hidden + column] = static_cast<T>(sum);
}

template <typename T>
__device__ inline void scale_token(const Permute& work, int64_t token) {
  using Sum = Accumulator<T>;
  constexpr int kWidth = Vector<T>::kSize;
  __shared__ Sum warp_dots[kMaxThreads / kWarp][kMaxChoices];
  const Choices<Sum> choices(work, token);
  Sum own_dot = 0;  // This warp's part of the dot product of choice `lane`.
  for (ColumnTile<T> tile{0, work.hidden}; tile.is_valid(); tile.advance()) {
    Vector<T> own[kVectors];
    tile.load(own, work.tokens, {token});
    for (int j = 0; j < work.k; j += 2) {
      const int64_t rows[2] = {choices.row(j), choices.row(j + 1)};
      Vector<T> expert_outputs[2 * kVectors];
      tile.load(expert_outputs, work.expert_outputs, rows);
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
            dot += element * static_cast<Sum>(expert_outputs[n * kVectors + v].get(i));
          }
          scaled[v] = gpu::round_to<T>(products);
        }
        tile.store(work.by_row, rows[n], scaled);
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

// The first blocks of a permute kernel zero the unused rows, while the others copy. A lane checks a
// row, and its warp zeroes it. If there are few rows, each gets a warp.
int64_t zeroing_blocks(const Permute& work, int threads) {
  constexpr int64_t kWarpsToFillGpu = 4096;
  const int64_t warps = max(ceil_div(work.n_row, kWarp), min(work.n_row, kWarpsToFillGpu));
  return ceil_div(warps * kWarp, threads);
}

// Unused rows cluster at the end of each expert's rows, so adjacent rows go to different warps.
template <typename T, bool kAligned>
__device__ inline void zero_unused_rows(const Permute& work, int64_t n_block) {
  constexpr int kWidth = Vector<T>::kSize;
  const int64_t n_warp = n_block * (blockDim.x / kWarp);
  const int64_t own = gpu::warp_in_grid() + gpu::lane() * n_warp;
  uint32_t unused = gpu::ballot(own < work.n_row && !work.is_used(own));
  for (; unused != 0; unused &= unused - 1) {
    T* row = static_cast<T*>(work.by_row) +
             (gpu::warp_in_grid() + (__ffs(unused) - 1) * n_warp) * work.hidden;
    for (int64_t column = gpu::lane() * kWidth; column < work.hidden; column += kWarp * kWidth) {
      gpu::store<kAligned>(row + column, {}, work.hidden - column);
    }
  }
}

template <typename T>
__global__ void PCO_LAUNCH_BOUNDS(kMaxThreads, kMinBlocks)
    permute_scaled_kernel(Permute work, int64_t n_zeroing) {
  gpu::wait_for_previous_kernel();
  if (blockIdx.x < n_zeroing) return zero_unused_rows<T, false>(work, n_zeroing);
  scale_token<T>(work, blockIdx.x - n_zeroing);
}

// Without weights, the grid goes through the vectors of each choice in turn, and a token's k reads
// meet in the cache. Short-lived threads keep the writes in address order: with a block for each
// token, the same copy takes up to 17% longer on an H100.
//
// If the rows are not aligned, a thread takes elements `row_vectors` apart in place of a vector, so
// that the warp's accesses are still coalesced.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kCopyThreads)
    permute_kernel(Permute work, int64_t n_zeroing, Divisor row_vectors, Divisor k) {
  gpu::wait_for_previous_kernel();
  using Unit = std::conditional_t<kAligned, uint4, T>;
  constexpr int kUnits = gpu::kVectorBytes / sizeof(Unit);
  const int64_t block = blockIdx.x - n_zeroing, n_choice = work.n_token * work.k;
  if (block < 0) return zero_unused_rows<T, kAligned>(work, n_zeroing);
  const int64_t row_units = kAligned ? row_vectors.value() : work.hidden;
  int64_t columns[kVectors], rows[kVectors];
  Unit units[kVectors][kUnits] = {};
  const auto column = [&](int v, int i) { return columns[v] + i * row_vectors.value(); };
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t own = (block * kVectors + v) * kCopyThreads + threadIdx.x;
    const int64_t choice = row_vectors.divide(own);
    columns[v] = own - choice * row_vectors.value();
    rows[v] = choice < n_choice ? work.rows[choice] : -1;
    const Unit* from = static_cast<const Unit*>(work.tokens) + k.divide(choice) * row_units;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      if (choice < n_choice && column(v, i) < row_units) units[v][i] = from[column(v, i)];
    }
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (!work.is_row(rows[v])) continue;
    Unit* to = static_cast<Unit*>(work.by_row) + rows[v] * row_units;
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      if (column(v, i) < row_units) to[column(v, i)] = units[v][i];
    }
  }
}

// The block that covers a row in the fewest steps, with as few idle warps as it can.
template <typename T>
int threads_for(int64_t hidden) {
  const int64_t warps = max<int64_t>(ceil_div(hidden, kVectors * kWarp * Vector<T>::kSize), 1);
  return ceil_div(warps, ceil_div(warps, kMaxThreads / kWarp)) * kWarp;
}

template <typename T>
void permute_unscaled(Gpu device, const Permute& work) {
  if (work.n_row == 0 || work.hidden == 0) return;
  const Divisor row_vectors(ceil_div(work.hidden, Vector<T>::kSize));
  const int64_t n_vector = work.n_token * work.k * row_vectors.value();
  const int64_t n_zeroing = zeroing_blocks(work, kCopyThreads);
  const bool aligned = gpu::is_vector_aligned(static_cast<const T*>(work.tokens), work.hidden);
  gpu::launch(device, {n_zeroing + ceil_div(n_vector, kCopyThreads * kVectors), kCopyThreads},
              aligned ? permute_kernel<T, true> : permute_kernel<T, false>, work, n_zeroing,
              row_vectors, Divisor(max(work.k, 1)));
}

}  // namespace

void unpermute(Gpu device, const Unpermute& work) {
  if (work.n_token == 0) return;
  visit_float(work.type, [&](auto element) {
    using T = decltype(element);
    if (work.hidden > 0 && work.n_token * work.hidden <= kFewElements * work.k) {
      const Divisor token_blocks(ceil_div(work.hidden, kMaxThreads));
      return gpu::launch(device, {work.n_token * token_blocks.value(), kMaxThreads},
                         unpermute_few_kernel<T>, work, token_blocks);
    }
    gpu::launch(device, {work.n_token, threads_for<T>(work.hidden)}, unpermute_kernel<T>, work);
  });
}

void permute(Gpu device, const Permute& work) {
  if (work.n_token == 0 && work.n_row == 0) return;
  visit_float(work.type, [&](auto element) {
    using T = decltype(element);
    if (!work.weights.data) return permute_unscaled<Unsigned<sizeof(T)>>(device, work);
    const int threads = threads_for<T>(work.hidden);
    const int64_t n_zeroing = zeroing_blocks(work, threads);
    gpu::launch(device, {n_zeroing + work.n_token, threads}, permute_scaled_kernel<T>, work,
                n_zeroing);
  });
}

}  // namespace pco::moe
