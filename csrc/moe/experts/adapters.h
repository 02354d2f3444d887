// The small steps of the experts' low-rank adapters. Memory is their limit.
#pragma once

#include "core/random.h"
#include "gemm/operand.h"

namespace pco::moe {

// One float32 matrix of each expert, and its place in a stack of larger ones in the products' type.
struct Placement {
  gemm::Arrays own;
  int n_expert, height, width;
  Floats stack;
  int stack_height, stack_width, top, left;
  float scale;
  bool interleaves;  // Whether the stack has the two halves' columns in turns.

  // Where an element lies in its expert's matrix of the stack.
  PCO_HOST_DEVICE int64_t offset(int row, int column) const {
    if (interleaves) column = column < width / 2 ? 2 * column : 2 * column - width + 1;
    return int64_t{top + row} * stack_width + left + column;
  }

  PCO_HOST_DEVICE int64_t stack_step() const { return int64_t{stack_height} * stack_width; }
};

// Both multiply by the scale. The first skips the experts that have no rows.
void pack(Cpu, const Placement&, Integers counts);
void pack(Gpu, const Placement&, Integers counts);
void unpack(Cpu, const Placement&);
void unpack(Gpu, const Placement&);

// Zeroes some elements and scales up the others. The seed and the stream decide which.
struct Dropout {
  FloatType type;
  const void* from;
  void* to;  // It may be `from`.
  int64_t count;
  const int64_t* seed;
  int stream;
  uint32_t threshold;  // The share that is dropped, times 2^16.

  PCO_HOST_DEVICE RandomBits bits() const {
    return RandomBits(static_cast<uint64_t>(*seed) * 2 + stream);
  }

  // For element `first + i`, where `first` is even.
  template <typename T>
  PCO_HOST_DEVICE T apply(const RandomBits& random, int64_t first, int i, T value) const {
    using Sum = Accumulator<T>;
    const bool is_kept = (random(first + (i & ~1), 0, i & 1) & 0xffff) >= threshold;
    return static_cast<T>(is_kept ? static_cast<Sum>(value) * (0x1p16f / (0x10000 - threshold))
                                  : 0);
  }
};

void drop(Cpu, const Dropout&);
void drop(Gpu, const Dropout&);

}  // namespace pco::moe
