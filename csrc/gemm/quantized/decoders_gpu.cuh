// Decodes e4m3 and e2m1 codes into the pairs of 16-bit floats that tensor cores take, in four
// instructions a pair. A code's fields are moved into a float's, which gives its value times a tiny
// power of two. The multiplication by the scale then makes up for that.
#pragma once

#include "gemm/quantized/tiles_gpu.cuh"

namespace pco::gemm::quantized {

// Each digit of `selector` picks a byte of `low` and `high`. From 8 on, it picks that byte's sign.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

// The selector that sign-extends two bytes to a pair.
PCO_HOST_DEVICE constexpr uint32_t pair_of_bytes(uint32_t first, uint32_t second) {
  return 0x8080 + first * 0x11 + second * 0x1100;
}

// The scales of a row's kScaledColumns that hold `column`, as they are stored.
__device__ inline uint32_t load_scales(ScaleType type, const uint8_t* row, uint32_t column,
                                       const Divisor& group_size) {
  const uint32_t index =
      type == ScaleType::kFloat32 ? group_size.divide_small(column) : column / kScaledColumns;
  uint32_t stored;
  if (type == ScaleType::kFloat32) {
    asm volatile("ld.global.nc.L2::256B.u32 %0, [%1];" : "=r"(stored) : "l"(row + 4 * index));
  } else if (type == ScaleType::kE4M3) {
    asm volatile("ld.global.nc.L2::256B.u16 %0, [%1];" : "=r"(stored) : "l"(row + 2 * index));
  } else {
    asm volatile("ld.global.nc.L2::256B.u8 %0, [%1];" : "=r"(stored) : "l"(row + index));
  }
  return stored;
}

// The decoder for small floats.
template <typename T, Element kElement>
class FloatPairs {
 public:
  static constexpr int kBits = formats::kBitsOf<kElement>;

 private:
  static constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;
  static constexpr int kMantissaBits = kIsBFloat16 ? 7 : 10, kBias = kIsBFloat16 ? 127 : 15;
  // The whole difference of the biases would overflow a scale. In bfloat16, a part of it is left
  // for the finished sums. In float16, 4-bit codes get a part in a multiplication of their own.
  static constexpr int kGap = kBias - ((1 << (formats::kExponentBitsOf<kElement> - 1)) - 1);
  static constexpr int kForSums = kIsBFloat16 ? 48 : 0;
  static constexpr int kForCodes = !kIsBFloat16 && kElement == Element::kE2M1 ? 12 : 0;
  static constexpr int kForScales = kGap - kForSums - kForCodes;

 public:
  static constexpr float kSumFactor = uint64_t{1} << kForSums;

  // From `load_scales`: the multipliers of the first and the second run.
  __device__ static uint32_t multipliers(ScaleType type, uint32_t stored) {
    if (type == ScaleType::kE4M3) {
      const uint32_t tiny = move_fields<Element::kE4M3>(pick_bytes(stored, 0, pair_of_bytes(0, 1)));
      const uint32_t nans = pick_bytes((stored & 0x7f7f) + 0x0101, 0, 0x9988);
      return multiply(multiply(tiny, power_of_two(kBias - 7)), power_of_two(kForScales)) | nans;
    }
    const float scale = bit_cast<float>(type == ScaleType::kE8M0 ? stored << 23 : stored);
    const float scaled = scale * bit_cast<float>((127 + kForScales) << 23);
    uint32_t both;
    if (kIsBFloat16) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(both) : "f"(scaled));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(both) : "f"(scaled));
    }
    return both;
  }

  // The multiplier of one run, in both halves of a word.
  __device__ static uint32_t of_run(uint32_t multipliers, int run) {
    uint32_t both;
    if (run == 0) {
      asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}"
          : "=r"(both)
          : "r"(multipliers));
    } else {
      asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}"
          : "=r"(both)
          : "r"(multipliers));
    }
    return both;
  }

  // What `decode` takes to give the i-th pair of its words.
  PCO_HOST_DEVICE static constexpr uint32_t selector(int i) {
    return kBits == 8 ? pair_of_bytes(2 * i, 2 * i + 1) : pair_of_bytes(i, 4 + i);
  }

  // Eight codes are two words, or in 4 bits the first alone.
  __device__ static uint32_t decode(uint32_t first, uint32_t second, uint32_t selector,
                                    uint32_t multiplier) {
    uint32_t pair = move_fields<kElement>(kBits == 8 ? pick_bytes(first, second, selector)
                                                     : pick_bytes(first << 4, first, selector));
    if (kForCodes) pair = multiply(pair, power_of_two(kForCodes));
    return multiply(pair, multiplier);
  }

 private:
  __device__ static constexpr uint32_t power_of_two(int exponent) {
    return ((kBias + exponent) << kMantissaBits) * 0x10001u;
  }

  // From two sign-extended bytes, whose top bits are the codes.
  template <Element kCode>
  __device__ static uint32_t move_fields(uint32_t bytes) {
    constexpr int kCodeBits = formats::kBitsOf<kCode>;
    constexpr int kShift = kMantissaBits - 7 + formats::kExponentBitsOf<kCode>;
    constexpr uint32_t kMagnitude = low_bits(kCodeBits - 1) << (8 - kCodeBits);
    return bytes << kShift & (0x8000 | kMagnitude << kShift) * 0x10001u;
  }

  __device__ static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product;
    if (kIsBFloat16) {  // Ampere has no plain multiplication, so this adds -0.
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
    } else {
      asm("mul.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    }
    return product;
  }
};

// The same for weights that are 16-bit floats already, and have no scales.
struct PlainPairs {
  static constexpr int kBits = 16;
  static constexpr float kSumFactor = 1;

  __device__ static uint32_t multipliers(ScaleType, uint32_t) { return 0; }
};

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
      default:
        throw DeviceError("tensor cores have no decoder for these codes");
    }
  });
}

}  // namespace pco::gemm::quantized
