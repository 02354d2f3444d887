// After a stable sort by key, an item's rank is its distance from the first item with its key.
// Scratch: 24 bytes an item and 8 a key.
#pragma once

#include "common/gpu.cuh"
#include "common/key_rank.h"
#include "common/pair_sort.h"

namespace pco::gpu {

struct KeySort {
  static constexpr int kThreads = 256;

  Keys keys;
  PairSort sort;    // kNoKey is sorted as `n_key`.
  int64_t* starts;  // [n_key + 1]

  KeySort(const Keys& keys, Arena& arena)
      : keys(keys),
        sort(keys.n_item, bit_width(keys.n_key), arena),
        starts(arena.take<int64_t>(keys.n_key + 1)) {}

  static Grid grid(int64_t n) { return {ceil_div(greater<int64_t>(n, 1), kThreads), kThreads}; }
};

template <typename Visitor>
__global__ void list_keys_kernel(KeySort work, Visitor visitor) {
  begin_kernel();
  const Keys& keys = work.keys;
  const int64_t position = thread_in_grid();
  if (position < keys.n_blank) keys.blank[position] = -1;
  if (position >= keys.n_item) return;
  const int64_t id = visitor.id(position);
  keys.report_if_bad(id, position);
  work.sort.keys[0][position] = lesser<uint32_t>(keys.key_of(id), keys.n_key);
  work.sort.values[0][position] = position;
}

template <typename Visitor>
__global__ void find_starts_kernel(KeySort work) {
  begin_kernel();
  const int64_t key = thread_in_grid();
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
__global__ void visit_sorted_kernel(KeySort work, Visitor visitor) {
  begin_kernel();
  const int64_t place = thread_in_grid();
  if constexpr (Visitor::kTotals) {
    if (place < work.keys.n_key) visitor.total(place, work.starts[place + 1] - work.starts[place]);
  }
  if (place >= work.keys.n_item) return;
  const uint32_t key = work.sort.keys[0][place];
  const int64_t start = work.starts[key];
  visitor.visit(work.sort.values[0][place], {work.keys.key_of(key), place - start, start});
}

template <typename Visitor>
void rank_keys(Gpu device, KeySort work, const Visitor& visitor) {
  const Keys& keys = work.keys;
  launch(device, work.grid(greater(keys.n_item, keys.n_blank)), list_keys_kernel<Visitor>, work,
         visitor);
  work.sort.run(device);
  launch(device, work.grid(keys.n_key + 1), find_starts_kernel<Visitor>, work);
  launch(device, work.grid(greater(keys.n_item, keys.n_key)), visit_sorted_kernel<Visitor>, work,
         visitor);
}

}  // namespace pco::gpu
