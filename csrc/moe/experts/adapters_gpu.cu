#include "gpu/vector_access.cuh"
#include "moe/experts/adapters.h"

namespace pco::moe {
namespace {

constexpr int kThreads = 256, kCount = 8;

// A block takes a stretch of one expert's matrix. A thread has all its loads in flight at once.
template <typename T, bool kPacks>
__global__ void __launch_bounds__(kThreads)
    move_kernel(Placement work, Integers counts, Divisor expert_blocks, Divisor width) {
  gpu::wait_for_previous_kernel();
  const int expert = expert_blocks.divide_small(blockIdx.x), size = work.height * work.width;
  if (kPacks && counts[expert] <= 0) return;
  const int first = (blockIdx.x - expert * expert_blocks.value()) * kCount * kThreads + threadIdx.x;
  float* const own = work.own.of<float>(expert);
  T* const matrix = static_cast<T*>(work.stack.data) + expert * work.stack_step();
  const auto placed = [&](int index) -> T& {
    const int row = width.divide_small(index);
    return matrix[work.offset(row, index - row * work.width)];
  };
  float values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int index = min(first + i * kThreads, size - 1);
    values[i] = kPacks ? own[index] : static_cast<Accumulator<T>>(placed(index));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int index = first + i * kThreads;
    if (index >= size) break;
    if (kPacks) placed(index) = static_cast<T>(values[i] * work.scale);
    if (!kPacks) own[index] = values[i] * work.scale;
  }
}

template <bool kPacks>
void move(Gpu device, const Placement& work, Integers counts) {
  const Divisor expert_blocks(ceil_div(int64_t{work.height} * work.width, kCount * kThreads));
  visit_float(work.stack.type, [&](auto element) {
    gpu::launch(device, {work.n_expert * expert_blocks.value(), kThreads},
                move_kernel<decltype(element), kPacks>, work, counts, expert_blocks,
                Divisor(work.width));
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads) drop_kernel(Dropout work) {
  gpu::wait_for_previous_kernel();
  const int64_t first = gpu::thread_in_grid() * gpu::Vector<T>::kSize;
  gpu::Vector<T> own[1];
  gpu::load<false>(own, static_cast<const T*>(work.from), work.count, [&](int) { return first; });
  const RandomBits random = work.bits();
#pragma unroll
  for (int i = 0; i < own->kSize; ++i) own->set(i, work.apply(random, first, i, own->get(i)));
  gpu::store<false>(static_cast<T*>(work.to) + first, *own, work.count - first);
}

}  // namespace

void pack(Gpu device, const Placement& work, Integers counts) { move<true>(device, work, counts); }
void unpack(Gpu device, const Placement& work) { move<false>(device, work, {}); }

void drop(Gpu device, const Dropout& work) {
  visit_float(work.type, [&](auto element) {
    const int64_t blocks = ceil_div(work.count * sizeof(element), kThreads * gpu::kVectorBytes);
    gpu::launch(device, {blocks, kThreads}, drop_kernel<decltype(element)>, work);
  });
}

}  // namespace pco::moe
