#include "gpu/for_each.cuh"
#include "moe/capacity/indices.h"
#include "moe/ranking/rank_gpu.cuh"

namespace pco::moe {
namespace {

constexpr int kThreads = 256;
constexpr int kCountedItems = 16;
constexpr int kMaxSharedCounts = 4096;

__device__ inline void add_count(int64_t* count, int amount) {
  atomicAdd(reinterpret_cast<unsigned long long*>(count), static_cast<unsigned long long>(amount));
}

// A block counts the lowest keys in shared memory first. Integer atomics give the same sums in any
// order. cub::DeviceHistogram takes at least a third longer.
template <typename T>
__global__ void __launch_bounds__(kThreads) count_kernel(Keys keys, const T* ids, int64_t* counts) {
  gpu::wait_for_previous_kernel();
  __shared__ int shared[kMaxSharedCounts];
  const int n_shared = min<int64_t>(keys.n_key, kMaxSharedCounts);
  const int64_t first = int64_t{blockIdx.x} * kThreads * kCountedItems + threadIdx.x;
  T own[kCountedItems];
#pragma unroll
  for (int i = 0; i < kCountedItems; ++i) {
    own[i] = first + i * kThreads < keys.n_item ? ids[first + i * kThreads] : -1;
  }
  for (int key = threadIdx.x; key < n_shared; key += kThreads) shared[key] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCountedItems; ++i) {
    const int key = keys.key_of(own[i]);
    if (key == kNoKey) {
      keys.validate(own[i], first + i * kThreads);
    } else if (key < n_shared) {
      atomicAdd(&shared[key], 1);
    } else {
      add_count(counts + key, 1);
    }
  }
  __syncthreads();
  for (int key = threadIdx.x; key < n_shared; key += kThreads) {
    if (shared[key] > 0) add_count(counts + key, shared[key]);
  }
}

}  // namespace

void count_keys(Gpu device, const Keys& keys, Integers ids, int64_t* counts) {
  if (keys.n_item == 0) return;
  ids.visit([&](auto* data) {
    gpu::launch(device, {ceil_div(keys.n_item, kThreads * kCountedItems), kThreads},
                count_kernel<std::decay_t<decltype(*data)>>, keys, data, counts);
  });
}

void assign_pos(Gpu device, const Keys& keys, const AssignPos& work, void* scratch) {
  rank_keys(device, keys, work, scratch);
}

}  // namespace pco::moe

template void pco::for_each(Gpu, int64_t, const moe::RandomRouting&);
