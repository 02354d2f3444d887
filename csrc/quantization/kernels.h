// Group-wise quantization. docs/quantization.md specifies the arithmetic and the bytes.
#pragma once

#include "common/broadcast.h"
#include "common/for_each.h"
#include "quantization/formats.h"

namespace pco::quantization {

// Where the groups of a matrix, which is not empty, have their codes and scales. Both layouts are
// a choice of strides.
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
    return {row * width + column, lesser(group_size, width - column),
            in_row == row_groups.value() - 1 ? last_bytes : group_bytes,
            codes + row * row_stride + in_row * group_stride,
            scales + (row * row_groups.value() + in_row) * scale_stride};
  }

  PCO_HOST_DEVICE Group group(int64_t index) const {
    const int64_t row = row_groups.divide(index);
    return group(row, index - row * row_groups.value());
  }
};

// The bytes are volatile because nvcc otherwise merges the two ways into the aligned one.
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

// One code, in the top bits of a word of zeros.
PCO_HOST_DEVICE uint32_t code_at(const uint8_t* codes, uint64_t index, int bits) {
  const uint8_t* bytes = codes + index * bits / 8;
  const int shift = index * bits % 8;
  const uint32_t pair = bytes[0] | (shift + bits > 8 ? bytes[1] << 8 : 0);
  return pair >> shift << (32 - bits);
}

// A group that is not finite gets zero codes and a NaN scale.
struct Quantize {
  Layout layout;
  Codec codec;
  FloatType type;
  const void* x;
  bool stochastic;
  RandomBits random;
  // Unless null, a zeroed number. It becomes `n_group()` less the index of the first such group.
  int64_t* bad_from_end;
};

int64_t scratch_bytes(Cpu, const Quantize&);
int64_t scratch_bytes(Gpu, const Quantize&);

void quantize(Cpu, const Quantize&, void* scratch);
void quantize(Gpu, const Quantize&, void* scratch);

// Which slices of the first axis to decode. Without indexes, all of them in order.
struct Slices {
  Integers indexes;
  int64_t n_index;
  int64_t n_slice;
  // Unless null, a zeroed number. It becomes `n_index` less the position of the first bad index.
  int64_t* bad_from_end;

  // The slice for a position of the output, or -1 for an index out of range, which gives zeros.
  PCO_HOST_DEVICE int64_t operator[](int64_t position) const {
    const int64_t index = indexes.data ? indexes[position] : position;
    if (index >= 0 && index < n_slice) return index;
    if (bad_from_end) atomic_max(bad_from_end, n_index - position);
    return -1;
  }
};

struct Dequantize {
  Layout layout;
  Codec codec;
  FloatType type;
  Slices slices;
  Divisor slice_rows;
  void* out;

  PCO_HOST_DEVICE int64_t n_out_row() const { return slices.n_index * slice_rows.value(); }

  // The row that a row of the output decodes, or -1.
  PCO_HOST_DEVICE int64_t source_row(int64_t out_row) const {
    const int64_t position = slice_rows.divide(out_row), slice = slices[position];
    return slice < 0 ? -1 : out_row + (slice - position) * slice_rows.value();
  }
};

void dequantize(Cpu, const Dequantize&);
void dequantize(Gpu, const Dequantize&);

// For `for_each`, where there is nothing to decode.
struct CheckIndex {
  Slices slices;

  PCO_HOST_DEVICE void operator()(int64_t position) const { slices[position]; }
};

// For `for_each`: the slices of a vector are single elements.
struct DequantizeElement {
  Dequantize work;

  PCO_HOST_DEVICE void operator()(int64_t position) const {
    const int64_t index = work.slices[position];
    float value = 0;
    if (index >= 0) {
      const Layout::Group group = work.layout.group(0, index / work.layout.group_size);
      const int bits = work.codec.format.bits();
      const uint32_t top = code_at(group.codes, index - group.first, bits);
      // With zeros below it, a code that has no reserved values decodes as a wider one.
      value = bits == 8 ? work.codec.decode<8>(top) : work.codec.decode<12>(top);
      value *= load_scale(group.scale);
    }
    if (work.type == FloatType::kFloat16) value = saturate<Float16>(value);
    if (work.type == FloatType::kBFloat16) value = saturate<BFloat16>(value);
    Floats{work.out, work.type}.set(position, saturate<float>(value));
  }
};

// For `for_each`: the scale at the end of each row of the packed layout.
struct ExtractScale {
  const uint8_t* packed;
  int64_t row_bytes;
  float* scales;

  PCO_HOST_DEVICE void operator()(int64_t group) const {
    scales[group] = load_scale(packed + (group + 1) * row_bytes - sizeof(float));
  }
};

}  // namespace pco::quantization
