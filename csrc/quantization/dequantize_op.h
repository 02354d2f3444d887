// The bodies of the ops that decode a quantized tensor, which the ops in legacy/ share. `fields`
// are the tensors that the description calls for.
#pragma once

#include "binding/op.h"

namespace pco::quantization {

inline constexpr Op kDequantize("dequantize"), kSelective("selective_dequantize"),
    kGetScales("get_scales");

DataType output_dtype(const std::string& name);

// `indexes` is null for dequantize.
Shapes decoded_shapes(const Shapes& fields, const Shape* indexes, const std::string& description);
Tensors decode(const Tensors& fields, const Tensor* indexes, const std::string& description,
               const std::string& dtype, bool validate);

// get_scales for scales of one byte.
Shapes decode_scales_shapes(const Shapes& fields, const std::string& description);
Tensors decode_scales(const Tensors& fields, const std::string& description);

}  // namespace pco::quantization
