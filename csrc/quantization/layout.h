// Where a quantized tensor's codes and scales are. docs/quantization.md specifies the bytes.
#pragma once

#include "core/broadcast.h"
#include "quantization/formats.h"

namespace pco::quantization {

// For a matrix that is not empty. The planar and the packed layout differ only in their strides.
struct Layout {
  int64_t n_row;
  int64_t width;
  int64_t group_size;  // At most `width`.
  Divisor row_groups;
  int64_t last_bytes;  // Of the codes of a row's last group. The others have `group_bytes`.
  int64_t group_bytes;
  int64_t row_stride, group_stride, scale_stride;  // In bytes.
  uint8_t* codes;
  uint8_t* scales;  // They may lie at any address.

  struct Group {
    int64_t first;  // The flat index of its first element.
    int64_t size;
    int64_t n_byte;
    uint8_t* codes;
    uint8_t* scale;
  };

  PCO_HOST_DEVICE int64_t n_group() const { return n_row * row_groups.value(); }

  PCO_HOST_DEVICE Group group(int64_t row, int64_t in_row) const {
    const int64_t column = in_row * group_size;
    return {row * width + column, min(group_size, width - column),
            in_row == row_groups.value() - 1 ? last_bytes : group_bytes,
            codes + row * row_stride + in_row * group_stride,
            scales + (row * row_groups.value() + in_row) * scale_stride};
  }

  PCO_HOST_DEVICE Group group(int64_t index) const {
    const int64_t row = row_groups.divide(index);
    return group(row, index - row * row_groups.value());
  }
};

// The bytes are volatile because nvcc would otherwise merge both branches into the aligned load.
PCO_HOST_DEVICE float load_scale(const uint8_t* from) {
  if (reinterpret_cast<uintptr_t>(from) % 4 == 0) return *reinterpret_cast<const float*>(from);
  const volatile uint8_t* bytes = from;
  uint32_t bits = 0;
  for (int b = 0; b < 4; ++b) bits |= uint32_t{bytes[b]} << 8 * b;
  return bit_cast<float>(bits);
}

PCO_HOST_DEVICE void store_scale(uint8_t* to, float scale) {
  if (reinterpret_cast<uintptr_t>(to) % 4 == 0) {
    *reinterpret_cast<float*>(to) = scale;
    return;
  }
  volatile uint8_t* bytes = to;
  for (int b = 0; b < 4; ++b) bytes[b] = bit_cast<uint32_t>(scale) >> 8 * b;
}

// One code, in the top bits of a word whose other bits are zero.
PCO_HOST_DEVICE uint32_t code_at(const uint8_t* codes, uint64_t index, int bits) {
  const uint8_t* bytes = codes + index * bits / 8;
  const int shift = index * bits % 8;
  const uint32_t pair = bytes[0] | (shift + bits > 8 ? bytes[1] << 8 : 0);
  return pair >> shift << (32 - bits);
}

}  // namespace pco::quantization
