// A few rows times 4-bit integers, or FP4 with one-byte scales, for AVX2. Instructions are the
// limit, and most of a float kernel's only turn codes into floats. This one multiplies bytes
// instead.
//
// A step takes 64 columns, with eight of one group in each lane. Those eight of `x` are written as
// 24-bit integers times one power of two, so the largest keeps all but the last bit of a float32.
// Their three bytes meet the codes one after the other, and the lane's sum is exact. A result's
// bits do not depend on the tile.
#pragma once

#include "gemm/quantized/avx2_cpu.h"

namespace pco::gemm::quantized {
namespace {

using Ints = cpu::Avx2::Ints;

constexpr int kValueOffset = 12;  // One side of a product of bytes must be unsigned.
// Each row of `x` is scaled to below this, so that a lane's sum times any scale is finite.
constexpr float kRowSize = 0x1p-8f;

// One step of a row of `x`.
struct NibbleStep {
  __m256i bytes[3][2];  // From the lowest byte to the highest, for the even and the odd columns.
  Ints correction;    // What takes kValueOffset out of a lane's sum. For integers, its sum of `x`.
  Avx2::Floats unit;  // What 1 stands for in each lane.
};
static_assert(sizeof(NibbleStep) == kNibbleStep * sizeof(float));

constexpr int kPrefetchBytes = 2048;  // Past the next tile's start.

// Weights are read once, so they need not push the rest of a step's data out of the caches.
void prefetch(const uint8_t* from, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + ahead), 0,
                     /*locality=*/0);
}

// A tile holds the scales of kRows weight rows, and says what their codes stand for:
//   read            moves it to these rows
//   first_group     of a step
//   values          the unsigned bytes that meet `x`
//   as_floats       the lanes' sums, without the offset of those values
//   scale, kFactor  each lane's scale, and the factor that it lacks
template <ScaleType kScaleType, int kRows>
struct Fp4Tile {
  using Floats = cpu::Avx2::Vector;
  using Words = Avx2::Words;
  static constexpr int kGroup = formats::scheme_with(4, kScaleType).group_size;
  using Halves = HalfDecoder<Avx2, Element::kE4M3>;
  static constexpr float kFactor = kScaleType == ScaleType::kE4M3 ? Halves::kFactor : 1;

  alignas(32) float scales[kRows * kMaxNibbleDepth / kRun];  // A step may load two unused ones.

  void read(const PackedProduct& product, int row) {
    const int64_t n_group = product.k / kGroup;
    const uint8_t* bytes = product.b.scales().of<uint8_t>(product.expert) + row * n_group;
    decode_scales(product, bytes, kRows * n_group, scales);
    for (int line = 0; line < kRows * n_group; line += 64) {
      prefetch(bytes, kRows * n_group + kPrefetchBytes / 8 + line);
    }
  }

  static int64_t first_group(int64_t step) { return step * (kNibbleStep / kGroup); }
  static __m256i values(Words codes) { return Avx2::twice_fp4<kValueOffset>(codes); }
  static Floats as_floats(Words sums, const NibbleStep& x, int, int64_t) {
    return _mm256_cvtepi32_ps(__m256i(sums + Words(x.correction))) * x.unit;
  }

  Floats scale(int r, int64_t group, uint64_t k) const {
    const auto* four = reinterpret_cast<const __m128*>(scales + group + r * (k / kGroup));
    return _mm256_permutevar_ps(_mm256_broadcast_ps(four), __m256i(Avx2::kLane * 8 / kGroup));
  }

  // Writes the values of some scales, divided by kFactor.
  static void decode_scales(const PackedProduct& product, const uint8_t* bytes, int count,
                            float* values) {
    for (int i = 0; count < kRun && i < count; ++i) {
      values[i] = product.byte_scales[bytes[i]] / kFactor;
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
};

// With kHasPairs, a step has two groups. Otherwise it lies within one.
template <bool kHasPairs, int kRows>
struct IntegerTile {
  using Words = Avx2::Words;
  static constexpr float kFactor = 2;  // They are not doubled.

  IntegerGroups<kRows> groups;
  Divisor group_steps{1};

  void read(const PackedProduct& product, int row) {
    groups.read(product, row, row + kRows);
    if (!kHasPairs && group_steps.value() * kNibbleStep != product.b.group_size) {
      group_steps = Divisor(product.b.group_size / kNibbleStep);
    }
  }

  int64_t first_group(int64_t step) const {
    return kHasPairs ? 2 * step : group_steps.divide_small(step);
  }
  static __m256i values(Words codes) { return __m256i(codes); }

  // In integers, a large zero point would overflow.
  Avx2::Floats as_floats(Words sums, const NibbleStep& x, int r, int64_t group) const {
    return _mm256_fnmadd_ps(spread(&groups.zero(r, group)), Avx2::Floats(x.correction),
                            _mm256_cvtepi32_ps(__m256i(sums)) * x.unit);
  }

  Avx2::Floats scale(int r, int64_t group, uint64_t) const {
    return spread(&groups.scale(r, group));
  }

  static Avx2::Floats spread(const float* from) {
    const Avx2::Floats first = _mm256_broadcast_ss(from);
    return kHasPairs ? _mm256_blend_ps(first, _mm256_broadcast_ss(from + 1), 0xf0) : first;
  }
};

template <auto kKind, template <decltype(kKind), int> class Tile>
struct Nibbles {
  using Floats = cpu::Avx2::Vector;
  using Words = Avx2::Words;

  // `codes` point into the tile's first row.
  template <int kRows, int kXRows>
  static void add_step(const uint8_t* codes, const Tile<kKind, kRows>& tile, int64_t group,
                       uint64_t k, const NibbleStep* x, Floats (&totals)[kRows * kXRows]) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const auto both =
          Words(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes + r * (k / 2))));
      const __m256i even = tile.values(both & 0x0f0f0f0f);
      const __m256i odd = tile.values(both >> 4 & 0x0f0f0f0f);
      const Floats scale = tile.scale(r, group, k);
#pragma GCC unroll 4
      for (int m = 0; m < kXRows; ++m) {
        const NibbleStep& own = x[m * (k / kNibbleStep)];
        const auto dot = [&](int byte, int16_t factor) {
          const __m256i fours = _mm256_add_epi16(_mm256_maddubs_epi16(even, own.bytes[byte][0]),
                                                 _mm256_maddubs_epi16(odd, own.bytes[byte][1]));
          return Words(_mm256_madd_epi16(fours, _mm256_set1_epi16(factor)));
        };
        const Words sums = dot(0, 1) + dot(1, 256) + (dot(2, 1) << 16);
        Floats& total = totals[r * kXRows + m];
        total = Avx2::fma(tile.as_floats(sums, own, r, group), scale, total);
      }
    }
  }

  // In tiles of kRows weight rows, and then of one.
  template <int kXRows, int kRows>
  static void multiply_tiles(const PackedProduct& product, int row, int end, int x_row) {
    const int64_t k = product.k;
    const uint8_t* codes = product.b.elements().of<uint8_t>(product.expert) + row * k / 2;
    const auto* x = reinterpret_cast<const NibbleStep*>(product.x + x_row * k);
    const float* sizes = product.x + product.n_row * k + x_row;
    Tile<kKind, kRows> tile;
    for (; row + kRows <= end; row += kRows, codes += kRows * k / 2) {
      tile.read(product, row);
      Floats totals[kRows * kXRows] = {};
      for (int64_t step = 0; step < k / kNibbleStep; ++step) {
        for (int line = 0; line < kRows * 32; line += 64) {
          prefetch(codes, kRows * (k / 2 + 32 * step) + kPrefetchBytes + line);
        }
        add_step<kRows, kXRows>(codes + 32 * step, tile, tile.first_group(step), k, x + step,
                                totals);
      }
      Floats all[8] = {};  // If `totals` had an address, it would leave the registers.
#pragma GCC unroll 4
      for (int i = 0; i < kRows * kXRows; ++i) all[i] = totals[i];
      float sums[8];  // The doubled values make up for the 2 in `pack_for_nibbles`.
      cpu::Avx2::sum_each(all, sums);
#pragma GCC unroll 4
      for (int i = 0; i < kRows * kXRows; ++i) {
        product.result[int64_t{x_row + i % kXRows} * product.n + row + i / kXRows] =
            sums[i] * (double{sizes[i % kXRows]} * tile.kFactor / kRowSize);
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
    return Nibbles<ScaleType::kE4M3, Fp4Tile>::multiply(product, first, end);
  }
  Nibbles<ScaleType::kE8M0, Fp4Tile>::multiply(product, first, end);
}

void multiply_integer_nibbles(const PackedProduct& product, int first, int end) {
  if (product.b.group_size < kNibbleStep)
    return Nibbles<true, IntegerTile>::multiply(product, first, end);
  Nibbles<false, IntegerTile>::multiply(product, first, end);
}

// `x` is 8 x 8, with a lane's columns in each of its rows.
template <bool kHasZeros>
NibbleStep as_integers(Avx2::Floats (&x)[8]) {
  using Floats = Avx2::Floats;
  Avx2::transpose(x);
  Floats largest = _mm256_set1_ps(0x1p-100f);
  for (const Floats column : x) largest = _mm256_max_ps(largest, Floats(Ints(column) & INT32_MAX));
  // The factor leaves room for the lower bytes to borrow from the highest.
  const Ints binade = Ints(largest * (1 + 0x1p-7f)) & 0x7f800000;
  NibbleStep step{};
  step.unit = Floats(binade - (22 << 23));
  const auto inverse = Floats((254 << 23) - Ints(step.unit));
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    const auto whole = Ints(_mm256_cvtps_epi32(x[i] * inverse));
    step.correction += whole;
    const auto signed_bytes = Avx2::Words((whole + 0x8080) ^ 0x8080);
#pragma GCC unroll 3
    for (int byte = 0; byte < 3; ++byte) {
      step.bytes[byte][i % 2] |= __m256i((signed_bytes >> 8 * byte & 0xff) << i / 2 * 8);
    }
  }
  const Floats total = _mm256_cvtepi32_ps(__m256i(step.correction)) * step.unit;
  step.correction = kHasZeros ? Ints(total) : -kValueOffset * step.correction;
  return step;
}

// After all rows comes each one's size: the power of two at or below its largest element. A row
// that is not finite gets NaN for that.
template <bool kHasZeros>
void pack_for_nibbles(const Product& product, Rows rows, float* packed) {
  const int64_t k = product.k;
  visit_up_to_float32(product.type, [&](auto element) {
    for (int row = 0; row < rows.count; ++row) {
      const auto* from = product.a_data<decltype(element)>() + (rows.first + row) * k;
      uint32_t largest = bit_cast<uint32_t>(FLT_MIN);
      for (int64_t i = 0; i < k; ++i) largest = max(largest, formats::magnitude_bits(from[i]));
      const bool is_finite = largest < formats::kExponentBits;
      const float size = bit_cast<float>(largest & formats::kExponentBits);
      packed[rows.count * k + row] = is_finite ? size : NAN;
      auto* steps = reinterpret_cast<NibbleStep*>(packed + row * k);
      for (int64_t left = 0; left < k; left += kNibbleStep) {
        Avx2::Floats square[8] = {};
        for (int i = 0; is_finite && i < 8; ++i) {
          square[i] = cpu::Avx2::load(from + left + 8 * i) * (1 / size) * (kRowSize / 2);
        }
        *steps++ = as_integers<kHasZeros>(square);
      }
    }
  });
}

}  // namespace
}  // namespace pco::gemm::quantized
