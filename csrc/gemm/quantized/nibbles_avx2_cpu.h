// A few rows times 4-bit codes with one-byte scales, for AVX2. Instructions are the limit, and this
// takes a quarter fewer than kernel_cpu.h.
//
// A step loads 64 codes. Each lane then holds eight of one group, so the lane's sum of products
// needs only one multiplication by a scale. A result's bits do not depend on the tile.
#pragma once

#include "gemm/quantized/avx2_cpu.h"

namespace pco::gemm::quantized {
namespace {

template <ScaleType kScaleType>
struct Nibbles {
  using Floats = cpu::Avx2::Vector;
  using Words = Avx2::Words;
  static constexpr int kGroup = formats::scheme_with(4, kScaleType).group_size;
  static constexpr int kPrefetchBytes = 2048;  // Past the next tile's start.
  using Halves = HalfDecoder<Avx2, Element::kE4M3>;
  static constexpr float kScaleFactor = kScaleType == ScaleType::kE4M3 ? Halves::kFactor : 1;

  // Weights are read once, so they need not push the rest of a step's data out of the caches.
  static void prefetch(const uint8_t* from, int64_t ahead) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + ahead), 0,
                       /*locality=*/0);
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

  // `codes` and `scales` point into the tile's first row.
  template <int kRows, int kXRows>
  static void add_step(const uint8_t* codes, const float* scales, int64_t k, const float* x,
                       Floats (&totals)[kRows * kXRows]) {
    __m256i values[kRows][2];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const auto both =
          Words(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes + r * (k >> 1))));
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
      const auto* four =
          reinterpret_cast<const __m128*>(scales + i / kXRows * (uint64_t(k) / kGroup));
      const auto groups = __m256i(Avx2::kLane * 8 / kGroup);
      totals[i] =
          Avx2::fma(sums[i], _mm256_permutevar_ps(_mm256_broadcast_ps(four), groups), totals[i]);
    }
  }

  // In tiles of kRows weight rows, and then of one.
  template <int kXRows, int kRows>
  static void multiply_tiles(const PackedProduct& product, int row, int end, int x_row) {
    const int64_t k = product.k, n_group = k / kGroup;
    const uint8_t* codes = product.b.elements().of<uint8_t>(product.expert) + row * k / 2;
    const uint8_t* bytes = product.b.scales().of<uint8_t>(product.expert) + row * n_group;
    const float *x = product.x + x_row * k, *factors = product.x + product.n_row * k + x_row;
    alignas(32) float scales[kRows * kMaxNibbleDepth / kRun];  // A step may load two unused ones.
    for (; row + kRows <= end; row += kRows, codes += kRows * k / 2, bytes += kRows * n_group) {
      decode_scales(product, bytes, kRows * n_group, scales);
      for (int line = 0; line < kRows * n_group; line += 64) {
        prefetch(bytes, kRows * n_group + kPrefetchBytes / 8 + line);
      }
      Floats totals[kRows * kXRows] = {};
      for (int64_t step = 0; step < k / kNibbleStep; ++step) {
        for (int line = 0; line < kRows * 32; line += 64) {
          prefetch(codes, kRows * (k / 2 + 32 * step) + kPrefetchBytes + line);
        }
        add_step<kRows, kXRows>(codes + 32 * step, scales + step * (kNibbleStep / kGroup), k,
                                x + step * kNibbleStep, totals);
      }
      Floats all[8] = {};  // If `totals` had an address, it would leave the registers.
#pragma GCC unroll 4
      for (int i = 0; i < kRows * kXRows; ++i) all[i] = totals[i];
      float sums[8];
      cpu::Avx2::sum_each(all, sums);
#pragma GCC unroll 4
      for (int i = 0; i < kRows * kXRows; ++i) {
        product.result[int64_t{x_row + i % kXRows} * product.n + row + i / kXRows] =
            sums[i] * (factors[i % kXRows] * kScaleFactor);
      }
    }
    if (kRows > 1 && row < end) multiply_tiles<kXRows, 1>(product, row, end, x_row);
  }

  static void multiply(const PackedProduct& product, int first, int end) {
    using Function = void(const PackedProduct&, int, int, int);
    Function* const kByRows[] = {multiply_tiles<1, 4>, multiply_tiles<2, 2>, multiply_tiles<3, 1>,
                                 multiply_tiles<4, 1>};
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
// Decoded values lack kFp4Factor, so the row takes it. A tiny row would lose bits by that, and a
// huge one takes more, so that its sums do not overflow before they meet their scales.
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
      const float size = bit_cast<float>(largest);
      const float factor = size < 0x1p-32f ? 1 : Avx2::kFp4Factor * (size > 0x1p100f ? 0x1p-8f : 1);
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
