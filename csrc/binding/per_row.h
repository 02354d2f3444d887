// An option that an op takes as an optional tensor, and otherwise as a number.
#pragma once

#include "binding/op.h"
#include "core/per_row.h"

namespace pco {

inline MaybeShape shape_if_given(const MaybeTensor& tensor) {
  return tensor ? MaybeShape(tensor->shape()) : paddle::none;
}

// Whether the option counts as a number. `to_static` makes such a tensor of an open size.
inline bool is_on_host(const MaybeTensor& tensor) {
  return tensor && Glance(*tensor) && tensor->numel() == 1 && tensor->is_cpu();
}

// For `Op::run`, which checks that the option is on the device of `main`, unless it is a number.
inline Argument option(const char* name, const MaybeTensor& tensor, const Tensor& main) {
  return {name, tensor && !is_on_host(tensor) ? *tensor : main};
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
  PerRow<Number> values{{}, tensor->numel() == 1, number};
  if constexpr (std::is_integral_v<Number>) {
    values.values = op.integers({name, *tensor});
  } else {
    values.values = op.floats({name, *tensor});
  }
  return is_on_host(tensor) ? PerRow<Number>{{}, true, values[0]} : values;
}

}  // namespace pco
