// Arithmetic on two 16-bit floats in one word, as tensor cores take them.
#pragma once

#include "core/numbers.h"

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

template <typename T>
struct Pairs {
  static constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;
  static constexpr int kMantissaBits = kIsBFloat16 ? 7 : 10, kBias = kIsBFloat16 ? 127 : 15;
  static constexpr uint32_t kSigns = 0x80008000;

  __device__ static constexpr uint32_t powers_of_two(int low, int high) {
    return (kBias + low) << kMantissaBits | (kBias + high) << (16 + kMantissaBits);
  }

  __device__ static constexpr uint32_t power_of_two(int both) { return powers_of_two(both, both); }

  __device__ static uint32_t round(float low, float high) {
    uint32_t pair;
    if (kIsBFloat16) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }

  // One half in both. The instruction that reads the result does this for free.
  __device__ static uint32_t repeat(uint32_t pair, int half) {
    uint32_t both;
    if (half == 0) {
      asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(both) : "r"(pair));
    } else {
      asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(both) : "r"(pair));
    }
    return both;
  }

  // The same half of two pairs.
  __device__ static uint32_t halves(uint2 pairs, uint32_t half) {
    return pick_bytes(pairs.x, pairs.y, 0x5410 + half * 0x2222);
  }

  __device__ static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    if (kIsBFloat16) {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    } else {
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    }
    return result;
  }

  __device__ static uint32_t multiply(uint32_t a, uint32_t b) {
    if (kIsBFloat16) return fma(a, b, kSigns);  // Ampere has no plain multiplication.
    uint32_t product;
    asm("mul.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
  }
};

}  // namespace pco::gemm::quantized
