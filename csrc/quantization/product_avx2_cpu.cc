#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/target.h"
#include "quantization/product_cpu.h"

PCO_BEGIN_TARGET("avx2,fma,f16c")
#include "quantization/product_kernel_cpu.h"

namespace pco::quantization {
namespace {

struct Avx2 {
  using Floats = __m256;
  using Words = uint32_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8, kXRows = 4;
  static constexpr int weight_rows(int x_rows) { return x_rows <= 2 ? 2 : 1; }
  static constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7};

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static float sum(const Floats* parts) {
    const Floats sums = parts[0] + parts[1];
    __m128 four = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
  }

  // A vector holds only the 8 positive values. `fp4` XORs the whole code into a value's top bits to
  // set its sign, so each entry has the code's other three bits XORed in beforehand.
  static Words fp4_table(float scale) {
    return Words(_mm256_load_ps(kFp4Values) * scale) ^ kLane << 28;
  }

  static Floats fp4(const uint8_t* run, int part, Words table) {
    const auto words = Words(_mm256_set1_epi64x(*reinterpret_cast<const int64_t*>(run)));
    const Words codes = words >> (kLane + part * kLanes) / 2 * 4;
    return Floats(permute(table, codes) ^ codes << 28);
  }

  // The fields go to those of a float16, and bit 14 gets a copy of the sign. Adding 1 to the code
  // flips that bit only for NaN, so an XOR clears it for a number and sets it for NaN.
  static Floats e4m3(const uint8_t* run, int part) {
    const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(run));
    const __m256i fields = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7);
    const __m256i carried = _mm256_add_epi16(fields, _mm256_set1_epi16(0x80));
    const __m256i halves = fields ^ (carried & _mm256_set1_epi16(0x4000));
    return _mm256_cvtph_ps(part ? _mm256_extracti128_si256(halves, 1)
                                : _mm256_castsi256_si128(halves));
  }

  // A code ends in one word, and may start in the one before.
  template <int kBits>
  static void unpack(const uint8_t* run, int part, uint32_t* tops) {
    const auto words =
        Words(_mm256_maskload_epi32(reinterpret_cast<const int*>(run), __m256i(kLane < kBits / 2)));
    const Words last = (kLane + part * kLanes) * kBits + (kBits - 1);
    const Words high = permute(words, last / 32), low = permute(words, last / 32 - 1);
    const Words codes = high << (31 - last % 32) | low >> 1 >> last % 32;
    std::memcpy(tops, &codes, sizeof(codes));
  }

  static Words permute(Words words, Words index) {
    return Words(_mm256_permutevar8x32_epi32(__m256i(words), __m256i(index)));
  }
};

}  // namespace

const CpuKernel kAvx2Kernel = {multiply_rows<Avx2>, Avx2::kXRows, 32};

}  // namespace pco::quantization
PCO_END_TARGET
#endif
