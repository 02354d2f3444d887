// An option that an op takes as an optional tensor, and otherwise as a number.
#pragma once

#include "binding/op.h"
#include "core/per_row.h"

namespace pco {

inline MaybeShape shape_if_given(const MaybeTensor& tensor) {
  return tensor ? MaybeShape(tensor->shape()) : paddle::none;
}

// The shape must be [n_row] or [n_row, 1], or with `may_share` any that has one element.
inline void check_per_row(const Op& op, const char* name, const MaybeShape& shape, int64_t n_row,
                          bool may_share = true) {
  if (!shape) return;
  op.check_rank(name, *shape);
  if (may_share && count_of(*shape) == 1) return;
  op.check_shape(name, *shape, shape->size() == 2 ? Shape{n_row, 1} : Shape{n_row});
}

template <typename Number>
PerRow<Number> per_row(const Op& op, const char* name, const MaybeTensor& tensor, Number number) {
  if (!tensor) return {{}, true, number};
  if constexpr (std::is_integral_v<Number>) {
    return {op.integers({name, *tensor}), tensor->numel() == 1, number};
  } else {
    return {op.floats({name, *tensor}), tensor->numel() == 1, number};
  }
}

}  // namespace pco
