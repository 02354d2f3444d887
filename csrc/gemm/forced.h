// For tests and benchmarks: PCO_PRODUCTS names the code of an older GPU or CPU to run on a newer
// one.
#pragma once

#include <cstdlib>
#include <string_view>

namespace pco::gemm {

inline bool is_forced(std::string_view name) {
  const char* value = std::getenv("PCO_PRODUCTS");
  return value && name == value;
}

}  // namespace pco::gemm
