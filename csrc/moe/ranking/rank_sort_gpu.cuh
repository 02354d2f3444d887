// After a stable sort by key, an item's rank is its distance from the first item with its key.
// Scratch: 24 bytes an item and 8 a key.
#pragma once

#include "gpu/device_algorithms.cuh"
#include "gpu/launch.cuh"
#include "moe/ranking/rank.h"

namespace pco::moe {

struct SortRanking {
  static constexpr int kThreads = 256;

  Keys keys;
  gpu::PairSort sort;  // kNoKey is sorted as `n_key`.
  int64_t* starts;     // [n_key + 1]

  SortRanking(const Keys& keys, Arena& arena)
      : keys(keys),
        sort(keys.n_item, bit_width(keys.n_key), arena),
        starts(arena.take<int64_t>(keys.n_key + 1)) {}

  static gpu::Grid grid(int64_t n) { return {ceil_div(max<int64_t>(n, 1), kThreads), kThreads}; }
};

template <typename Visitor>
__global__ void list_keys_kernel(SortRanking work, Visitor visitor) {
  gpu::wait_for_previous_kernel();
  const Keys& keys = work.keys;
  const int64_t position = gpu::thread_in_grid();
  if (position < keys.n_prefill) keys.prefill[position] = -1;
  if (position >= keys.n_item) return;
  const int64_t id = visitor.id(position);
  keys.validate(id, position);
  work.sort.keys[0][position] = min<uint32_t>(keys.key_of(id), keys.n_key);
  work.sort.values[0][position] = position;
}

template <typename Visitor>
__global__ void find_starts_kernel(SortRanking work) {
  gpu::wait_for_previous_kernel();
  const int64_t key = gpu::thread_in_grid();
  if (key > work.keys.n_key) return;
  int64_t low = 0;
  for (int64_t high = work.keys.n_item; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (work.sort.keys[0][middle] < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  work.starts[key] = low;
}

template <typename Visitor>
__global__ void visit_sorted_kernel(SortRanking work, Visitor visitor) {
  gpu::wait_for_previous_kernel();
  const int64_t place = gpu::thread_in_grid();
  if constexpr (Visitor::kTotals) {
    if (place < work.keys.n_key) visitor.total(place, work.starts[place + 1] - work.starts[place]);
  }
  if (place >= work.keys.n_item) return;
  const uint32_t key = work.sort.keys[0][place];
  const int64_t start = work.starts[key];
  visitor.visit(work.sort.values[0][place], {work.keys.key_of(key), place - start, start});
}

template <typename Visitor>
void rank_keys(Gpu device, SortRanking work, const Visitor& visitor) {
  const Keys& keys = work.keys;
  gpu::launch(device, work.grid(max(keys.n_item, keys.n_prefill)), list_keys_kernel<Visitor>, work,
              visitor);
  work.sort.run(device);
  gpu::launch(device, work.grid(keys.n_key + 1), find_starts_kernel<Visitor>, work);
  gpu::launch(device, work.grid(max(keys.n_item, keys.n_key)), visit_sorted_kernel<Visitor>, work,
              visitor);
}

}  // namespace pco::moe
