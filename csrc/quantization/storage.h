// For the bindings: the shapes of the tensors that hold a quantized one.
#pragma once

#include "binding/op.h"
#include "quantization/layout.h"

namespace pco::quantization {

constexpr int64_t kMaxElements = int64_t{1} << 56;  // So that no count of bits overflows.

inline Format find_format(const Op& op, const std::string& name) {
  for (const NamedFormat& entry : kFormats) {
    if (name == entry.name) return entry.format;
  }
  op.fail("format cannot be '", name, "'");
}

// How a tensor of some shape is stored. Its leading sizes may be unknown.
class Storage {
 public:
  Storage(const Op& op, const Shape& shape, const std::string& format, int64_t group_size,
          const std::string& layout)
      : format(find_format(op, format)),
        packed(op.choose("layout", layout, {"planar", "packed"}) == 1),
        rows_(shape.begin(), shape.end() - !shape.empty()),
        width_(shape.empty() ? 1 : shape.back()) {
    if (group_size < 1) op.fail("group_size must be at least 1, but is ", group_size);
    if (width_ < 0) op.fail("q must have a last axis of known size, but has shape ", shape);
    double count = 1;
    for (const int64_t size : shape) count *= max<int64_t>(size, 1);
    if (count > kMaxElements) op.fail("the shape ", shape, " is too large");
    op.check_rank("x", shape);
    group_size_ = clamp<int64_t>(width_, 1, group_size);
    row_groups_ = ceil_div(width_, group_size_);
  }

  Shape codes_shape() const {
    if (packed) return {n_group(), group_stride()};
    Shape shape = rows_;
    shape.push_back(row_stride());
    return shape;
  }

  // The packed layout has its scales among its codes.
  Shape scales_shape() const { return {packed ? 0 : n_group(), 1}; }

  Layout layout(const Tensor& codes, const void* scales) const {
    auto* bytes = static_cast<uint8_t*>(const_cast<void*>(data_of(codes)));
    return {
        count_of(rows_),
        width_,
        group_size_,
        Divisor(row_groups_),
        last_bytes(),
        bytes_for(group_size_),
        row_stride(),
        group_stride(),
        packed ? group_stride() : kScaleBytes,
        bytes,
        packed ? bytes + bytes_for(group_size_) : static_cast<uint8_t*>(const_cast<void*>(scales))};
  }

  int64_t row_groups() const { return row_groups_; }

  const Format format;
  const bool packed;

 private:
  static constexpr int64_t kScaleBytes = sizeof(float);

  int64_t n_group() const { return count_of(rows_) < 0 ? kUnknown : count_of(rows_) * row_groups_; }
  int64_t bytes_for(int64_t n_code) const { return ceil_div(n_code * format.bits(), 8); }
  int64_t group_stride() const { return bytes_for(group_size_) + (packed ? kScaleBytes : 0); }
  int64_t last_bytes() const {
    return bytes_for(packed ? group_size_ : width_ - (row_groups_ - 1) * group_size_);
  }
  int64_t row_stride() const {
    if (packed || row_groups_ == 0) return row_groups_ * group_stride();
    return (row_groups_ - 1) * group_stride() + last_bytes();
  }

  Shape rows_;
  int64_t width_, group_size_, row_groups_;
};

}  // namespace pco::quantization
