// Scan and sort over a whole array, from the platform's library. They are compiled once, here.
#pragma once

#include "common/base.h"

namespace pco::gpu {

size_t exclusive_sum_bytes(int64_t n);
void exclusive_sum(Gpu, int64_t* in_place, int64_t n, void* scratch, size_t bytes);

// A stable sort, ascending in the lowest `key_bits` bits. Fill the arrays at index 0, call `run`,
// and find the result at index 0.
struct PairSort {
  int64_t n;
  int key_bits;
  uint32_t* keys[2];
  int64_t* values[2];
  size_t bytes = 0;
  void* scratch = nullptr;

  PairSort(int64_t n, int key_bits, Arena& arena);
  void run(Gpu);
};

}  // namespace pco::gpu
