// A running float32 sum of results that is kept in a 16-bit output, so that no float32 copy of that
// is needed. The output holds the sum rounded, and a second array what its bits lack.
#pragma once

#include "core/numbers.h"

namespace pco::gemm {

// `low_bits` starts as 0. Wider types leave it alone.
template <typename T>
PCO_HOST_DEVICE T accumulate(T rounded, int16_t& low_bits, Accumulator<T> term) {
  if constexpr (sizeof(T) > 2) {
    return rounded + term;
  } else {
    const auto bits_of = [](T value) { return bit_cast<uint32_t>(static_cast<float>(value)); };
    const float sum = bit_cast<float>(bits_of(rounded) + low_bits) + term;
    const T result(sum);
    low_bits = clamp<int32_t>(bit_cast<uint32_t>(sum) - bits_of(result), -INT16_MAX, INT16_MAX);
    return result;
  }
}

}  // namespace pco::gemm
