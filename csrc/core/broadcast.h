// Broadcasting without copies: maps from a row-major index to an offset in a strided array.
#pragma once

#include <vector>

#include "core/base.h"

namespace pco {

using Shape = std::vector<int64_t>;

// Paddle's tensors have up to 9 axes, and `shape_token` needs one of them.
constexpr int kMaxRank = 8;

// Fast division of numbers below 2^63 by a fixed divisor (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value), shift_(bit_width(value - 1)) {
    const unsigned __int128 excess = (uint64_t{1} << shift_) - value;
    multiplier_ = static_cast<uint64_t>((excess << 64) / value) + 1;
  }

  PCO_HOST_DEVICE int64_t value() const { return value_; }

  PCO_HOST_DEVICE int64_t divide(uint64_t n) const {
#ifdef PCO_DEVICE_PASS
    const uint64_t high = __umul64hi(n, multiplier_);
#else
    const uint64_t high = static_cast<unsigned __int128>(n) * multiplier_ >> 64;
#endif
    return (high + n) >> shift_;
  }

  // Needs `n` and the divisor below 2^31. On a GPU it takes a fifth of the instructions.
  PCO_HOST_DEVICE uint32_t divide_small(uint32_t n) const {
    const uint32_t multiplier = (multiplier_ >> 32) + 1;
    return (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift_;
  }

 private:
  int64_t value_ = 1;
  uint64_t multiplier_ = 1;
  int shift_ = 0;
};

// Axes of size 1 are dropped and neighbours are merged where they can be, so most maps have one or
// two axes. Axis 0 is the innermost.
struct IndexMap {
  int rank = 1;
  bool is_small_matrix = false;  // Two axes, and all its indices and offsets fit 32 bits.
  Divisor sizes[kMaxRank];
  int64_t strides[kMaxRank] = {1};

  // The rest of the innermost axis from some index on: its offset, and its number of elements.
  struct Segment {
    int64_t offset;
    int64_t length;
  };

  void add_outer_axis(int64_t size, int64_t stride) {
    if (size == 1) return;
    const int64_t outer = sizes[rank - 1].value();
    if (outer == 1) {
      strides[rank - 1] = stride;
      sizes[rank - 1] = Divisor(size);
    } else if (stride == outer * strides[rank - 1]) {
      sizes[rank - 1] = Divisor(outer * size);
    } else {
      strides[rank] = stride;
      sizes[rank++] = Divisor(size);
    }
    constexpr int64_t kSmall = 1 << 30;  // Kernels also map indices a little past the last.
    is_small_matrix = rank == 2 && count() < kSmall &&
                      sizes[0].value() * strides[0] + sizes[1].value() * strides[1] < kSmall;
  }

  // The same map, without its innermost axis.
  IndexMap outer() const {
    IndexMap map;
    for (int axis = 1; axis < rank; ++axis) map.add_outer_axis(sizes[axis].value(), strides[axis]);
    return map;
  }

  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= sizes[axis].value();
    return product;
  }

  PCO_HOST_DEVICE bool is_identity() const { return rank == 1 && strides[0] == 1; }

  PCO_HOST_DEVICE Segment segment(int64_t index) const {
    if (rank == 1) return {index * strides[0], sizes[0].value() - index};
    if (is_small_matrix) {
      const uint32_t row = sizes[0].divide_small(index), width = sizes[0].value();
      const uint32_t column = static_cast<uint32_t>(index) - row * width;
      return {column * static_cast<uint32_t>(strides[0]) + row * static_cast<uint32_t>(strides[1]),
              width - column};
    }
    int64_t rest = sizes[0].divide(index);
    const int64_t inner = index - rest * sizes[0].value();
    int64_t offset = inner * strides[0];
#ifdef PCO_DEVICE_PASS
#pragma unroll 1
#endif
    for (int axis = 1; axis < rank - 1; ++axis) {
      const int64_t next = sizes[axis].divide(rest);
      offset += (rest - next * sizes[axis].value()) * strides[axis];
      rest = next;
    }
    return {offset + rest * strides[rank - 1], sizes[0].value() - inner};
  }

  PCO_HOST_DEVICE int64_t operator()(int64_t index) const { return segment(index).offset; }
};

// The size of the axis that is `back` places from the last. Axes before the first have size 1.
inline int64_t size_from_end(const Shape& shape, size_t back) {
  return back < shape.size() ? shape[shape.size() - 1 - back] : 1;
}

// Maps an index in the shape `to`, which is not empty, to the element of `from` that it reads.
inline IndexMap broadcast_map(const Shape& from, const Shape& to) {
  IndexMap map;
  int64_t stride = 1;
  for (size_t back = 0; back < to.size(); ++back) {
    const int64_t size = size_from_end(from, back);
    map.add_outer_axis(size_from_end(to, back), size == 1 ? 0 : stride);
    stride *= size;
  }
  return map;
}

// A contiguous array, and the map that broadcasts it to a larger shape.
struct Broadcast {
  const void* data;
  IndexMap map;
};

// The sum that is a broadcast's gradient: result i adds up the indices `kept(i) + summed(k)`.
struct Reduction {
  IndexMap kept;
  IndexMap summed;
  bool sums_inner_axis;

  explicit Reduction(const IndexMap& broadcast) : sums_inner_axis(broadcast.strides[0] == 0) {
    int64_t stride = 1;
    for (int axis = 0; axis < broadcast.rank; ++axis) {
      const int64_t size = broadcast.sizes[axis].value();
      (broadcast.strides[axis] == 0 ? summed : kept).add_outer_axis(size, stride);
      stride *= size;
    }
  }
};

}  // namespace pco
