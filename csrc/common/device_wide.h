// Scan and sort over a whole array, from the platform's library. They are compiled once, here.
// `scratch` must hold the number of bytes that the matching function names.
#pragma once

#include "common/base.h"

namespace pco::gpu {

size_t exclusive_sum_bytes(int64_t n);
void exclusive_sum(Gpu, int64_t* in_place, int64_t n, void* scratch, size_t bytes);

// Two pairs of arrays for a sort to move between. The input and the result are at index 0.
struct SortBuffers {
  uint32_t* keys[2];
  int64_t* values[2];
};

// Stable, and ascending in the lowest `key_bits` bits.
size_t sort_pairs_bytes(int64_t n, int key_bits);
void sort_pairs(Gpu, SortBuffers&, int64_t n, int key_bits, void* scratch, size_t bytes);

}  // namespace pco::gpu
