#ifdef __x86_64__
#include <immintrin.h>

#include <cstring>

#include "cpu/target.h"
#include "gemm/quantized/simd_cpu.h"

PCO_BEGIN_TARGET(PCO_AVX512)
#include "gemm/quantized/gradient_cpu.h"
#include "gemm/quantized/x86_cpu.h"

namespace pco::gemm::quantized {
namespace {

struct Avx512 : X86 {
  using Floats = __m512;
  using Words = uint32_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16, kXRows = 6;
  static constexpr int weight_rows(int) { return 4; }
  static constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static float sum(const Floats* parts) {
    return sum_of_eight(_mm512_castps512_ps256(parts[0]) + _mm512_extractf32x8_ps(parts[0], 1));
  }

  static constexpr float kFp4Factor = 1;
  static Floats fp4_table(float scale) { return fp4_table(kFp4) * scale; }
  static Floats fp4_table(const Fp4Table& table) { return _mm512_load_ps(table.values); }

  static Floats fp4(const uint8_t* run, int, Floats table) {
    const auto words = Words(_mm512_set1_epi64(*reinterpret_cast<const int64_t*>(run)));
    return _mm512_permutexvar_ps(__m512i(words >> kLane / 2 * 4), table);
  }

  static Floats counting() { return _mm512_cvtepi32_ps(__m512i(kLane)); }

  template <int kBits>
  static Floats integers(const uint8_t* run, int) {
    static_assert(kBits == 8, "4-bit codes are looked up");
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(run));
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes));
  }

  static Floats widen(Shorts halves, int) { return _mm512_cvtph_ps(__m256i(halves)); }
};

}  // namespace

const IsaKernel kAvx512Kernel = {pack_in_tiles<Avx512::kXRows>, multiply_rows<Avx512>};
const RangeKernel kAvx512Gradient = multiply_gradient<Avx512>;

}  // namespace pco::gemm::quantized
PCO_END_TARGET
#endif
