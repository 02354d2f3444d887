// The ops that took a quantized tensor's fields as separate inputs. See README.md.
#include "quantization/dequantize_op.h"

#include "binding/description.h"
#include "binding/register.h"

namespace pco::quantization {
namespace {

// Paddle passes an empty optional tensor as none. This puts such a field back.
template <typename T>
std::vector<T> listed(const T& codes, const paddle::optional<T>& scales,
                      const paddle::optional<T>& outer_scales, const std::string& text) {
  const Description description = Description::parse(kDequantize, "q", text);
  std::vector<T> fields{codes};
  for (const Field field : {formats::kScales, formats::kOuterScales}) {
    if (const auto& given = field == formats::kScales ? scales : outer_scales) {
      fields.push_back(*given);
    } else if (description.fields().contains(field)) {
      const Shape none{0, description.shape_of(field)[1]};
      if constexpr (std::is_same_v<T, Shape>) {
        fields.push_back(none);
      } else {
        fields.push_back(allocate(none, dtype_of(description.scheme, field), codes.place()));
      }
    }
  }
  return fields;
}

Shapes dequantize_shapes(const Shape& codes, const MaybeShape& scales,
                         const MaybeShape& outer_scales, const std::string& description,
                         const std::string&) {
  return decoded_shapes(listed(codes, scales, outer_scales, description), nullptr, description);
}

Dtypes dequantize_dtypes(DataType, const MaybeDtype&, const MaybeDtype&, const std::string&,
                         const std::string& dtype) {
  return {output_dtype(dtype)};
}

Tensors dequantize_op(const Tensor& codes, const MaybeTensor& scales,
                      const MaybeTensor& outer_scales, const std::string& description,
                      const std::string& dtype) {
  return decode(listed(codes, scales, outer_scales, description), nullptr, description, dtype,
                false);
}

Shapes selective_shapes(const Shape& codes, const MaybeShape& scales,
                        const MaybeShape& outer_scales, const Shape& indexes,
                        const std::string& description, const std::string&, bool) {
  return decoded_shapes(listed(codes, scales, outer_scales, description), &indexes, description);
}

Dtypes selective_dtypes(DataType, const MaybeDtype&, const MaybeDtype&, DataType,
                        const std::string&, const std::string& dtype, bool) {
  return {output_dtype(dtype)};
}

Tensors selective_op(const Tensor& codes, const MaybeTensor& scales,
                     const MaybeTensor& outer_scales, const Tensor& indexes,
                     const std::string& description, const std::string& dtype, bool validate) {
  return decode(listed(codes, scales, outer_scales, description), &indexes, description, dtype,
                validate);
}

Shapes scales_shapes(const Shape& codes, const MaybeShape& scales, const MaybeShape& outer_scales,
                     const std::string& description) {
  return decode_scales_shapes(listed(codes, scales, outer_scales, description), description);
}

Dtypes scales_dtypes(DataType, const MaybeDtype&, const MaybeDtype&) { return {DataType::FLOAT32}; }

Tensors scales_op(const Tensor& codes, const MaybeTensor& scales, const MaybeTensor& outer_scales,
                  const std::string& description) {
  return decode_scales(listed(codes, scales, outer_scales, description), description);
}

// 0.1.0 gave the description as four attributes.
std::string describe(const std::string& shape, const std::string& format, int64_t group_size,
                     const std::string& layout) {
  return format + " " + layout + " 1 " + std::to_string(group_size) + " " + shape;
}

Shapes whole_shapes(const Shape& codes, const MaybeShape& scales, const std::string& shape,
                    const std::string& format, int64_t group_size, const std::string& layout,
                    const std::string& dtype) {
  return dequantize_shapes(codes, scales, {}, describe(shape, format, group_size, layout), dtype);
}

Dtypes whole_dtypes(DataType, const MaybeDtype&, const std::string&, const std::string&, int64_t,
                    const std::string&, const std::string& dtype) {
  return {output_dtype(dtype)};
}

Tensors whole_op(const Tensor& codes, const MaybeTensor& scales, const std::string& shape,
                 const std::string& format, int64_t group_size, const std::string& layout,
                 const std::string& dtype) {
  return dequantize_op(codes, scales, {}, describe(shape, format, group_size, layout), dtype);
}

Shapes slices_shapes(const Shape& codes, const MaybeShape& scales, const Shape& indexes,
                     const std::string& shape, const std::string& format, int64_t group_size,
                     const std::string& layout, const std::string& dtype, bool validate) {
  return selective_shapes(codes, scales, {}, indexes, describe(shape, format, group_size, layout),
                          dtype, validate);
}

Dtypes slices_dtypes(DataType, const MaybeDtype&, DataType, const std::string&, const std::string&,
                     int64_t, const std::string&, const std::string& dtype, bool) {
  return {output_dtype(dtype)};
}

Tensors slices_op(const Tensor& codes, const MaybeTensor& scales, const Tensor& indexes,
                  const std::string& shape, const std::string& format, int64_t group_size,
                  const std::string& layout, const std::string& dtype, bool validate) {
  return selective_op(codes, scales, {}, indexes, describe(shape, format, group_size, layout),
                      dtype, validate);
}

}  // namespace
}  // namespace pco::quantization

using namespace pco::quantization;

PD_BUILD_OP(pco_dequantize_v2)
    .Inputs({"Codes", paddle::Optional("Scales"), paddle::Optional("OuterScales")})
    .Attrs({"description: std::string", "out_dtype: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kDequantize, dequantize_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(dequantize_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(dequantize_dtypes));

PD_BUILD_OP(pco_selective_dequantize_v2)
    .Inputs({"Codes", paddle::Optional("Scales"), paddle::Optional("OuterScales"), "Indexes"})
    .Attrs({"description: std::string", "out_dtype: std::string", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kSelective, selective_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(selective_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(selective_dtypes));

PD_BUILD_OP(pco_decode_scales)
    .Inputs({"Codes", paddle::Optional("Scales"), paddle::Optional("OuterScales")})
    .Attrs({"description: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kGetScales, scales_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(scales_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(scales_dtypes));

PD_BUILD_OP(pco_dequantize)
    .Inputs({"Codes", paddle::Optional("Scales")})
    .Attrs({"shape: std::string", "format: std::string", "group_size: int64_t",
            "layout: std::string", "out_dtype: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kDequantize, whole_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(whole_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(whole_dtypes));

PD_BUILD_OP(pco_selective_dequantize)
    .Inputs({"Codes", paddle::Optional("Scales"), "Indexes"})
    .Attrs({"shape: std::string", "format: std::string", "group_size: int64_t",
            "layout: std::string", "out_dtype: std::string", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kSelective, slices_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(slices_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(slices_dtypes));
