// All that is known of a quantized tensor without its data: its scheme, its shape and its groups,
// and so the shape and dtype of each tensor that it stores.
#pragma once

#include "binding/op.h"
#include "formats/layout.h"

namespace pco {

using formats::Field;
using formats::kFieldCount;

// Its leading sizes may be unknown. Messages call the tensor `name`.
class Description : public formats::Geometry {
 public:
  Description(const Op&, const char* name, const std::string& format, const std::string& layout,
              int64_t block_rows, int64_t group_size, Shape);

  // Ops take it as one attribute: the format, the layout, the rows and the columns that share a
  // scale, and then the shape, as in "nvfp4 planar 1 16 8 64 256". Saved programs hold such texts.
  // The layout "reordered" is the planar one with an order. For a product, the text may end in
  // " activations=fp8".
  static Description parse(const Op&, const char* name, const std::string& text);

  // A field that is not stored has no rows. The outer scales are one for each matrix.
  Shape shape_of(Field) const;

  Shape shape;
  bool has_fp8_activations = false;

 protected:
  // Call it after changing `shape`.
  void update_sizes();
};

inline DataType dtype_of(const formats::Scheme& scheme, Field field) {
  if (!scheme.has_floats(field))
    return field == formats::kOrder ? DataType::INT32 : DataType::UINT8;
  if (size_of(scheme.scale_type) != 2) return DataType::FLOAT32;
  return scheme.scale_type == formats::ScaleType::kFloat16 ? DataType::FLOAT16 : DataType::BFLOAT16;
}

}  // namespace pco
