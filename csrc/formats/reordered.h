// Matrices whose columns are stored in another order, so that each group's lie side by side. An
// entry of the order that is out of range is skipped.
#pragma once

#include "core/memory.h"
#include "formats/dequantize.h"

namespace pco::formats {

// For `for_each`: decodes one stored element into the column that it stands for.
struct PlaceElement {
  Dequantize work;
  Divisor width, group_size;
  bool transposes;

  PCO_HOST_DEVICE void operator()(int64_t i) const {
    const Layout& layout = work.layout;
    const int64_t out_row = width.divide(i), row = work.source_row(out_row);
    if (row < 0) return;
    const int64_t stored = i - out_row * layout.width, in_row = group_size.divide(stored);
    const int64_t part = layout.outer_rows.divide(layout.first_row + row);
    const int64_t column = layout.order[part * layout.width + stored];
    if (column < 0 || column >= layout.width) return;
    int64_t to = out_row * layout.width + column;
    if (transposes) {
      const int64_t matrix = layout.matrix_rows.divide(row), height = layout.matrix_rows.value();
      to = (matrix * layout.width + column - matrix) * height + row;
    }
    const GroupDecoder decoder(layout, work.codec, row, in_row);
    Floats{work.out, work.type}.set(
        to, decoder.element(stored - in_row * layout.group_size, work.type));
  }
};

template <typename Device>
void dequantize_reordered(Device device, const Dequantize& work, bool transposes) {
  const Layout& layout = work.layout;
  const int64_t count = work.n_out_row() * layout.width;
  fill_zero(device, work.out, count * size_of(work.type));
  for_each(device, count,
           PlaceElement{work, Divisor(layout.width), Divisor(layout.group_size), transposes});
}

// For `for_each`: brings the columns of a product's input into the weight's order.
struct GatherColumn {
  Floats from, to;
  const int32_t* order;
  Divisor width;

  PCO_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t first = width.divide(i) * width.value(), column = order[i - first];
    to.set(i, column >= 0 && column < width.value() ? from.get<float>(first + column) : 0.0f);
  }
};

}  // namespace pco::formats
