// See vectors.h. Only code that is compiled for PCO_AVX512 may call this.
#pragma once

#include "cpu/vectors_avx2.h"

PCO_BEGIN_TARGET(PCO_AVX512)
namespace pco::cpu {

struct Avx512 {
  static constexpr int kLanes = 16, kRegisters = 32;
  using Vector = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));

  static Vector filled(float value) { return _mm512_set1_ps(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

  static Vector load(const float* from) { return _mm512_loadu_ps(from); }
  static Vector load(const Float16* from) { return _mm512_cvtph_ps(halves(from)); }
  static Vector load(const BFloat16* from) {
    return Vector(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves(from)), 16));
  }

  static void store(float* to, Vector values) { _mm512_storeu_ps(to, values); }

  static void sum_each(const Vector (&v)[8], float* sums) {
    Avx2::Vector folded[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      folded[i] = _mm512_castps512_ps256(v[i]) + _mm512_extractf32x8_ps(v[i], 1);
    }
    Avx2::sum_each(folded, sums);
  }

 private:
  static __m256i halves(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
};

}  // namespace pco::cpu
PCO_END_TARGET
