// A few rows times 4-bit codes with one-byte scales, for AVX2. Instructions are the limit, and this
// takes a third fewer than kernel_cpu.h.
//
// A step loads 64 codes. Each lane then holds eight of one group, so the lane's sum of products
// needs only one multiplication by a scale. A result's bits do not depend on the tile.
#pragma once

#include "gemm/quantized/avx2_cpu.h"

namespace pco::gemm::quantized {
namespace {

template <ScaleType kScaleType>
struct Nibbles {
  using Floats = Avx2::Floats;
  using Words = Avx2::Words;
  static constexpr int kGroup = formats::scheme_with(4, kScaleType).group_size;
  static constexpr int kChunk = 4096;  // The columns whose scales are decoded at once.
  static constexpr int kPrefetchBytes = 4096;
  using Halves = HalfDecoder<Avx2, Element::kE4M3>;
  static constexpr float kScaleFactor = kScaleType == ScaleType::kE4M3 ? Halves::kFactor : 1;

  // Weights are read once, so they need not push the rest of a step's data out of the caches.
  static void prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<void*>(address), 0, /*locality=*/0);
  }

  // Writes the values of some scales, divided by kScaleFactor.
  static void decode_scales(const PackedProduct& product, const uint8_t* bytes, int count,
                            float* values) {
    for (int i = 0; count < kRun && i < count; ++i) {
      values[i] = product.byte_scales[bytes[i]] / kScaleFactor;
    }
    for (int next = 0; count >= kRun && next < count; next += kRun) {
      const int first = min(next, count - kRun);
#pragma GCC unroll 2
      for (int part = 0; part < 2; ++part) {
        Floats decoded;
        if constexpr (kScaleType == ScaleType::kE4M3) {
          decoded = Halves::decode(bytes + first, part, 1);
        } else {
          const auto* eight = reinterpret_cast<const __m128i*>(bytes + first + 8 * part);
          const auto own = Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(eight)));
          decoded = Floats((own << 23 > 1 << 22 ? own << 23 : 1 << 22) | Words(own == 255));
        }
        _mm256_storeu_ps(values + first + 8 * part, decoded);
      }
    }
  }

  // One byte of each lane, at the top of an integer, as a float.
  static Floats widen(__m256i bytes, int byte) {
    const auto to_top = __m256i((Avx2::kLane % 4 * 4 + byte) << 24 | 0x808080);
    return _mm256_cvtepi32_ps(byte == 0   ? _mm256_slli_epi32(bytes, 24)
                              : byte == 3 ? __m256i(Words(bytes) & 0xff000000)
                                          : _mm256_shuffle_epi8(bytes, to_top));
  }

  template <int kRows, int kXRows>
  static void add_step(const uint8_t* const* codes, int64_t step, const float* scales,
                       const float* x, int64_t k, Floats (&totals)[kRows * kXRows]) {
    __m256i values[kRows][2];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const auto both =
          Words(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes[r]) + step));
      values[r][0] = Avx2::twice_fp4(both & 0x0f0f0f0f);
      values[r][1] = Avx2::twice_fp4(both >> 4 & 0x0f0f0f0f);
    }
    Floats sums[kRows * kXRows];
#pragma GCC unroll 32
    for (int i = 0; i < 8 * kRows; ++i) {
      const int code = i / kRows, r = i % kRows;
      const Floats value = widen(values[r][code % 2], code / 2);
#pragma GCC unroll 4
      for (int m = 0; m < kXRows; ++m) {
        Floats& sum = sums[r * kXRows + m];
        const Floats input = _mm256_load_ps(x + m * k + 8 * code);
        sum = code ? Avx2::fma(value, input, sum) : value * input;
        // Keeps the rows' chains in turns. One after the other, they would fill the CPU's queue.
        asm volatile("" : "+x"(sum));
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows * kXRows; ++i) {
      const auto* four = reinterpret_cast<const __m128*>(scales + i / kXRows * kChunk / kRun);
      const auto groups = __m256i(Avx2::kLane * 8 / kGroup);
      totals[i] =
          Avx2::fma(sums[i], _mm256_permutevar_ps(_mm256_broadcast_ps(four), groups), totals[i]);
    }
  }

  template <int kXRows>
  static void multiply_tiles(const PackedProduct& product, int first, int end, int x_row) {
    constexpr int kRows = 4 / kXRows;
    const int64_t k = product.k;
    const uint8_t* all_codes = product.b.elements().of<uint8_t>(product.expert);
    const uint8_t* all_scales = product.b.scales().of<uint8_t>(product.expert);
    const float *x = product.x + x_row * k, *factors = product.x + product.n_row * k + x_row;
    alignas(32) float scales[kRows * kChunk / kRun];  // A step may load two that it does not use.
    for (int row = first; row < end; row += kRows) {
      const auto row_of = [&](int r) { return min(row + r, end - 1); };  // It may repeat the last.
      const uint8_t* codes[kRows];
      for (int r = 0; r < kRows; ++r) codes[r] = all_codes + row_of(r) * k / 2;
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(codes[kRows - 1]) + kPrefetchBytes;
      const uintptr_t scales_ahead =
          reinterpret_cast<uintptr_t>(all_scales + row_of(kRows) * (k / kGroup)) +
          kPrefetchBytes / 8;
      Floats totals[kRows * kXRows] = {};
      for (int64_t left = 0; left < k; left += kChunk) {
        const int count = min<int64_t>(kChunk, k - left);
        for (int r = 0; r < kRows; ++r) {
          decode_scales(product, all_scales + (row_of(r) * k + left) / kGroup, count / kGroup,
                        scales + r * kChunk / kRun);
        }
        const float* own = scales;
        for (int64_t step = left / kNibbleStep; step < (left + count) / kNibbleStep; ++step) {
          for (int line = 0; line < kRows * 32; line += 64)
            prefetch(ahead + step * kRows * 32 + line);
          prefetch(scales_ahead + step * kRows * kNibbleStep / kGroup);
          add_step<kRows, kXRows>(codes, step, own, x + step * kNibbleStep, k, totals);
          own += kNibbleStep / kGroup;
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kRows * kXRows; ++i) {
        product.result[int64_t{x_row + i % kXRows} * product.n + row_of(i / kXRows)] =
            Avx2::sum_of_eight(totals[i]) * (factors[i % kXRows] * kScaleFactor);
      }
    }
  }

  static void multiply(const PackedProduct& product, int first, int end) {
    constexpr decltype(&multiply_tiles<1>) kByRows[] = {multiply_tiles<1>, multiply_tiles<2>,
                                                        multiply_tiles<3>, multiply_tiles<4>};
    // With two tiles of `x`, the second finds a block of weights in the cache.
    const int block = product.n_row > 4 ? kRowsTogether : end - first;
    for (int row = first; row < end; row += block) {
      for (int x_row = 0; x_row < product.n_row; x_row += 4) {
        kByRows[min(product.n_row - x_row, 4) - 1](product, row, min(row + block, end), x_row);
      }
    }
  }
};

void multiply_nibbles(const PackedProduct& product, int first, int end) {
  if (product.b.scale_type == ScaleType::kE4M3) {
    return Nibbles<ScaleType::kE4M3>::multiply(product, first, end);
  }
  Nibbles<ScaleType::kE8M0>::multiply(product, first, end);
}

// Each row's steps of 8 x 8 are transposed. After all rows comes a factor for each one's results.
// Decoded values lack kFp4Factor, so the row takes it, unless it is so small that it would lose
// bits.
void pack_for_nibbles(const Product& product, Rows rows, float* packed) {
  const int64_t k = product.k;
  visit_up_to_float32(product.type, [&](auto element) {
    for (int row = 0; row < rows.count; ++row) {
      const auto* from = product.a_data<decltype(element)>() + (rows.first + row) * k;
      float* to = packed + row * k;
      uint32_t largest = 0;
      for (int64_t i = 0; i < k; ++i) {
        to[i] = static_cast<float>(from[i]);
        largest = max(largest, formats::magnitude_bits(from[i]));
      }
      const float factor = bit_cast<float>(largest) < 0x1p-32f ? 1 : Avx2::kFp4Factor;
      packed[rows.count * k + row] = Avx2::kFp4Factor / factor;
      for (int64_t left = 0; left < k; left += kNibbleStep) {
        auto* step = reinterpret_cast<Avx2::Floats*>(to + left);
        Avx2::Floats square[8];
        for (int i = 0; i < 8; ++i) square[i] = step[i] * factor;
        Avx2::transpose(square);
        for (int i = 0; i < 8; ++i) step[i] = square[i];
      }
    }
  });
}

}  // namespace
}  // namespace pco::gemm::quantized
