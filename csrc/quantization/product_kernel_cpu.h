// The CPU's product, for any instruction set. A tile of weight rows is decoded in registers, one
// run at a time, and meets a tile of rows of `x`. Each result is kRun running sums, which are added
// up in a fixed order, so its bits depend on neither the tiles nor the width of a vector.
//
// `Isa` has these members. A run fills kRun / kLanes vectors, which are called its parts.
//   Floats, kLanes          a vector
//   kXRows, weight_rows(n)  the rows of `x` in a tile, and the weight rows that meet `n` of them
//   fma, sum                a * b + c, and the sum of a run's lanes
//   fp4_table, fp4          the 16 values times a scale, and a part's lookup in them
//   e4m3                    a part's values, divided by kE4M3Factor
//   unpack<kBits>           a part's codes, each in the top bits of a word
#pragma once

#include "quantization/product_cpu.h"

namespace pco::quantization {
namespace {

// A decoder prepares each group's scale, and then gives the scaled values of a part.
template <typename Isa>
struct Fp4Decoder {
  static constexpr int kBits = 4;
  static constexpr float kFactor = 1;  // For the finished sum.
  using Scale = decltype(Isa::fp4_table(1));

  explicit Fp4Decoder(const Format&) {}
  static Scale prepare(float scale) { return Isa::fp4_table(scale); }
  auto decode(const uint8_t* run, int part, Scale table) const {
    return Isa::fp4(run, part, table);
  }
};

template <typename Isa>
struct E4M3Decoder {
  static constexpr int kBits = 8;
  static constexpr float kFactor = kE4M3Factor;
  using Scale = float;

  explicit E4M3Decoder(const Format&) {}
  static Scale prepare(float scale) { return scale; }
  auto decode(const uint8_t* run, int part, Scale scale) const {
    return Isa::e4m3(run, part) * scale;
  }
};

template <typename Isa, int kWidth>
struct AnyDecoder {
  static constexpr int kBits = kWidth;
  static constexpr float kFactor = 1;
  using Scale = float;

  explicit AnyDecoder(const Format& format) : codec(format) {}
  static Scale prepare(float scale) { return scale; }
  auto decode(const uint8_t* run, int part, Scale scale) const {
    uint32_t tops[Isa::kLanes];
    float values[Isa::kLanes];
    Isa::template unpack<kBits>(run, part, tops);
#pragma omp simd
    for (int i = 0; i < Isa::kLanes; ++i) values[i] = codec.decode<kBits>(tops[i]);
    typename Isa::Floats vector;
    std::memcpy(&vector, values, sizeof(vector));
    return vector * scale;
  }

  Codec codec;
};

// kGroupRuns is the runs in a group that has a one-byte scale. With 0, it serves any group and
// scale.
template <typename Isa, typename Decoder, int kGroupRuns>
struct Kernel {
  using Floats = typename Isa::Floats;
  static constexpr int kParts = kRun / Isa::kLanes, kRunBytes = kRun * Decoder::kBits / 8;
  static constexpr int kBlockBytes = 128 << 10;  // Of codes that stay in L2 while `x` passes.
  static constexpr int kPrefetchBytes = 4096;

  // Weight rows from `first` to `end`, times the tile of `x` that starts at `x_row`.
  template <int kXRows>
  static void multiply_tiles(const PackedProduct& product, int first, int end, int x_row) {
    constexpr int kRows = Isa::weight_rows(kXRows);
    const Weights weights = product.weights;
    const Decoder decoder(weights.format);
    const float* byte_scales = product.byte_scales;
    const int64_t n_run = weights.depth / kRun;
    const int group_runs = kGroupRuns ? kGroupRuns : weights.group_size / kRun;
    float* result = product.result + int64_t{x_row} * weights.n_row;

    for (int row = first; row < end; row += kRows) {
      const uint8_t *codes[kRows], *scales[kRows];
      for (int r = 0; r < kRows; ++r) {  // A short tile repeats its last row.
        codes[r] = weights.codes_of(product.expert, min(row + r, end - 1));
        scales[r] = weights.scales_of(product.expert, min(row + r, end - 1));
      }
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(codes[kRows - 1]) + kPrefetchBytes;
      const auto* x = reinterpret_cast<const Floats*>(product.x + int64_t{x_row} * weights.depth);
      Floats sums[kRows][kXRows][kParts] = {};

      for (int64_t group = 0, run = 0; run < n_run; ++group) {
        typename Decoder::Scale scale[kRows];
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r) {
          scale[r] = Decoder::prepare(kGroupRuns || byte_scales
                                          ? byte_scales[scales[r][group]]
                                          : reinterpret_cast<const float*>(scales[r])[group]);
        }
        const int n = kGroupRuns ? kGroupRuns : min<int64_t>(group_runs, n_run - run);
        for (int i = 0; i < n; ++i, ++run, x += kXRows * kParts) {
          __builtin_prefetch(reinterpret_cast<void*>(ahead + run * kRows * kRunBytes));
#pragma GCC unroll 16
          for (int part = 0; part < kParts; ++part) {
#pragma GCC unroll 16
            for (int r = 0; r < kRows; ++r) {
              const Floats values = decoder.decode(codes[r] + run * kRunBytes, part, scale[r]);
#pragma GCC unroll 16
              for (int m = 0; m < kXRows; ++m) {
                sums[r][m][part] = Isa::fma(values, x[m * kParts + part], sums[r][m][part]);
              }
            }
          }
        }
      }

#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
        for (int m = 0; m < kXRows; ++m) {
          result[int64_t{m} * weights.n_row + min(row + r, end - 1)] =
              Isa::sum(sums[r][m]) * Decoder::kFactor;
        }
      }
    }
  }

  // The same, for as many rows of `x` as are left, up to kXRows.
  template <int kXRows>
  static void multiply_up_to(const PackedProduct& product, int first, int end, int x_row) {
    if constexpr (kXRows > 1) {
      if (product.n_row - x_row < kXRows) {
        return multiply_up_to<kXRows - 1>(product, first, end, x_row);
      }
    }
    multiply_tiles<kXRows>(product, first, end, x_row);
  }

  static void multiply(const PackedProduct& product, int first, int end) {
    const int64_t group_bytes = max<int64_t>(product.weights.row_bytes(), 1) * kRowsTogether;
    const int block = ceil_div(kBlockBytes, group_bytes) * kRowsTogether;
    for (int row = first; row < end; row += block) {
      for (int x_row = 0; x_row < product.n_row; x_row += Isa::kXRows) {
        multiply_up_to<Isa::kXRows>(product, row, min(row + block, end), x_row);
      }
    }
  }
};

template <typename Isa>
void multiply_rows(const PackedProduct& product, int first, int end) {
  const Weights& weights = product.weights;
  const Format& format = weights.format;
  const auto has_byte_scale_for = [&](int size) {
    return product.byte_scales && weights.group_size == size && weights.depth % size == 0;
  };
  auto* multiply = Kernel<Isa, AnyDecoder<Isa, 8>, 0>::multiply;
  if (format.bits() == 4) {
    multiply = Kernel<Isa, Fp4Decoder<Isa>, 0>::multiply;
    if (has_byte_scale_for(kRun)) multiply = Kernel<Isa, Fp4Decoder<Isa>, 1>::multiply;
    if (has_byte_scale_for(2 * kRun)) multiply = Kernel<Isa, Fp4Decoder<Isa>, 2>::multiply;
  } else if (format.bits() == 6) {
    multiply = Kernel<Isa, AnyDecoder<Isa, 6>, 0>::multiply;
  } else if (format.bits() == 12) {
    multiply = Kernel<Isa, AnyDecoder<Isa, 12>, 0>::multiply;
  } else if (format.exponent_bits == 4 && format.reserved_codes == 1) {
    multiply = Kernel<Isa, E4M3Decoder<Isa>, 0>::multiply;
  }
  multiply(product, first, end);
}

}  // namespace
}  // namespace pco::quantization
