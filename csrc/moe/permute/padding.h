// zero_padding copies the rows of real tokens, and writes zeros for the others. That is `permute`,
// with each real token as the source of its own row.
#pragma once

#include "core/for_each.h"

namespace pco::moe {

// For `for_each`.
struct ListOwnRows {
  const uint8_t* mask;
  int64_t* rows;

  PCO_HOST_DEVICE void operator()(int64_t token) const { rows[token] = mask[token] ? token : -1; }
};

}  // namespace pco::moe
