// The bodies of the ops that decode a quantized tensor, which the ops in legacy/ share. `fields`
// are the tensors that the description calls for.
#pragma once

#include "binding/op.h"

namespace pco::quantization {

inline constexpr Op kDequantize("dequantize"), kSelective("selective_dequantize"),
    kGetScales("get_scales");

DataType output_dtype(const std::string& name);

// Each is given shapes for shape inference, and tensors to run. `indexes` is null for dequantize.
Shapes decode(const Shapes& fields, const Shape* indexes, const std::string& description,
              const std::string& dtype, bool validate);
Tensors decode(const Tensors& fields, const Tensor* indexes, const std::string& description,
               const std::string& dtype, bool validate);

// get_scales for scales of one byte.
template <typename T>
std::vector<T> decode_scales(const std::vector<T>& fields, const std::string& description);

}  // namespace pco::quantization
