// For the bindings: a quantized argument, with its tensors checked against its description.
#pragma once

#include "formats/dequantize.h"
#include "quantization/storage.h"

namespace pco::quantization {

// A description comes as one attribute: the format, the layout, the rows and the columns that share
// a scale, and then the shape, as in "nvfp4 planar 1 16 8 64 256". Saved programs hold such texts.
Description parse_description(const Op& op, const std::string& text);

// A shape comes as "2 3": Paddle's shape functions cannot take a list of 64-bit integers.
Shape parse_shape(const char* sizes);

// Messages call the argument `name`, and its tensors `name.codes` and so on. A tensor that is
// absent is null, and so may one be that is empty. Sizes that a static program left open in the
// description are filled in where the codes tell them.
class Stored : public Storage {
 public:
  // For shape inference.
  Stored(const Op& op, const std::string& name, const Description& description, const Shape& codes,
         const Shape* scales, const Shape* outer_scales);

  // It also checks the dtypes, that the tensors share a device, and that no size is left open.
  Stored(const Op& op, const std::string& name, const Description& description, const Tensor& codes,
         const Tensor* scales, const Tensor* outer_scales);

  // These two need a tensor that is not empty. Rows are counted through all its matrices.
  Layout layout() const { return Storage::layout(codes, scales, outer_scales); }

  // What `dequantize` takes to write `count` rows from `first` on to `out`, which is aligned to 16.
  Dequantize rows(int64_t first, int64_t count, FloatType type, void* out) const {
    const Slices all{{}, 1, 1, {}};
    return {layout().rows(first, count), Codec(scheme.format), type, all, Divisor(count), out};
  }

  const void* codes = nullptr;
  const void* scales = nullptr;
  const void* outer_scales = nullptr;
};

}  // namespace pco::quantization
