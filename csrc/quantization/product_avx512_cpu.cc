#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/target.h"
#include "quantization/product_cpu.h"

PCO_BEGIN_TARGET("avx512f,avx512vl,avx2,fma")
#include "quantization/product_kernel_cpu.h"

namespace pco::quantization {
namespace {

struct Avx512 {
  using Floats = __m512;
  using Words = uint32_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16, kXRows = 6;
  static constexpr int weight_rows(int) { return 4; }
  static constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static float sum(const Floats* parts) {
    Floats sums = parts[0] + _mm512_shuffle_f32x4(parts[0], parts[0], 0xee);
    __m128 four = _mm512_castps512_ps128(sums) + _mm512_extractf32x4_ps(sums, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
  }

  static Floats fp4_table(float scale) { return _mm512_load_ps(kFp4Values) * scale; }

  static Floats fp4(const uint8_t* run, int, Floats table) {
    const auto words = Words(_mm512_set1_epi64(*reinterpret_cast<const int64_t*>(run)));
    return _mm512_permutexvar_ps(__m512i(words >> kLane / 2 * 4), table);
  }

  static Floats e4m3(const uint8_t* run, int) {
    const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(run));
    const __m256i fields = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7);
    const __m256i carried = _mm256_add_epi16(fields, _mm256_set1_epi16(0x80));
    return _mm512_cvtph_ps(fields ^ (carried & _mm256_set1_epi16(0x4000)));
  }

  template <int kBits>
  static void unpack(const uint8_t* run, int, uint32_t* tops) {
    const __m512i words = _mm512_maskz_loadu_epi32(low_bits(kBits / 2), run);
    const Words last = kLane * kBits + (kBits - 1);
    const auto high = Words(_mm512_permutexvar_epi32(__m512i(last / 32), words));
    const auto low = Words(_mm512_permutexvar_epi32(__m512i(last / 32 - 1), words));
    _mm512_storeu_si512(tops, __m512i(high << (31 - last % 32) | low >> 1 >> last % 32));
  }
};

}  // namespace

const CpuKernel kAvx512Kernel = {multiply_rows<Avx512>, Avx512::kXRows, 64};

}  // namespace pco::quantization
PCO_END_TARGET
#endif
