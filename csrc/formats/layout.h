// Where a quantized tensor's codes and scales are. docs/quantization.md specifies the bytes.
#pragma once

#include "core/broadcast.h"
#include "formats/scales.h"

namespace pco::quantization {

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

// An index of type uint32_t promises that both numbers are below 2^31, which saves a GPU much work.
template <typename Index>
PCO_HOST_DEVICE Index quotient(Index n, const Divisor& divisor) {
  return std::is_same_v<Index, uint32_t> ? divisor.divide_small(n) : divisor.divide(n);
}

// The rows of a tensor that is not empty. The planar and the packed layout differ only in their
// strides. A group lies in one row, and the groups of a 2-D block share one scale.
struct Layout {
  int64_t n_row;
  int64_t width;
  int64_t group_size;  // The scheme's own, or at most `width`.
  Divisor row_groups;
  int64_t last_bytes;  // Of the codes of a row's last group. The others have `group_bytes`.
  int64_t group_bytes;
  int64_t row_stride, group_stride, scale_stride;  // In bytes.
  uint8_t* codes;
  uint8_t* scales;  // They may lie at any address.
  ScaleType scale_type;

  Divisor matrix_rows;
  Divisor block_rows;        // At most `matrix_rows`.
  Divisor matrix_blocks;     // The blocks from a matrix's top to its bottom.
  OuterScale* outer_scales;  // Null if the scheme has none.
  Divisor outer_rows;        // The rows that share an outer scale.
  int64_t first_row = 0;     // Where row 0 lies among the blocks and the outer scales.

  struct Group {
    int64_t first;  // The flat index of its first element.
    int64_t size;
    int64_t n_byte;
    uint8_t* codes;
    uint8_t* scale;
  };

  // The groups that share a scale: `n_row` of them, one below the other, from `top` down.
  struct Block {
    Group top;
    int64_t row, n_row;
  };

  PCO_HOST_DEVICE int64_t n_group() const { return n_row * row_groups.value(); }
  PCO_HOST_DEVICE bool has_blocks() const { return block_rows.value() > 1; }

  // The layout of `count` rows from `first` on.
  Layout rows(int64_t first, int64_t count) const {
    Layout part = *this;
    part.n_row = count;
    part.first_row += first;
    part.codes += first * row_stride;
    if (!has_blocks()) part.scales += first * row_groups.value() * scale_stride;
    return part;
  }

  // The row of scales that serves a row of codes.
  template <typename Index>
  PCO_HOST_DEVICE Index scale_row(Index row) const {
    if (!has_blocks()) return row;
    const Index in_tensor = first_row + row, matrix = quotient(in_tensor, matrix_rows);
    const Index in_matrix = in_tensor - matrix * matrix_rows.value();
    return matrix * matrix_blocks.value() + quotient(in_matrix, block_rows);
  }

  PCO_HOST_DEVICE Group group(int64_t row, int64_t in_row, int64_t scale_index) const {
    const int64_t column = in_row * group_size;
    return {row * width + column, min(group_size, width - column),
            in_row == row_groups.value() - 1 ? last_bytes : group_bytes,
            codes + row * row_stride + in_row * group_stride, scales + scale_index * scale_stride};
  }

  PCO_HOST_DEVICE Group group(int64_t row, int64_t in_row) const {
    return group(row, in_row, scale_row(row) * row_groups.value() + in_row);
  }

  PCO_HOST_DEVICE Group group(int64_t index) const {
    const int64_t row = row_groups.divide(index);
    return group(row, index - row * row_groups.value());
  }

  // These two need all of a tensor's rows. Without 2-D blocks, each group is a block.
  int64_t n_block() const {
    return n_row / matrix_rows.value() * matrix_blocks.value() * row_groups.value();
  }

  template <typename Index>
  PCO_HOST_DEVICE Block block(Index index) const {
    const Index band = quotient(index, row_groups), in_row = index - band * row_groups.value();
    Index row = band, height = 1;
    if (has_blocks()) {
      const Index matrix = quotient(band, matrix_blocks);
      const Index above = (band - matrix * matrix_blocks.value()) * block_rows.value();
      row = matrix * matrix_rows.value() + above;
      height = min<Index>(block_rows.value(), matrix_rows.value() - above);
    }
    return {group(row, in_row, index), row, height};
  }

  // Needs a scheme that has them.
  template <typename Index>
  PCO_HOST_DEVICE OuterScale outer_scale(Index row) const {
    return outer_scales[quotient<Index>(first_row + row, outer_rows)];
  }

  // The factor for the codes of a row's group, with the outer scale applied.
  PCO_HOST_DEVICE float scale(int64_t row, int64_t in_row) const {
    const uint8_t* stored = group(row, in_row).scale;
    if (scale_type == ScaleType::kFloat32) return load_scale(stored);
    const float own = decode_scale(scale_type, *stored);
    return outer_scales ? outer_scale(row).apply(own) : own;
  }
};

// One code, in the top bits of a word whose other bits are zero.
PCO_HOST_DEVICE uint32_t code_at(const uint8_t* codes, uint64_t index, int bits) {
  const uint8_t* bytes = codes + index * bits / 8;
  const int shift = index * bits % 8;
  const uint32_t pair = bytes[0] | (shift + bits > 8 ? bytes[1] << 8 : 0);
  return pair >> shift << (32 - bits);
}

}  // namespace pco::quantization
