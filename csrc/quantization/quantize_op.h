// The body of quantize, which the op in legacy/ shares.
#pragma once

#include "binding/op.h"

namespace pco::quantization {

inline constexpr Op kQuantize("quantize");

// Both return the fields that the format and the layout store, and then empty tensors up to three.
//
// The second input is never read. The predictor computes an op of constant inputs only once, so
// under the rounding "fresh" a static program passes a tensor that is not constant.
Shapes quantize_shapes(const Shape& x, const MaybeShape&, const std::string& format,
                       int64_t block_rows, int64_t group_size, const std::string& layout,
                       const std::string& rounding, int64_t seed, bool validate);
Tensors quantize_op(const Tensor& x, const MaybeTensor&, const std::string& format,
                    int64_t block_rows, int64_t group_size, const std::string& layout,
                    const std::string& rounding, int64_t seed, bool validate);

}  // namespace pco::quantization
