// Only programs that 0.1.0 and 0.2.0 saved name these ops, which take the fields as separate
// inputs.
#include "quantization/dequantize_op.h"

#include "binding/description.h"
#include "binding/register.h"

namespace pco::quantization {
namespace {

using Text = const std::string&;
template <typename T>
using Maybe = const paddle::optional<T>&;

// Paddle passes an empty optional tensor as none. This puts such a field back.
template <typename T>
std::vector<T> listed(const T& codes, Maybe<T> scales, Maybe<T> outer_scales, Text text) {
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

// T is Shape for shape inference, and Tensor to run.
template <typename T>
std::vector<T> whole_v2(const T& codes, Maybe<T> scales, Maybe<T> outer, Text text, Text dtype) {
  return decode(listed(codes, scales, outer, text), nullptr, text, dtype, false);
}

template <typename T>
std::vector<T> selected_v2(const T& codes, Maybe<T> scales, Maybe<T> outer, const T& indexes,
                           Text text, Text dtype, bool validate) {
  return decode(listed(codes, scales, outer, text), &indexes, text, dtype, validate);
}

template <typename T>
std::vector<T> scales_v1(const T& codes, Maybe<T> scales, Maybe<T> outer, Text text) {
  return decode_scales(listed(codes, scales, outer, text), text);
}

// 0.1.0 gave the description as four attributes.
std::string describe(Text shape, Text format, int64_t group_size, Text layout) {
  return format + " " + layout + " 1 " + std::to_string(group_size) + " " + shape;
}

template <typename T>
std::vector<T> whole_v1(const T& codes, Maybe<T> scales, Text shape, Text format,
                        int64_t group_size, Text layout, Text dtype) {
  return whole_v2(codes, scales, {}, describe(shape, format, group_size, layout), dtype);
}

template <typename T>
std::vector<T> selected_v1(const T& codes, Maybe<T> scales, const T& indexes, Text shape,
                           Text format, int64_t group_size, Text layout, Text dtype,
                           bool validate) {
  const std::string text = describe(shape, format, group_size, layout);
  return selected_v2(codes, scales, {}, indexes, text, dtype, validate);
}

Dtypes whole_v2_dtypes(DataType, Maybe<DataType>, Maybe<DataType>, Text, Text dtype) {
  return {output_dtype(dtype)};
}

Dtypes selected_v2_dtypes(DataType, Maybe<DataType>, Maybe<DataType>, DataType, Text, Text dtype,
                          bool) {
  return {output_dtype(dtype)};
}

Dtypes scales_v1_dtypes(DataType, Maybe<DataType>, Maybe<DataType>) { return {DataType::FLOAT32}; }

Dtypes whole_v1_dtypes(DataType, Maybe<DataType>, Text, Text, int64_t, Text, Text dtype) {
  return {output_dtype(dtype)};
}

Dtypes selected_v1_dtypes(DataType, Maybe<DataType>, DataType, Text, Text, int64_t, Text,
                          Text dtype, bool) {
  return {output_dtype(dtype)};
}

}  // namespace
}  // namespace pco::quantization

using namespace pco;
using namespace pco::quantization;

PD_BUILD_OP(pco_dequantize_v2)
    .Inputs({"Codes", paddle::Optional("Scales"), paddle::Optional("OuterScales")})
    .Attrs({"description: std::string", "out_dtype: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kDequantize, whole_v2<Tensor>))
    .SetInferShapeFn(PCO_INFER_SHAPES(whole_v2<Shape>, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(whole_v2_dtypes));

PD_BUILD_OP(pco_selective_dequantize_v2)
    .Inputs({"Codes", paddle::Optional("Scales"), paddle::Optional("OuterScales"), "Indexes"})
    .Attrs({"description: std::string", "out_dtype: std::string", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kSelective, selected_v2<Tensor>))
    .SetInferShapeFn(PCO_INFER_SHAPES(selected_v2<Shape>, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(selected_v2_dtypes));

PD_BUILD_OP(pco_decode_scales)
    .Inputs({"Codes", paddle::Optional("Scales"), paddle::Optional("OuterScales")})
    .Attrs({"description: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kGetScales, scales_v1<Tensor>))
    .SetInferShapeFn(PCO_INFER_SHAPES(scales_v1<Shape>, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(scales_v1_dtypes));

PD_BUILD_OP(pco_dequantize)
    .Inputs({"Codes", paddle::Optional("Scales")})
    .Attrs({"shape: std::string", "format: std::string", "group_size: int64_t",
            "layout: std::string", "out_dtype: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kDequantize, whole_v1<Tensor>))
    .SetInferShapeFn(PCO_INFER_SHAPES(whole_v1<Shape>, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(whole_v1_dtypes));

PD_BUILD_OP(pco_selective_dequantize)
    .Inputs({"Codes", paddle::Optional("Scales"), "Indexes"})
    .Attrs({"shape: std::string", "format: std::string", "group_size: int64_t",
            "layout: std::string", "out_dtype: std::string", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kSelective, selected_v1<Tensor>))
    .SetInferShapeFn(PCO_INFER_SHAPES(selected_v1<Shape>, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(selected_v1_dtypes));
