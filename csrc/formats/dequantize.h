// The kernels of dequantize, selective_dequantize and get_scales. Products that cannot read codes
// use them too.
#pragma once

#include <numeric>
#include <utility>

#include "core/for_each.h"
#include "formats/layout.h"

namespace pco::formats {

// Which slices of the first axis to decode. Without indexes, all of them in order.
struct Slices {
  Integers indexes;
  int64_t n_index;
  int64_t n_slice;
  FirstInvalid invalid;  // Gets the position of each index that is out of range.

  // The slice for a position of the output, or -1 for an index out of range, which gives zeros.
  PCO_HOST_DEVICE int64_t operator[](int64_t position) const {
    const int64_t index = indexes.data ? indexes[position] : position;
    if (index >= 0 && index < n_slice) return index;
    invalid.report(position);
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
  template <typename Index>
  PCO_HOST_DEVICE int64_t source_row(Index out_row) const {
    const int64_t position = quotient(out_row, slice_rows), slice = slices[position];
    return slice < 0 ? -1 : out_row + (slice - position) * slice_rows.value();
  }
};

// If the rows hold only full groups, consecutive ones can be treated as one long row, which is
// faster. They must belong to one slice and have one outer scale.
inline Dequantize with_merged_rows(Dequantize work) {
  Layout& layout = work.layout;
  if (layout.width % layout.group_size != 0 || layout.has_blocks()) return work;
  int64_t slice_rows = work.slice_rows.value();
  if (!work.slices.indexes.data) slice_rows *= std::exchange(work.slices.n_index, 1);
  int64_t merged = slice_rows;
  if (layout.outer_scales) {
    merged = std::gcd(merged, std::gcd(layout.outer_rows.value(), layout.first_row));
    layout.outer_rows = Divisor(layout.outer_rows.value() / merged);
    layout.first_row /= merged;
  }
  layout.n_row /= merged, layout.width *= merged, layout.row_stride *= merged;
  layout.row_groups = Divisor(layout.row_groups.value() * merged);
  work.slice_rows = Divisor(slice_rows / merged);
  return work;
}

void dequantize(Cpu, const Dequantize&);
void dequantize(Gpu, const Dequantize&);

// Writes each of the layout's matrices transposed, as the grouped products take a float weight.
void dequantize_transposed(Gpu, const Layout&, const Codec&, FloatType, void* out);

// For `for_each`: validates the indexes of an empty tensor, which has nothing to decode.
struct CheckIndex {
  Slices slices;

  PCO_HOST_DEVICE void operator()(int64_t position) const { slices[position]; }
};

// For `for_each`: selects from a 1-D tensor, whose slices are single elements.
struct SelectElement {
  Dequantize work;

  PCO_HOST_DEVICE void operator()(int64_t position) const {
    const int64_t index = work.slices[position];
    float value = 0;
    if (index >= 0) {
      const int64_t in_row = index / work.layout.group_size;
      const GroupDecoder decoder(work.layout, work.codec, 0, in_row);
      value = decoder.element(index - decoder.group.first, work.type);
    }
    Floats{work.out, work.type}.set(position, value);
  }
};

// For `for_each`: a group's scale as a float, with its outer scale applied.
struct DecodeScale {
  Layout layout;
  float* scales;

  PCO_HOST_DEVICE void operator()(int64_t group) const {
    scales[group] = layout.scale(layout.group(group), layout.row_groups.divide(group));
  }
};

}  // namespace pco::formats
