// An option that has one value for each row, or one for all.
#pragma once

#include "core/numbers.h"

namespace pco {

// `Number` is float or int64_t.
template <typename Number>
struct PerRow {
  std::conditional_t<std::is_integral_v<Number>, Integers, Floats> values;
  bool is_shared;
  Number number;  // For every row, if `values` has no data.

  PCO_HOST_DEVICE Number operator[](int64_t row) const {
    if (!values.data) return number;
    if constexpr (std::is_integral_v<Number>) {
      return values[is_shared ? 0 : row];
    } else {
      return values.template get<Number>(is_shared ? 0 : row);
    }
  }
};

}  // namespace pco
