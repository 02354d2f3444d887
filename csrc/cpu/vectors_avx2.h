// See vectors.h. Only code that is compiled for PCO_AVX2 may call this.
#pragma once

#include <immintrin.h>

#include "cpu/target.h"
#include "cpu/vectors.h"

PCO_BEGIN_TARGET(PCO_AVX2)
namespace pco::cpu {

struct Avx2 {
  static constexpr int kLanes = 8, kRegisters = 16;
  using Vector = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));

  static Vector filled(float value) { return _mm256_set1_ps(value); }
  static Vector fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

  static Vector load(const float* from) { return _mm256_loadu_ps(from); }
  static Vector load(const Float16* from) { return _mm256_cvtph_ps(halves(from)); }
  static Vector load(const BFloat16* from) {
    return Vector(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves(from)), 16));
  }

  static void store(float* to, Vector values) { _mm256_storeu_ps(to, values); }

  static void sum_each(const Vector (&v)[8], float* sums) {
    const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    store(sums, _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31));
  }

 private:
  static __m128i halves(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
};

}  // namespace pco::cpu
PCO_END_TARGET
