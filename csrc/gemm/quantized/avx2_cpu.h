// AVX2 as kernel_cpu.h takes it. Only code that is compiled for PCO_AVX2 may include this.
#pragma once

#include "gemm/quantized/x86_cpu.h"

namespace pco::gemm::quantized {
namespace {

struct Avx2 : X86 {
  using Floats = __m256;
  using Words = uint32_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8, kXRows = 4;
  static constexpr int weight_rows(int x_rows) { return x_rows <= 2 ? 2 : 1; }
  static constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7};

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static float sum(const Floats* parts) { return sum_of_eight(parts[0] + parts[1]); }

  static void transpose(Floats (&square)[8]) {
    Floats pairs[8], fours[8];
#pragma GCC unroll 4
    for (int i = 0; i < 8; i += 2) {
      pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
      pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 8; i += 2) {
      const Floats first = pairs[i / 4 * 4 + i / 2 % 2], second = pairs[i / 4 * 4 + i / 2 % 2 + 2];
      fours[i] = _mm256_shuffle_ps(first, second, 0x44);
      fours[i + 1] = _mm256_shuffle_ps(first, second, 0xee);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      square[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
      square[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
  }

  // Codes are looked up as bytes, since a lookup of floats is slow on AMD's CPUs. Each
  // byte is twice a value, and lands at the top of an integer.
  static constexpr float kFp4Factor = 0x1p-25f;
  static float fp4_table(float scale) { return scale; }
  static float fp4_table(const Fp4Table& table) { return table.scale(); }

  template <int kOffset = 0>
  static __m256i twice_fp4(Words codes) {
    const __m128i values = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    const __m128i table = _mm_add_epi8(values, _mm_set1_epi8(kOffset));
    return _mm256_shuffle_epi8(_mm256_set_m128i(table, table), __m256i(codes));
  }

  // A run's 4-bit codes, with the first part's in the low half of each lane. On AMD's CPUs, the
  // multiplication is faster than shifting each lane by its own count.
  static Words nibbles(const uint8_t* run) {
    const __m256i words = _mm256_set1_epi64x(*reinterpret_cast<const int64_t*>(run));
    const Words to_top = 0x10001000 >> kLane / 2 * 4;
    return Words(_mm256_srli_epi16(_mm256_mullo_epi16(words, __m256i(to_top)), 12));
  }

  static Floats fp4(const uint8_t* run, int part, float scale) {
    const __m256i both = twice_fp4(nibbles(run));
    const Words third_to_top = kLane % 4 * 0x04000000 + 0x02808080;
    const __m256i top =
        part ? _mm256_shuffle_epi8(both, __m256i(third_to_top)) : _mm256_slli_epi32(both, 24);
    return _mm256_cvtepi32_ps(top) * scale;
  }

  template <int kBits>
  static Floats integers(const uint8_t* run, int part) {
    if constexpr (kBits == 8) {
      const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(run + 8 * part));
      return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
    } else {
      return _mm256_cvtepi32_ps(__m256i(part ? nibbles(run) >> 16 : nibbles(run) & 15));
    }
  }

  static Floats widen(Shorts halves, int part) {
    const auto both = __m256i(halves);
    return _mm256_cvtph_ps(part ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both));
  }
};

}  // namespace
}  // namespace pco::gemm::quantized
