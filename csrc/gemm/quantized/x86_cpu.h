// What the kernels for AVX2 and AVX-512 share: a run's codes, in the 16-bit lanes of one vector.
#pragma once

#include <immintrin.h>

#include "gemm/quantized/kernel_cpu.h"

namespace pco::gemm::quantized {
namespace {

// For codes that straddle bytes. Each half of a vector is loaded with the bytes of eight codes. A
// lane takes the two bytes that hold its code, and a multiplication moves the code to the top.
template <int kBits>
struct alignas(32) Unpacking {
  static constexpr int kSecondLoad = 2 * kBits - (kBits < 8 ? 8 : 16);  // It ends with the run.
  uint16_t pairs[kRun] = {}, factors[kRun] = {};

  constexpr Unpacking() {
    for (int lane = 0; lane < kRun; ++lane) {
      const int bit = lane * kBits - (lane < 8 ? 0 : 8 * kSecondLoad);
      pairs[lane] = bit / 8 | (bit / 8 + 1) << 8;
      factors[lane] = 1 << (16 - kBits - bit % 8);
    }
  }
};

struct X86 {
  using Shorts = int16_t __attribute__((vector_size(32)));

  template <int kBits, int kTop>
  static Shorts unpack(const uint8_t* run, int) {
    constexpr int16_t kStep = 1 << (16 - kTop - kBits);
    const auto load = [&](int offset) {
      const auto* from = reinterpret_cast<const __m128i*>(run + offset);
      return kBits < 8 ? _mm_loadl_epi64(from) : _mm_loadu_si128(from);
    };
    if constexpr (kBits == 8) {
      return Shorts(_mm256_cvtepi8_epi16(load(0))) * kStep;
    } else {
      static constexpr Unpacking<kBits> kSteps;
      const __m256i bytes = _mm256_set_m128i(load(kSteps.kSecondLoad), load(0));
      const __m256i pairs =
          _mm256_shuffle_epi8(bytes, *reinterpret_cast<const __m256i*>(kSteps.pairs));
      const auto factors = *reinterpret_cast<const __m256i*>(kSteps.factors);
      return Shorts(_mm256_mullo_epi16(pairs, factors)) >> kTop & int16_t{-kStep};
    }
  }

  static float sum_of_eight(__m256 sums) {
    __m128 four = _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
  }
};

}  // namespace
}  // namespace pco::gemm::quantized
