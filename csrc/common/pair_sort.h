#pragma once

#include "common/base.h"

namespace pco::gpu {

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
