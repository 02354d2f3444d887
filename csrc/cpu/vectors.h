// Vectors of float32 for kernels that are written once and compiled for each instruction set. Such
// a kernel is a template over `Baseline`, or over a struct of vectors_avx2.h or vectors_avx512.h.
#pragma once

#include <cstring>

#include "core/numbers.h"

namespace pco::cpu {

// What every CPU has: SSE2 or NEON.
struct Baseline {
  static constexpr int kLanes = 4, kRegisters = 16;
  using Vector = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));

  static Vector filled(float value) { return Vector{value, value, value, value}; }
  static Vector fma(Vector a, Vector b, Vector c) { return a * b + c; }

  template <typename T>
  static Vector load(const T* from) {
    return Vector{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
  }

  static void store(float* to, Vector values) { std::memcpy(to, &values, sizeof(values)); }

  // Adds up the lanes of each of 8 vectors.
  static void sum_each(const Vector (&v)[8], float* sums) {
    for (int i = 0; i < 8; ++i) sums[i] = (v[i][0] + v[i][1]) + (v[i][2] + v[i][3]);
  }
};

}  // namespace pco::cpu
