// For the bindings: the shapes of the tensors that hold a quantized one.
#pragma once

#include "binding/op.h"
#include "formats/layout.h"
#include "formats/schemes.h"

namespace pco::quantization {

// A quantized tensor's fields, other than its tensors, before they are checked.
struct Description {
  std::string format, layout;
  int64_t block_rows, group_size;
  Shape shape;
};

// How a tensor of some shape is stored. Its leading sizes may be unknown.
class Storage {
 public:
  // `name` is the tensor's, for messages.
  Storage(const Op& op, const std::string& name, const Description& description);

  Shape codes_shape() const;
  // The packed layout has its scales among its codes.
  Shape scales_shape() const { return {packed ? 0 : n_scale(), 1}; }
  // With one for each matrix.
  Shape outer_scales_shape() const { return {scheme.has_outer_scale ? n_matrix() : 0, 2}; }
  DataType scales_dtype() const { return dtype_of(scheme.scale_type); }

  static DataType dtype_of(ScaleType type) {
    return type == ScaleType::kFloat32 ? DataType::FLOAT32 : DataType::UINT8;
  }

  // The matrices are the last two axes. With fewer axes, there is one of one row.
  int64_t n_matrix() const;
  int64_t height() const { return size_from_end(shape, 1); }
  int64_t width() const { return size_from_end(shape, 0); }
  int64_t row_groups() const { return ceil_div(width(), group_size); }

  // Needs a tensor that is not empty.
  Layout layout(const void* codes, const void* scales, const void* outer_scales) const;

  Shape shape;
  Scheme scheme;
  bool packed;
  // The columns and the rows that share a scale: the scheme's own, or at most all of a matrix's.
  int64_t group_size, block_rows;
  int64_t outer_rows;  // The rows that share an outer scale.

 private:
  int64_t n_scale() const;
  int64_t bytes_for(int64_t n_code) const { return ceil_div(n_code * scheme.format.bits(), 8); }
  int64_t group_stride() const;
  int64_t last_bytes() const;
  int64_t row_stride() const;
};

// Null for an unknown name.
const Scheme* find_scheme(const std::string& name);

}  // namespace pco::quantization
