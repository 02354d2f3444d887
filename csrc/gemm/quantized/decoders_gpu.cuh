// Decodes codes into the pairs of 16-bit floats that tensor cores take, in about four instructions
// a pair. Every decoder has these members:
//
//   load(work, type, row, column)        what is stored for the kScaledColumns that hold `column`
//   factors(work, type, stored)          the same, ready for `decode`
//   selector(i)                          what `decode` takes to give the i-th pair of its words
//   decode(first, second, selector,      a pair of weights, from the first or the second run. Eight
//          factors, run)                 codes are two words, or in 4 bits the first alone.
//   decode_down(codes, byte, i,          a pair from one column of two rows, with the factors of
//               factors, run)            both. Each half of `codes` has 16 bits of a row. The
//               column
//                                        is their i-th, or in 4 bits the i-th of that byte.
//   kSumFactor                           what the finished sums must be multiplied by
#pragma once

#include "gemm/quantized/pairs_gpu.cuh"
#include "gemm/quantized/tiles_gpu.cuh"

namespace pco::gemm::quantized {

struct StoredScales {
  uint32_t scales, zero;
};

// It also fetches the neighbours into the L2 cache, for the next steps along K.
template <int kBytes>
__device__ inline uint32_t load_ahead(const uint8_t* row, uint32_t index) {
  const uint8_t* from = row + kBytes * index;
  uint32_t stored;
  if (kBytes == 4) {
    asm volatile("ld.global.L2::256B.u32 %0, [%1];" : "=r"(stored) : "l"(from));
  } else if (kBytes == 2) {
    asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=r"(stored) : "l"(from));
  } else {
    asm volatile("ld.global.L2::256B.u8 %0, [%1];" : "=r"(stored) : "l"(from));
  }
  return stored;
}

// For e4m3 and e2m1. A code's fields are moved into a float's, which gives its value times a tiny
// power of two. The multiplication by the scale then makes up for that.
template <typename T, Element kElement>
class FloatPairs {
  using P = Pairs<T>;
  // The whole difference of the biases would overflow a scale. In bfloat16, a part of it is left
  // for the finished sums. In float16, 4-bit codes get a part in a multiplication of their own.
  static constexpr int kGap = P::kBias - ((1 << (formats::kExponentBitsOf<kElement> - 1)) - 1);
  static constexpr int kForSums = P::kIsBFloat16 ? 48 : 0;
  static constexpr int kForCodes = !P::kIsBFloat16 && kElement == Element::kE2M1 ? 12 : 0;
  static constexpr int kForScales = kGap - kForSums - kForCodes;

 public:
  static constexpr int kBits = formats::kBitsOf<kElement>;
  static constexpr bool kIsInteger = false;
  static constexpr float kSumFactor = uint64_t{1} << kForSums;

  __device__ static StoredScales load(const Tiled& work, ScaleType type, const RowScales& row,
                                      uint32_t column) {
    if (type == ScaleType::kFloat32)
      return {load_ahead<4>(row.scales, work.group_size.divide_small(column))};
    if (type == ScaleType::kE4M3) return {load_ahead<2>(row.scales, column / kScaledColumns)};
    return {load_ahead<1>(row.scales, column / kScaledColumns)};
  }

  // The multipliers of the first and the second run.
  __device__ static uint32_t factors(const Tiled&, ScaleType type, StoredScales stored) {
    const uint32_t bits = stored.scales;
    if (type == ScaleType::kE4M3) {
      const uint32_t tiny = move_fields<Element::kE4M3>(pick_bytes(bits, 0, pair_of_bytes(0, 1)));
      const uint32_t nans = pick_bytes((bits & 0x7f7f) + 0x0101, 0, 0x9988);
      const uint32_t scales = P::multiply(tiny, P::power_of_two(P::kBias - 7));
      return P::multiply(scales, P::power_of_two(kForScales)) | nans;
    }
    const float scale = bit_cast<float>(type == ScaleType::kE8M0 ? bits << 23 : bits);
    const float scaled = scale * bit_cast<float>((127 + kForScales) << 23);
    return P::round(scaled, scaled);
  }

  // The same for scales in e4m3, times an outer scale. It needs Hopper.
  __device__ static uint32_t factors_times(StoredScales stored, float outer) {
    const float scaled = outer * bit_cast<float>((127 + kForScales) << 23);
    float first, second;
    asm("{.reg .b32 both; .reg .b16 l, h; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {l, h}, both;"
        "cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(first), "=f"(second)
        : "h"(static_cast<uint16_t>(stored.scales)));
    return P::round(first * scaled, second * scaled);
  }

  PCO_HOST_DEVICE static constexpr uint32_t selector(int i) {
    return kBits == 8 ? pair_of_bytes(2 * i, 2 * i + 1) : pair_of_bytes(i, 4 + i);
  }

  __device__ static uint32_t decode(uint32_t first, uint32_t second, uint32_t selector,
                                    uint32_t factors, int run) {
    return scaled(
        kBits == 8 ? pick_bytes(first, second, selector) : pick_bytes(first << 4, first, selector),
        P::repeat(factors, run));
  }

  __device__ static uint32_t decode_down(uint32_t codes, uint32_t byte, int i, uint2 factors,
                                         uint32_t run) {
    if (kBits == 8) byte = i;
    return scaled(
        pick_bytes(kBits == 4 && i == 0 ? codes << 4 : codes, 0, pair_of_bytes(byte, 2 + byte)),
        P::halves(factors, run));
  }

 private:
  __device__ static uint32_t scaled(uint32_t bytes, uint32_t scales) {
    uint32_t pair = move_fields<kElement>(bytes);
    if (kForCodes) pair = P::multiply(pair, P::power_of_two(kForCodes));
    return P::multiply(pair, scales);
  }

  // From two sign-extended bytes, whose top bits are the codes.
  template <Element kCode>
  __device__ static uint32_t move_fields(uint32_t bytes) {
    constexpr int kCodeBits = formats::kBitsOf<kCode>;
    constexpr int kShift = P::kMantissaBits - 7 + formats::kExponentBitsOf<kCode>;
    constexpr uint32_t kMagnitude = low_bits(kCodeBits - 1) << (8 - kCodeBits);
    return bytes << kShift & (0x8000 | kMagnitude << kShift) * 0x10001u;
  }
};

// For integers. A code goes into the low bits of a float, and one fused multiply-add then gives its
// exact distance from the zero point. An odd 4-bit code stays in the high half of its byte.
//
// In bfloat16, the bits of any number up to 255 stand for that number times 2^-133. In float16, the
// code is added to a base whose place at the code's lowest bit is worth 1.
template <typename T, int kBits_>
class IntegerPairs {
  using P = Pairs<T>;
  static constexpr int kOddShift = 8 - kBits_;
  // The distance is divided by 2^kForScales, and the scale multiplied. In float16, that keeps small
  // scales from being subnormal.
  static constexpr int kForScales = P::kIsBFloat16 ? 6 : kBits_ - 1;

 public:
  static constexpr int kBits = kBits_;
  static constexpr bool kIsInteger = true;
  static constexpr float kSumFactor = 1;

  __device__ static StoredScales load(const Tiled& work, ScaleType type, const RowScales& row,
                                      uint32_t column) {
    const uint32_t group = work.group_size.divide_small(column);
    return {type == ScaleType::kFloat32 ? load_ahead<4>(row.scales, group)
                                        : load_ahead<2>(row.scales, group),
            work.has_zeros() ? load_ahead<1>(row.zeros, group) : 1 << (kBits - 1)};
  }

  // The scale, and the negated zero point.
  __device__ static uint32_t factors(const Tiled& work, ScaleType type, StoredScales stored) {
    constexpr float kFactor = 1 << kForScales;
    return P::round(scale_of(work, type, stored) * kFactor, stored.zero * (-1 / kFactor));
  }

  __device__ static float scale_of(const Tiled& work, ScaleType type, StoredScales stored) {
    if (type == ScaleType::kFloat32) return bit_cast<float>(stored.scales);
    return formats::half_scale(work.b[0].scale_type, stored.scales);
  }

  PCO_HOST_DEVICE static constexpr uint32_t selector(int i) {
    return kBits == 8 ? pair_of_bytes(2 * i, 2 * i + 1) : pair_of_bytes(i, i);
  }

  __device__ static uint32_t decode(uint32_t first, uint32_t second, uint32_t selector,
                                    uint32_t factors, int) {
    return scaled<kOddShift>(pick_bytes(first, kBits == 8 ? second : 0, selector),
                             P::repeat(factors, 0), P::repeat(factors, 1));
  }

  __device__ static uint32_t decode_down(uint32_t codes, uint32_t byte, int i, uint2 factors,
                                         uint32_t) {
    const int first = kBits == 8 ? 8 * i : 8 * byte + 4 * i;
    return scaled<0>(codes >> first, P::halves(factors, 0), P::halves(factors, 1));
  }

 private:
  // The codes are in the lowest bits of both halves, but the second is `kShift` further up.
  template <int kShift>
  __device__ static uint32_t scaled(uint32_t pair, uint32_t scales, uint32_t offsets) {
    pair &= low_bits(kBits) | low_bits(kBits) << (16 + kShift);
    uint32_t unit;
    if constexpr (P::kIsBFloat16) {
      unit = P::powers_of_two(133 - kForScales, 133 - kForScales - kShift);
    } else {
      constexpr uint32_t kBases = P::powers_of_two(10, 10 - kShift);
      unit = P::power_of_two(-kForScales);
      pair |= kBases;
      offsets = P::fma(kBases | P::kSigns, unit, offsets);
    }
    return P::multiply(P::fma(pair, unit, offsets), scales);
  }
};

// A quarter faster for 4 bits in bfloat16, if a thread takes all pairs of its words. One addition
// moves four codes so that their zero point is a multiple of 16. That times the scale is exact, so
// a single fused multiply-add gives the weights.
struct NibblePairs : IntegerPairs<BFloat16, 4> {
  using P = Pairs<BFloat16>;
  static constexpr float kSumFactor = 0x1p48f;

  struct Factors {
    uint32_t shift, scale, offset;
  };

  __device__ static Factors factors(const Tiled& work, ScaleType type, StoredScales stored) {
    const float scale = scale_of(work, type, stored) * 0x1p85f;  // 2^133 / kSumFactor
    const uint32_t shift = -stored.zero & 15, scales = P::round(scale, scale);
    const uint32_t zero = (stored.zero + shift) * 0x10001 + P::kSigns;
    return {shift * 0x01010101, scales, P::multiply(zero, scales)};
  }

  // The signs of these small bytes give the bytes of zeros.
  PCO_HOST_DEVICE static constexpr uint32_t selector(int i) { return pair_of_bytes(i, 4 + i); }

  __device__ static uint32_t decode(uint32_t codes, uint32_t, uint32_t selector, Factors factors,
                                    int) {
    const uint32_t odd = codes & 0xf0f0f0f0;
    const uint32_t pair =
        pick_bytes(codes - odd + factors.shift, (odd >> 4) + factors.shift, selector);
    return P::fma(pair, factors.scale, factors.offset);
  }
};

// For weights that are 16-bit floats already, and have no scales.
struct PlainPairs {
  static constexpr int kBits = 16;
  static constexpr bool kIsInteger = false;
  static constexpr float kSumFactor = 1;

  __device__ static uint32_t factors(const Tiled&, ScaleType, StoredScales) { return 0; }
};

// Calls `function` with the `type` that a decoder's functions take, as a compile-time constant. For
// integers, kFloat16 stands for both types of that size. Choosing the size at run time would make a
// load wait for the one that was not chosen.
#pragma nv_exec_check_disable
template <typename Decoder, typename Function>
PCO_HOST_DEVICE void visit_scales(ScaleType type, Function function) {
  using S = ScaleType;
  if constexpr (Decoder::kIsInteger) {
    if (type == S::kFloat32) return function(std::integral_constant<S, S::kFloat32>{});
    function(std::integral_constant<S, S::kFloat16>{});
  } else {
    visit_scale_type(type, [&](auto constant) {
      if constexpr (formats::scheme_with(Decoder::kBits, decltype(constant)::value).name != nullptr)
        function(constant);
    });
  }
}

// Calls `function` with a value of the 16-bit type, and the decoder of the product's `b`.
template <typename Function>
void visit_decoder(const Product& product, Function function) {
  visit_bool(product.type == FloatType::kBFloat16, [&](auto is_bfloat16) {
    using T = std::conditional_t<decltype(is_bfloat16)::value, BFloat16, Float16>;
    switch (product.b[0].element) {
      case Element::kE2M1:
        return function(T{}, FloatPairs<T, Element::kE2M1>{});
      case Element::kE4M3:
      case Element::kE4M3Full:  // The decoder reads e4m3's NaN as a number anyway.
        return function(T{}, FloatPairs<T, Element::kE4M3>{});
      case Element::kUInt4:
        return function(T{}, IntegerPairs<T, 4>{});
      case Element::kUInt8:
        return function(T{}, IntegerPairs<T, 8>{});
      default:
        throw DeviceError("tensor cores have no decoder for these codes");
    }
  });
}

}  // namespace pco::gemm::quantized
