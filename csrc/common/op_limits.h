// Bounds on the memory that a call may ask for without having been given as much. Past them, a
// mistyped integer would have the process killed, or a count of bytes would overflow.
#pragma once

#include "common/op.h"

namespace pco {

// Where an integer says how many experts there are. A count for each is then 128 MiB.
constexpr int64_t kMostCountedExperts = int64_t{1} << 24;

inline void check_counted_experts(const Op& op, int64_t n_expert) {
  if (n_expert < 0 || n_expert > kMostCountedExperts) {
    op.fail("n_expert must be from 0 to ", kMostCountedExperts, ", but is ", n_expert);
  }
}

// Of all experts together. Their table is then 2 GiB.
constexpr int64_t kMostSlots = int64_t{1} << 28;

// Empty and unknown axes count as 1, since the other sizes are multiplied all the same.
inline bool is_too_large(const Shape& shape) {
  double count = 1;
  for (const int64_t size : shape) count *= greater<int64_t>(size, 1);
  return count > int64_t{1} << 40;
}

inline void check_size(const Op& op, const char* name, const Shape& shape) {
  if (is_too_large(shape)) op.fail(name, " must have at most 2^40 elements, but has shape ", shape);
}

}  // namespace pco
