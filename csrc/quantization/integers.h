// Quantizing to integer codes. docs/storage.md specifies the arithmetic.
#pragma once

#include "quantization/quantize.h"

namespace pco::quantization {

// The scales have the type of `x`.
void quantize_integers(Cpu, const Quantize&, void* scratch);
void quantize_integers(Gpu, const Quantize&, void* scratch);

// How far a group reaches above and below 0, as `magnitude_bits`.
struct Extent {
  uint32_t above = 0, below = 0;

  PCO_HOST_DEVICE void add(float value) {
    const uint32_t size = magnitude_bits(value), sign = bit_cast<int32_t>(value) >> 31;
    above = max(above, size & ~sign), below = max(below, size & sign);
  }
};

// The grid of one group. Its scale is rounded up to T, so that the codes still span the group.
template <typename T>
class IntegerGrid {
 public:
  PCO_HOST_DEVICE IntegerGrid(Extent extent, int bits, bool has_zero)
      : is_finite(max(extent.above, extent.below) < kExponentBits), last_(low_bits(bits)) {
    const double above = bit_cast<float>(extent.above), below = bit_cast<float>(extent.below);
    const double wanted = (has_zero ? above + below : 2 * max(above, below)) / last_;
    scale = static_cast<T>(is_finite ? static_cast<float>(wanted) : bit_cast<float>(kQuietNaN));
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    if (static_cast<float>(scale) < wanted)
      scale = bit_cast<T>(static_cast<Bits>(bit_cast<Bits>(scale) + 1));
    divisor_ = wanted > 0 && is_finite ? static_cast<float>(scale) : 1;
    zero = !has_zero   ? 1 << (bits - 1)
           : is_finite ? min(nearest(bit_cast<float>(extent.below) / divisor_), last_)
                       : 0;
  }

  // For a finite group. `noise` is less than half a step.
  PCO_HOST_DEVICE uint32_t encode(float value, float noise = 0) const {
    return clamp(nearest(value / divisor_ + noise) + zero, 0, last_);
  }

  PCO_HOST_DEVICE void store(const Quantize& work, int64_t index,
                             const Layout::Group& group) const {
    *reinterpret_cast<T*>(group.scale) = scale;
    if (work.layout.zeros) work.layout.zeros[index] = zero;
    if (!is_finite) work.invalid.report(group.first);
  }

  bool is_finite;
  T scale;
  int zero;

 private:
  // Ties go to even: the last place of the sum is worth 1.
  PCO_HOST_DEVICE static int nearest(float value) {
    return bit_cast<int32_t>(value + 0x1.8p23f) - bit_cast<int32_t>(0x1.8p23f);
  }

  int last_;
  float divisor_;
};

// For stochastic rounding: uniform between -1/2 and 1/2, from 15 of these bits.
PCO_HOST_DEVICE float noise_of(uint32_t random) {
  return (static_cast<int>((random & 0xffff) | 1) - 0x8000) * 0x1p-16f;
}

}  // namespace pco::quantization
