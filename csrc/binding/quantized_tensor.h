// A quantized argument of an op, with its tensors checked against its description.
#pragma once

#include "binding/description.h"
#include "formats/dequantize.h"

namespace pco {

// Messages call the argument `name`, and its tensors `name.codes` and so on. Sizes that a static
// program left open in the description are filled in from the codes.
class QuantizedTensor : public Description {
 public:
  // `fields` are those that the description calls for, in the order of `Field`. T is Shape for
  // shape inference. With Tensor, this also checks the dtypes, that the tensors share a device, and
  // that no size is left open.
  template <typename T>
  QuantizedTensor(const Op&, const char* name, Description, Span<T> fields);

  // These two need a tensor that is not empty. Rows are counted through all its matrices.
  formats::Layout layout() const { return Geometry::layout(data); }

  // What `dequantize` takes to write `count` rows from `first` on to `out`, which is aligned to 16.
  formats::Dequantize rows(int64_t first, int64_t count, FloatType type, void* out) const {
    const formats::Slices all{{}, 1, 1, {}};
    return {layout().rows(first, count),
            formats::Codec(scheme.element),
            type,
            all,
            Divisor(count),
            out};
  }

  uint8_t* data[kFieldCount] = {};  // Null for a field that is empty or not stored.

 private:
  void fill_open_sizes(const Shape& codes);
  void check_field(const Op&, const std::string& name, Field, const Shape&);
};

}  // namespace pco
