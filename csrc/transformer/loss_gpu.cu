// A block takes a row of logits. It reads them once for their sum, and keeps as many as fit in
// shared memory. It then writes the gradient from the row's end, so that it finds the others in the
// L2 cache. Memory is the limit.
#include <cfloat>

#include "gpu/for_each.cuh"
#include "gpu/vector_access.cuh"
#include "gpu/warp.cuh"
#include "transformer/loss.h"

namespace pco::transformer {
namespace {

using gpu::kWarp;
constexpr int kMaxThreads = 1024;
constexpr int kVectors = 4;  // That a thread loads in one round.

__global__ void __launch_bounds__(kMaxThreads) select_kernel(SelectTokens work) {
  gpu::wait_for_previous_kernel();
  int64_t total = 0;
  for (int64_t token = threadIdx.x; token - threadIdx.x < work.n_token; token += kMaxThreads) {
    const bool counts = token < work.n_token && work.counts_token(token);
    const int64_t place = gpu::sum_before<kMaxThreads>(counts, total);
    if (counts) work.tokens[place] = token;
  }
  if (threadIdx.x == 0) work.counts[0] = total;
  for (int64_t chunk = threadIdx.x; chunk < work.n_chunk(); chunk += kMaxThreads)
    work.write_count(chunk, total);
}

// Every thread gets `reduce` of the warps' results. `slots` has one for each warp.
template <typename Value, typename Reduce>
__device__ inline Value reduce_block(Value value, Value neutral, Value* slots, Reduce reduce) {
  value = reduce(value);
  if (gpu::lane() == 0) slots[gpu::warp_in_block()] = value;
  __syncthreads();
  return reduce(gpu::lane() < blockDim.x / kWarp ? slots[gpu::lane()] : neutral);
}

struct Rounds {
  Divisor of_block;
  int count;
  int n_kept;  // The vectors that a thread keeps in shared memory.
};

// A thread's part of a row in one round.
template <typename T>
struct Round {
  static constexpr int kSize = gpu::Vector<T>::kSize;
  T* logits;
  int word, n_left;  // The first one's place in the vocabulary, and the block's words from there.

  __device__ Round(const CrossEntropy& work, const Rounds& rounds, int index) {
    const int block = rounds.of_block.divide_small(index), first = block * work.block_words;
    const int in_block = index - block * static_cast<int>(rounds.of_block.value());
    const int offset = (in_block * kVectors * blockDim.x + threadIdx.x) * kSize;
    logits = work.row_from<T>(first, blockIdx.x) + offset;
    word = first + offset, n_left = work.words_from(first) - offset;
  }

  __device__ static int start(int v) { return v * blockDim.x * kSize; }
  __device__ gpu::Span<T> span(int v) const { return {logits + start(v), n_left - start(v)}; }
};

template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    cross_entropy_kernel(CrossEntropy work, Rounds rounds) {
  gpu::wait_for_previous_kernel(gpu::Next::kStartsLater);
  using Vector = gpu::Vector<T>;
  constexpr int kSize = Vector::kSize;
  if (blockIdx.x >= *work.chunk.count) return;
  extern __shared__ uint4 memory[];
  const auto kept = [](int slot) -> uint4& { return memory[slot * blockDim.x + threadIdx.x]; };
  const int token = work.chunk.tokens[blockIdx.x], label = work.labels[token];
  const float at_label = static_cast<float>(work.logit<T>(blockIdx.x, label));

  float largest = -FLT_MAX, sum = 0;
#pragma unroll 1
  for (int index = 0; index < rounds.count; ++index) {
    const Round<T> round(work, rounds, index);
    Vector vectors[kVectors];
    gpu::load<false>(vectors, [&](int v) { return round.span(v); });
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int count = round.span(v).count, slot = index * kVectors + v;
      if (count <= 0) break;
      if (slot < rounds.n_kept) kept(slot) = bit_cast<uint4>(vectors[v]);
      float values[kSize], next = largest;
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = static_cast<float>(vectors[v].get(i));
      if (count < kSize) {
#pragma unroll
        for (int i = 1; i < kSize; ++i) values[i] = i < count ? values[i] : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) next = fmaxf(next, values[i]);
      if (next > largest) sum *= __expf(largest - next), largest = next;
#pragma unroll
      for (int i = 0; i < kSize; ++i) sum += __expf(values[i] - largest);
    }
  }
  __shared__ float slots[2][kWarp];
  const float own = largest;
  largest = reduce_block(own, -FLT_MAX, slots[0], [](float x) { return gpu::warp_max(x); });
  sum = reduce_block(sum * __expf(own - largest), 0.0f, slots[1],
                     [](float x) { return gpu::warp_sum(x); });
  if (threadIdx.x == 0) work.losses[token] = logf(sum) + (largest - at_label);
  if (!work.differentiates) return;

  const float factor = work.factors[token], share = factor / sum;
#pragma unroll 1
  for (int index = rounds.count - 1; index >= 0; --index) {
    const Round<T> round(work, rounds, index);
    const auto is_kept = [&](int v) { return index * kVectors + v < rounds.n_kept; };
    Vector vectors[kVectors];
    gpu::load<false>(vectors, [&](int v) { return is_kept(v) ? gpu::Span<T>{} : round.span(v); });
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int count = round.span(v).count;
      if (count <= 0) break;
      if (is_kept(v)) vectors[v] = bit_cast<Vector>(kept(index * kVectors + v));
      float grads[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        grads[i] = __expf(static_cast<float>(vectors[v].get(i)) - largest) * share;
      if (const uint32_t place = label - round.word - round.start(v); place < kSize) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) grads[i] -= i == place ? factor : 0;
      }
      gpu::store<false>(round.logits + round.start(v), gpu::round_to<T>(grads), count);
    }
  }
}

__global__ void __launch_bounds__(kMaxThreads) sum_kernel(SumLosses work) {
  gpu::wait_for_previous_kernel();
  __shared__ double slots[kWarp];
  double sum = 0;
  for (int64_t token = threadIdx.x; token < work.n_token; token += kMaxThreads)
    sum += work.losses[token];
  sum = reduce_block(sum, 0.0, slots, [](double x) { return gpu::warp_sum(x); });
  if (threadIdx.x == 0) work.write(sum);
}

constexpr int kScaleThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kScaleThreads) scale_kernel(ScaleRows work, Divisor row_vectors) {
  gpu::wait_for_previous_kernel();
  constexpr int kSize = gpu::Vector<T>::kSize;
  const int64_t row = row_vectors.divide(gpu::thread_in_grid());
  if (row >= work.n_row) return;
  const int64_t column = (gpu::thread_in_grid() - row * row_vectors.value()) * kSize;
  gpu::Vector<T> own[1];
  gpu::load<false>(own, static_cast<const T*>(work.from) + row * work.width, work.width,
                   [&](int) { return column; });
  const float factor = work.factors[row];
  float values[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = static_cast<float>(own->get(i)) * factor;
  gpu::store<false>(static_cast<T*>(work.to) + row * work.width + column, gpu::round_to<T>(values),
                    work.width - column);
}

}  // namespace

void select_tokens(Gpu device, const SelectTokens& work) {
  gpu::launch(device, {1, kMaxThreads}, select_kernel, work);
}

void cross_entropy(Gpu device, const CrossEntropy& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    const auto kernel = cross_entropy_kernel<decltype(element)>;
    const int64_t block_vectors = ceil_div(work.block_words * sizeof(element), gpu::kVectorBytes);
    const int threads =
        min<int64_t>(ceil_div(block_vectors, kVectors * kWarp) * kWarp, kMaxThreads);
    Rounds rounds{Divisor(ceil_div(block_vectors, kVectors * threads))};
    const int n_whole = work.n_word / work.block_words;
    const int64_t round_words = kVectors * threads * gpu::kVectorBytes / sizeof(element);
    rounds.count =
        n_whole * rounds.of_block.value() + ceil_div(work.n_word % work.block_words, round_words);
    const int slot_bytes = threads * gpu::kVectorBytes;
    const int room = gpu::raise_shared_memory_limit(kernel, 1, 2 * kWarp * sizeof(float));
    rounds.n_kept = work.differentiates ? min(room / slot_bytes, rounds.count * kVectors) : 0;
    gpu::launch(device, {work.chunk.n_row, threads, rounds.n_kept * slot_bytes}, kernel, work,
                rounds);
  });
}

void sum_losses(Gpu device, const SumLosses& work) {
  gpu::launch(device, {1, kMaxThreads}, sum_kernel, work);
}

void scale_rows(Gpu device, const ScaleRows& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    const Divisor row_vectors(ceil_div(work.width * sizeof(element), gpu::kVectorBytes));
    gpu::launch(device, {ceil_div(work.n_row * row_vectors.value(), kScaleThreads), kScaleThreads},
                scale_kernel<decltype(element)>, work, row_vectors);
  });
}

// Without these, hipcc's clang leaves the kernels of the two steps undefined.
template struct MoveRows<uint16_t>;
template struct MoveRows<Bytes16>;

}  // namespace pco::transformer

template void pco::for_each(Gpu, int64_t, const transformer::MoveRows<uint16_t>&);
template void pco::for_each(Gpu, int64_t, const transformer::MoveRows<Bytes16>&);
