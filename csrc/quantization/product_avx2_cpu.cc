#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/target.h"
#include "quantization/product_cpu.h"

PCO_BEGIN_TARGET("avx2,fma,f16c")
#include "quantization/product_x86_cpu.h"

namespace pco::quantization {
namespace {

struct Avx2 : X86 {
  using Floats = __m256;
  using Words = uint32_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8, kXRows = 6;
  static constexpr int weight_rows(int x_rows) { return x_rows <= 2 ? 2 : 1; }
  static constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7};

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static float sum(const Floats* parts) { return sum_of_eight(parts[0] + parts[1]); }

  // A vector holds only the 8 positive values. `fp4` XORs the whole code into a value's top bits to
  // set its sign, so each entry has the code's other three bits XORed in beforehand.
  static Words fp4_table(float scale) {
    return Words(_mm256_load_ps(kFp4Values) * scale) ^ kLane << 28;
  }

  static Floats fp4(const uint8_t* run, int part, Words table) {
    const auto words = Words(_mm256_set1_epi64x(*reinterpret_cast<const int64_t*>(run)));
    const Words codes = words >> (kLane + part * kLanes) / 2 * 4;
    const auto entries = Words(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(codes)));
    return Floats(entries ^ codes << 28);
  }

  static Floats widen(Shorts halves, int part) {
    const auto both = __m256i(halves);
    return _mm256_cvtph_ps(part ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both));
  }
};

}  // namespace

const CpuKernel kAvx2Kernel = {multiply_rows<Avx2>, Avx2::kXRows, 48};

}  // namespace pco::quantization
PCO_END_TARGET
#endif
