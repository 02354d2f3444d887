#include "binding/register.h"
#include "quantization/stored.h"

namespace pco::quantization {
namespace {

constexpr Op kDequantize("dequantize");
constexpr Op kSelective("selective_dequantize");
constexpr Op kGetScales("get_scales");

Shape selected_shape(const Shape& shape, const Shape& indexes) {
  kSelective.check_rank("indexes", indexes);
  if (shape.empty()) kSelective.fail("q must have an axis to index");
  Shape selected = indexes;
  selected.insert(selected.end(), shape.begin() + 1, shape.end());
  kSelective.check_rank("the result for these indexes", selected);
  kSelective.check_size("the result for these indexes", selected);
  return selected;
}

DataType output_dtype(const std::string& name) {
  if (name == "float16") return DataType::FLOAT16;
  return name == "bfloat16" ? DataType::BFLOAT16 : DataType::FLOAT32;
}

// From the inputs of an op, or from their shapes.
template <typename T>
Stored read(const Op& op, const T& codes, const paddle::optional<T>& scales,
            const paddle::optional<T>& outer_scales, const std::string& description) {
  return Stored(op, "q", parse_description(op, description), codes, scales.get_ptr(),
                outer_scales.get_ptr());
}

Tensors decode(const Tensor& codes, const MaybeTensor& scales, const MaybeTensor& outer_scales,
               const Tensor* indexes, const std::string& description, const std::string& dtype,
               bool validate) {
  const Op& op = indexes ? kSelective : kDequantize;
  const Argument picks{"indexes", indexes ? *indexes : codes};
  Tensor out;
  op.run({{"q.codes", codes}, picks}, [&](auto device) {
    const Stored q = read(op, codes, scales, outer_scales, description);
    out = allocate(indexes ? selected_shape(q.shape, indexes->shape()) : q.shape,
                   output_dtype(dtype), codes.place());

    const bool is_vector = q.shape.size() < 2;
    const int64_t n_slice = is_vector && !indexes ? 1 : q.shape[0];
    Slices slices{indexes ? op.integers(picks) : Integers{},
                  indexes ? picks.tensor.numel() : n_slice,
                  n_slice,
                  {}};
    if (slices.n_index == 0) return;
    const int64_t bad = op.find_invalid(device, validate, codes.place(), [&](FirstInvalid invalid) {
      slices.invalid = invalid;
      if (count_of(q.shape) == 0) {
        fill_zero(device, data_of(out), bytes_of(out));
        return for_each(device, invalid ? slices.n_index : 0, CheckIndex{slices});
      }
      const Layout layout = q.layout();
      const Dequantize work{layout,
                            Codec(q.scheme.format),
                            op.float_type({"dtype", out}),
                            slices,
                            Divisor(is_vector ? 1 : layout.n_row / n_slice),
                            out.data()};
      if (is_vector && indexes) return for_each(device, slices.n_index, SelectElement{work});
      dequantize(device, work);
    });
    if (bad < 0) return;
    op.fail("indexes must be from 0 to ", n_slice - 1, ", but element ", bad, " is ",
            fetch(device, slices.indexes, bad));
  });
  return {out};
}

// The two ops are registered apart because empty indexes could not be an optional input.
Shapes dequantize_shapes(const Shape& codes, const MaybeShape& scales,
                         const MaybeShape& outer_scales, const std::string& description,
                         const std::string&) {
  return {read(kDequantize, codes, scales, outer_scales, description).shape};
}

Dtypes dequantize_dtypes(DataType, const MaybeDtype&, const MaybeDtype&, const std::string&,
                         const std::string& dtype) {
  return {output_dtype(dtype)};
}

Tensors dequantize_op(const Tensor& codes, const MaybeTensor& scales,
                      const MaybeTensor& outer_scales, const std::string& description,
                      const std::string& dtype) {
  return decode(codes, scales, outer_scales, nullptr, description, dtype, false);
}

Shapes selective_shapes(const Shape& codes, const MaybeShape& scales,
                        const MaybeShape& outer_scales, const Shape& indexes,
                        const std::string& description, const std::string&, bool) {
  const Stored q = read(kSelective, codes, scales, outer_scales, description);
  return {selected_shape(q.shape, indexes)};
}

Dtypes selective_dtypes(DataType, const MaybeDtype&, const MaybeDtype&, DataType,
                        const std::string&, const std::string& dtype, bool) {
  return {output_dtype(dtype)};
}

Tensors selective_op(const Tensor& codes, const MaybeTensor& scales,
                     const MaybeTensor& outer_scales, const Tensor& indexes,
                     const std::string& description, const std::string& dtype, bool validate) {
  return decode(codes, scales, outer_scales, &indexes, description, dtype, validate);
}

// get_scales for scales of one byte.
Shapes decode_scales_shapes(const Shape& codes, const MaybeShape& scales,
                            const MaybeShape& outer_scales, const std::string& description) {
  return {read(kGetScales, codes, scales, outer_scales, description).scales_shape()};
}

Dtypes decode_scales_dtypes(DataType, const MaybeDtype&, const MaybeDtype&) {
  return {DataType::FLOAT32};
}

Tensors decode_scales_op(const Tensor& codes, const MaybeTensor& scales,
                         const MaybeTensor& outer_scales, const std::string& description) {
  Tensor out;
  kGetScales.run({{"q.codes", codes}}, [&](auto device) {
    const Stored q = read(kGetScales, codes, scales, outer_scales, description);
    out = allocate(q.scales_shape(), DataType::FLOAT32, codes.place());
    if (out.numel() == 0) return;
    for_each(device, out.numel(), DecodeScale{q.layout(), static_cast<float*>(out.data())});
  });
  return {out};
}

// get_scales for the packed layout.
Shapes get_scales_shapes(const Shape& codes) {
  if (codes.size() != 2 || (codes[1] >= 0 && codes[1] <= static_cast<int64_t>(sizeof(float)))) {
    kGetScales.fail("q.codes must have a row of codes and a scale for each group, but has shape ",
                    codes);
  }
  return {{codes[0], 1}};
}

Dtypes get_scales_dtypes(DataType) { return {DataType::FLOAT32}; }

Tensors get_scales_op(const Tensor& codes) {
  Tensor scales;
  kGetScales.run({{"q.codes", codes}}, [&](auto device) {
    kGetScales.check_dtype({"q.codes", codes}, DataType::UINT8);
    scales = allocate(get_scales_shapes(codes.shape())[0], DataType::FLOAT32, codes.place());
    for_each(device, scales.numel(),
             ExtractScale{static_cast<const uint8_t*>(data_of(codes)), codes.shape()[1],
                          static_cast<float*>(data_of(scales))});
  });
  return {scales};
}

// The ops of version 1, which saved programs call.
namespace v1 {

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

}  // namespace v1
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
    .SetKernelFn(PCO_KERNEL(kGetScales, decode_scales_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(decode_scales_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(decode_scales_dtypes));

PD_BUILD_OP(pco_dequantize)
    .Inputs({"Codes", paddle::Optional("Scales")})
    .Attrs({"shape: std::string", "format: std::string", "group_size: int64_t",
            "layout: std::string", "out_dtype: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kDequantize, v1::whole_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(v1::whole_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(v1::whole_dtypes));

PD_BUILD_OP(pco_selective_dequantize)
    .Inputs({"Codes", paddle::Optional("Scales"), "Indexes"})
    .Attrs({"shape: std::string", "format: std::string", "group_size: int64_t",
            "layout: std::string", "out_dtype: std::string", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kSelective, v1::slices_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(v1::slices_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(v1::slices_dtypes));

PD_BUILD_OP(pco_get_scales)
    .Inputs({"Codes"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kGetScales, get_scales_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(get_scales_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(get_scales_dtypes));
