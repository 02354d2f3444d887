// Device-wide algorithms from cub, or from rocPRIM on ROCm. They are slow to compile, so they are
// compiled once, in device_algorithms.cu.
#pragma once

#include "core/base.h"

namespace pco::gpu {

// Replaces each of `n` numbers with the sum of those before it. `n` is from 1 to 2^31 - 1.
void exclusive_sum(Gpu, int64_t* numbers, int n, void* scratch, size_t scratch_bytes);
size_t exclusive_sum_scratch_bytes(int n);

// A stable sort of pairs, ascending in the lowest `key_bits` bits of their keys. Fill the arrays at
// index 0, call `run`, and find the result at index 0.
struct PairSort {
  int64_t n;
  int key_bits;
  uint32_t* keys[2];
  int64_t* values[2];
  size_t scratch_bytes = 0;
  void* scratch = nullptr;

  PairSort(int64_t n, int key_bits, Arena& arena);
  void run(Gpu);
};

}  // namespace pco::gpu
