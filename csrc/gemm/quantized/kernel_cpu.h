// The CPU's product, for any instruction set. A tile of weight rows is decoded in registers, one
// run at a time, and meets a tile of rows of `x`. Each result is kRun running sums, which are added
// up in a fixed order, so its bits depend on neither the tiles nor the width of a vector.
//
// `Isa` has these members. A run fills kRun / kLanes vectors, which are called its parts.
//   Floats, kLanes          a vector
//   kXRows, weight_rows(n)  the rows of `x` in a tile, and the weight rows that meet `n` of them
//   fma, sum                a * b + c, and the sum of a run's lanes
//   fp4_table, fp4          the 16 values times a scale, from it or from an Fp4Table, and a
//                           part's lookup in them
//   kFp4Factor              a power of two that those values lack
//   integers<kBits>         a part's unsigned codes as floats
//   counting                with 16 lanes, each lane's number
//   Shorts                  16-bit lanes
//   unpack<kBits, kTop>     a part's codes in them, between kTop copies of the sign and zeros
//   widen                   a part's float16s as floats
#pragma once

#include "gemm/quantized/integers_cpu.h"

namespace pco::gemm::quantized {
namespace {

// A decoder prepares each group's scale, and then gives the scaled values of a part.
// With kIsExact, kFp4Factor is applied to each value instead of the sum, which then cannot overflow
// before the true one does.
template <typename Isa, bool kIsExact>
struct E2M1Decoder {
  static constexpr int kBits = 4;
  static constexpr bool kIsInteger = false, kLooksUp = false;
  static constexpr float kFactor = kIsExact ? 1 : Isa::kFp4Factor;  // For the finished sum.
  using Scale = decltype(Isa::fp4_table(1.0f));

  static Scale prepare(float scale) { return Isa::fp4_table(scale); }
  static auto decode(const uint8_t* run, int part, Scale table) {
    if constexpr (kIsExact) {
      return Isa::fp4(run, part, Isa::kFp4Factor) * table;
    } else {
      return Isa::fp4(run, part, table);
    }
  }
};

// Moves a code's fields to those of a float16, which the CPU can convert. The two exponents have
// different biases, and kFactor makes up for that.
template <typename Isa, Element kElement>
struct HalfDecoder {
  static constexpr formats::Encoding kEncoding = formats::encoding_of(kElement);
  static constexpr int kBits = kEncoding.bits(), kExponent = kEncoding.exponent_bits;
  static constexpr float kFactor = 1 << (16 - (1 << (kExponent - 1)));
  static constexpr bool kIsInteger = false, kLooksUp = false;
  using Scale = float;
  using Shorts = typename Isa::Shorts;

  static Scale prepare(float scale) { return scale; }

  static auto decode(const uint8_t* run, int part, Scale scale) {
    constexpr int16_t kStep = 1 << (10 - kEncoding.mantissa_bits), kTopExponent = 0x7c00;
    const Shorts fields = Isa::template unpack<kBits, 5 - kExponent>(run, part);
    if constexpr (kExponent == 4 && kEncoding.reserved_codes == 1) {
      // Bit 14 is a copy of the sign, and adding a step flips it only for NaN. So the XOR clears it
      // for a number, and sets it for NaN.
      return Isa::widen(fields ^ ((fields + kStep) & 0x4000), part) * scale;
    } else if constexpr (kExponent < 5) {
      static_assert(kEncoding.reserved_codes == 0);
      constexpr auto kMask = static_cast<int16_t>(0x8000 | low_bits(10 + kExponent));
      return Isa::widen(fields & kMask, part) * scale;
    } else {
      const auto is_top = (fields & kTopExponent) == kTopExponent;
      if constexpr (kEncoding.reserved_codes > 0) {
        return Isa::widen(is_top ? ~Shorts{} : fields, part) * scale;  // All ones is NaN.
      } else {  // A float16 cannot hold these values, so half of each is added to itself.
        const Shorts halved = is_top ? fields ^ 0x400 : fields;
        return (Isa::widen(halved, part) + Isa::widen(is_top ? halved : Shorts{}, part)) * scale;
      }
    }
  }
};

// kGroupRuns is the runs in a group, whose scale has one byte unless the codes are integers. With
// 0, it serves any group and scale.
template <typename Isa, typename Decoder, int kGroupRuns>
struct Kernel {
  using Floats = typename Isa::Floats;
  static constexpr int kParts = kRun / Isa::kLanes, kRunBytes = kRun * Decoder::kBits / 8;
  static constexpr int kBlockBytes = 128 << 10;  // Of codes that stay in L2 while `x` passes.
  static constexpr int kPrefetchBytes = 4096;

  // Weight rows from `first` to `end`, times the tile of `x` that starts at `x_row`. With
  // kScalesSums, a scale multiplies its group's sums instead of each weight, which saves a fifth of
  // the instructions for long groups, but doubles the sums in registers.
  template <int kXRows, bool kScalesSums = false>
  static void multiply_tiles(const PackedProduct& product, int first, int end, int x_row) {
    constexpr int kRows = Isa::weight_rows(kXRows);
    const Operand& b = product.b;
    const uint8_t* all_codes = b.elements().of<uint8_t>(product.expert);
    const uint8_t* all_scales = b.scales().of<uint8_t>(product.expert);
    const int64_t scale_pitch = int64_t{b.row_groups} * size_of(b.scale_type);
    const float* byte_scales = product.byte_scales;
    const Fp4Table* fp4_tables = product.fp4_tables;
    const int64_t n_run = product.k / kRun;
    const int group_runs = kGroupRuns ? kGroupRuns : b.group_size / kRun;
    float* result = product.result + int64_t{x_row} * product.n;

    IntegerGroups<Decoder::kIsInteger ? kRows : 0> groups;

    for (int row = first; row < end; row += kRows) {
      if constexpr (Decoder::kIsInteger) groups.read(product, row, end);
      const uint8_t *codes[kRows], *scales[kRows];
      for (int r = 0; r < kRows; ++r) {  // A short tile repeats its last row.
        const int own = min(row + r, end - 1);
        codes[r] = all_codes + own * n_run * kRunBytes;
        scales[r] = all_scales + product.block_rows.divide(own) * scale_pitch;
      }
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(codes[kRows - 1]) + kPrefetchBytes;
      const auto* x = reinterpret_cast<const Floats*>(product.x + int64_t{x_row} * product.k);
      Floats sums[kRows][kXRows][kParts] = {};

      for (int64_t group = 0, run = 0; run < n_run; ++group) {
        const auto scale_of = [&](int r) {
          if constexpr (Decoder::kIsInteger) return groups.scale(r, group);
          return kGroupRuns || byte_scales ? byte_scales[scales[r][group]]
                                           : reinterpret_cast<const float*>(scales[r])[group];
        };
        typename Decoder::Scale scale[kRows];
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r) {
          if constexpr (Decoder::kIsInteger) {
            scale[r] = Decoder::prepare(kScalesSums ? 1 : scale_of(r), groups.zero(r, group));
          } else if constexpr (kGroupRuns) {
            scale[r] = Isa::fp4_table(fp4_tables[scales[r][group]]);
          } else {
            scale[r] = Decoder::prepare(kScalesSums ? 1 : scale_of(r));
          }
        }
        Floats group_sums[kRows][kXRows][kParts] = {};
        auto& own = kScalesSums ? group_sums : sums;
        const int n = kGroupRuns ? kGroupRuns : min<int64_t>(group_runs, n_run - run);
        for (int i = 0; i < n; ++i, ++run, x += kXRows * kParts) {
          for (int line = 0; line < kRows * kRunBytes; line += 64) {
            __builtin_prefetch(reinterpret_cast<void*>(ahead + run * kRows * kRunBytes + line));
          }
#pragma GCC unroll 16
          for (int part = 0; part < kParts; ++part) {
#pragma GCC unroll 16
            for (int r = 0; r < kRows; ++r) {
              const Floats values = Decoder::decode(codes[r] + run * kRunBytes, part, scale[r]);
#pragma GCC unroll 16
              for (int m = 0; m < kXRows; ++m) {
                own[r][m][part] = Isa::fma(values, x[m * kParts + part], own[r][m][part]);
              }
            }
          }
        }
#pragma GCC unroll 32
        for (int i = 0; kScalesSums && i < kRows * kXRows * kParts; ++i) {
          const int r = i / (kXRows * kParts), m = i / kParts % kXRows, part = i % kParts;
          sums[r][m][part] = Isa::fma(own[r][m][part], scale_of(r) - Floats{}, sums[r][m][part]);
        }
      }

#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
        for (int m = 0; m < kXRows; ++m) {
          result[int64_t{m} * product.n + min(row + r, end - 1)] =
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
    if constexpr (kGroupRuns == 0 && !Decoder::kLooksUp) {
      if (product.n_row <= kIndependentRows && product.b.group_size >= 4 * kRun) {
        return multiply_tiles<kXRows, true>(product, first, end, x_row);
      }
    }
    multiply_tiles<kXRows>(product, first, end, x_row);
  }

  static void multiply(const PackedProduct& product, int first, int end) {
    const int64_t group_bytes =
        max<int64_t>(int64_t{product.k} / kRun * kRunBytes, 1) * kRowsTogether;
    const int block = ceil_div(kBlockBytes, group_bytes) * kRowsTogether;
    for (int row = first; row < end; row += block) {
      for (int x_row = 0; x_row < product.n_row; x_row += Isa::kXRows) {
        multiply_up_to<Isa::kXRows>(product, row, min(row + block, end), x_row);
      }
    }
  }
};

// Calls `function` with a kernel's kGroupRuns for FP4 codes: 1 for nvfp4, 2 for mxfp4, or else 0.
template <typename Function>
void visit_fp4_group_runs(const PackedProduct& product, Function function) {
  if (product.byte_scales && product.b.group_size == kRun)
    return function(std::integral_constant<int, 1>{});
  if (product.byte_scales && product.b.group_size == 2 * kRun && product.k % (2 * kRun) == 0)
    return function(std::integral_constant<int, 2>{});
  function(std::integral_constant<int, 0>{});
}

template <typename Isa, bool kIsExact>
void multiply_fp4(const PackedProduct& product, int first, int end) {
  visit_fp4_group_runs(product, [&](auto runs) {
    Kernel<Isa, E2M1Decoder<Isa, kIsExact>, decltype(runs)::value>::multiply(product, first, end);
  });
}

// For some columns of a result of this width.
inline bool are_finite(const PackedProduct& product, int width, int first, int end) {
  int has_inf_or_nan = 0;  // A bool would not vectorize.
  for (int64_t row = 0; row < product.n_row; ++row) {
    const float* results = product.result + row * width;
    for (int i = first; i < end; ++i) has_inf_or_nan |= results[i] - results[i] != 0;
  }
  return !has_inf_or_nan;
}

// Finds the element in kEncodings, from kIndex on, and calls `function` with it as a constant.
template <size_t kIndex = 0, typename Function>
void visit_encoding(Element element, Function function) {
  constexpr Element kElement = formats::kEncodings[kIndex].element;
  if constexpr (kIndex + 1 < std::size(formats::kEncodings)) {
    if (element != kElement) return visit_encoding<kIndex + 1>(element, function);
  }
  function(std::integral_constant<Element, kElement>{});
}

template <typename Isa>
void multiply_rows(const PackedProduct& product, int first, int end) {
  visit_encoding(product.b.element, [&](auto element) {
    if constexpr (decltype(element)::value == Element::kE2M1) {
      multiply_fp4<Isa, false>(product, first, end);
      if constexpr (Isa::kFp4Factor != 1) {
        if (!are_finite(product, product.n, first, end))
          multiply_fp4<Isa, true>(product, first, end);
      }
    } else if constexpr (formats::is_integer(decltype(element)::value)) {
      using Decoder = IntegerDecoder<Isa, formats::kBitsOf<decltype(element)::value>>;
      if constexpr (Decoder::kLooksUp) {
        if (product.b.group_size == 2 * kRun && product.k % (2 * kRun) == 0)
          return Kernel<Isa, Decoder, 2>::multiply(product, first, end);
      }
      Kernel<Isa, Decoder, 0>::multiply(product, first, end);
    } else {
      Kernel<Isa, HalfDecoder<Isa, decltype(element)::value>, 0>::multiply(product, first, end);
    }
  });
}

template <int kXRows>
void pack_in_tiles(const Product& product, Rows rows, float* packed) {
  pack_tiles(product, rows, kXRows, packed);
}

}  // namespace
}  // namespace pco::gemm::quantized
