// Where a quantized tensor's codes and scales are, and the values that they stand for.
// docs/storage.md specifies the bytes.
#pragma once

#include "core/broadcast.h"
#include "formats/schemes.h"

namespace pco::formats {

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
  EnumSet<Field> fields;

  Divisor matrix_rows;
  Divisor block_rows;        // At most `matrix_rows`.
  Divisor matrix_blocks;     // The blocks from a matrix's top to its bottom.
  OuterScale* outer_scales;  // Null if the scheme has none.
  Divisor outer_rows;        // The rows that share an outer scale, or an order.
  uint8_t* zeros;            // The zero point of each group of integers, or null.
  const int32_t* order;      // The column that each stored one stands for, or null.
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
    if (zeros) part.zeros += first * row_groups.value();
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

  // The factor for the codes of a group of this row, with the outer scale applied.
  PCO_HOST_DEVICE float scale(const Group& group, int64_t row) const {
    if (scale_type == ScaleType::kFloat32) return load_scale(group.scale);
    if (size_of(scale_type) == 2) return load_half_scale(scale_type, group.scale);
    const float own = decode_scale(scale_type, *group.scale);
    return outer_scales ? outer_scale(row).apply(own) : own;
  }

  // The integer code that stands for 0.
  PCO_HOST_DEVICE int zero(int64_t row, int64_t in_row, int bits) const {
    return zeros ? zeros[row * row_groups.value() + in_row] : 1 << (bits - 1);
  }
};

// How a tensor is cut into matrices and groups, and the bytes that its codes take.
struct Geometry {
  Scheme scheme;
  bool packed;     // Whether each group's scale follows its codes, in the same tensor.
  bool reordered;  // Whether the columns are stored in another order.
  int64_t n_matrix, height, width;  // With fewer than two axes, a tensor is one matrix of one row.
  // The columns and the rows that share a scale: the scheme's own, or at most all of a matrix's.
  int64_t group_size, block_rows;
  int64_t outer_rows;  // The rows that share an outer scale, or an order.

  EnumSet<Field> fields() const {
    if (packed) return {kCodes};
    return reordered ? scheme.fields.with(kOrder) : scheme.fields;
  }

  int64_t row_groups() const { return ceil_div(width, group_size); }
  int64_t bytes_for(int64_t n_code) const { return ceil_div(n_code * scheme.bits(), 8); }

  int64_t group_stride() const {
    return bytes_for(group_size) + (packed ? size_of(scheme.scale_type) : 0);
  }

  int64_t last_bytes() const {
    return bytes_for(packed ? group_size : width - (row_groups() - 1) * group_size);
  }

  int64_t row_stride() const {
    if (packed || row_groups() == 0) return row_groups() * group_stride();
    return (row_groups() - 1) * group_stride() + last_bytes();
  }

  // `data` has the address of each field. The tensor must not be empty.
  Layout layout(uint8_t* const (&data)[kFieldCount]) const {
    return {n_matrix * height,
            width,
            group_size,
            Divisor(row_groups()),
            last_bytes(),
            bytes_for(group_size),
            row_stride(),
            group_stride(),
            packed ? group_stride() : size_of(scheme.scale_type),
            data[kCodes],
            packed ? data[kCodes] + bytes_for(group_size) : data[kScales],
            scheme.scale_type,
            fields(),
            Divisor(height),
            Divisor(block_rows),
            Divisor(ceil_div(height, block_rows)),
            reinterpret_cast<OuterScale*>(data[kOuterScales]),
            Divisor(outer_rows),
            data[kZeros],
            reinterpret_cast<const int32_t*>(data[kOrder])};
  }
};

// One code, in the top bits of a word whose other bits are zero.
PCO_HOST_DEVICE uint32_t code_at(const uint8_t* codes, uint64_t index, int bits) {
  const uint8_t* bytes = codes + index * bits / 8;
  const int shift = index * bits % 8;
  const uint32_t pair = bytes[0] | (shift + bits > 8 ? bytes[1] << 8 : 0);
  return pair >> shift << (32 - bits);
}

// Turns the codes of one group into values, for any scheme. All but the tuned kernels use it.
class GroupDecoder {
 public:
  PCO_HOST_DEVICE GroupDecoder(const Layout& layout, const Codec& codec, int64_t row,
                               int64_t in_row)
      : group(layout.group(row, in_row)),
        codec_(codec),
        scale_(layout.scale(group, row)),
        zero_(layout.zero(row, in_row, codec.encoding.bits())) {}

  PCO_HOST_DEVICE bool has_integers() const { return is_integer(codec_.encoding.element); }

  // The code is in the top bits of `top`. A loop that is to vectorize calls one of the first two.
  template <int kBits>
  PCO_HOST_DEVICE float float_value(uint32_t top) const {
    return codec_.decode<kBits>(top) * scale_;
  }

  PCO_HOST_DEVICE float integer_value(uint32_t top, int bits) const {
    return (static_cast<int>(top >> (32 - bits)) - zero_) * scale_;
  }

  template <int kBits>
  PCO_HOST_DEVICE float value(uint32_t top) const {
    return has_integers() ? integer_value(top, codec_.encoding.bits()) : float_value<kBits>(top);
  }

  template <typename T>
  PCO_HOST_DEVICE bool may_overflow() const {
    return formats::may_overflow<T>(scale_, has_integers() ? UINT8_MAX : codec_.largest);
  }

  // One element of the group, ready to be rounded to `type`.
  PCO_HOST_DEVICE float element(int64_t index, FloatType type) const {
    const int bits = codec_.encoding.bits();
    const uint32_t top = code_at(group.codes, index, bits);
    // With zeros below it, a code of a type without reserved values decodes as a wider one.
    const float result = bits == 8 ? value<8>(top) : value<12>(top);
    if (type == FloatType::kFloat16) return saturate<Float16>(result);
    return type == FloatType::kBFloat16 ? saturate<BFloat16>(result) : saturate<float>(result);
  }

  const Layout::Group group;

 private:
  const Codec codec_;
  const float scale_;
  const int zero_;
};

}  // namespace pco::formats
