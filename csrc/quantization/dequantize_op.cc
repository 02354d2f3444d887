#include "quantization/dequantize_op.h"

#include "binding/quantized_tensor.h"
#include "binding/register.h"

namespace pco::quantization {
namespace {

using namespace formats;

Shape selected_shape(const Shape& shape, const Shape& indexes) {
  kSelective.check_rank("indexes", indexes);
  if (shape.empty()) kSelective.fail("q must have an axis to index");
  Shape selected = indexes;
  selected.insert(selected.end(), shape.begin() + 1, shape.end());
  kSelective.check_rank("the result for these indexes", selected);
  kSelective.check_size("the result for these indexes", selected);
  return selected;
}

template <typename T>
QuantizedTensor read(const Op& op, const std::vector<T>& fields, const std::string& description) {
  return {op, "q", Description::parse(op, "q", description), Span(fields)};
}

}  // namespace

DataType output_dtype(const std::string& name) {
  if (name == "float16") return DataType::FLOAT16;
  return name == "bfloat16" ? DataType::BFLOAT16 : DataType::FLOAT32;
}

Shapes decode(const Shapes& fields, const Shape* indexes, const std::string& description,
              const std::string&, bool) {
  const Shape shape = read(indexes ? kSelective : kDequantize, fields, description).shape;
  return {indexes ? selected_shape(shape, *indexes) : shape};
}

Tensors decode(const Tensors& fields, const Tensor* indexes, const std::string& description,
               const std::string& dtype, bool validate) {
  const Op& op = indexes ? kSelective : kDequantize;
  const QuantizedTensor q = read(op, fields, description);
  const Tensor& codes = fields[0];
  const Argument picks{"indexes", indexes ? *indexes : codes};
  Tensor out;
  op.run({{"q.codes", codes}, picks}, [&](auto device) {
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
                            Codec(q.scheme.element),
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

template <>
Shapes decode_scales(const Shapes& fields, const std::string& description) {
  return {read(kGetScales, fields, description).shape_of(kScales)};
}

template <>
Tensors decode_scales(const Tensors& fields, const std::string& description) {
  const QuantizedTensor q = read(kGetScales, fields, description);
  Tensor out;
  kGetScales.run({{"q.codes", fields[0]}}, [&](auto device) {
    out = allocate({q.shape_of(q.packed ? kCodes : kScales)[0], 1}, DataType::FLOAT32,
                   fields[0].place());
    if (out.numel() == 0) return;
    for_each(device, out.numel(), DecodeScale{q.layout(), static_cast<float*>(out.data())});
  });
  return {out};
}

namespace {

// The two ops are registered apart because empty indexes could not be an optional input.
template <typename T>
std::vector<T> whole(const std::vector<T>& fields, const std::string& description,
                     const std::string& dtype) {
  return decode(fields, nullptr, description, dtype, false);
}

template <typename T>
std::vector<T> selected(const std::vector<T>& fields, const T& indexes,
                        const std::string& description, const std::string& dtype, bool validate) {
  return decode(fields, &indexes, description, dtype, validate);
}

Dtypes dequantize_dtypes(const Dtypes&, const std::string&, const std::string& dtype) {
  return {output_dtype(dtype)};
}

Dtypes selective_dtypes(const Dtypes&, DataType, const std::string&, const std::string& dtype,
                        bool) {
  return {output_dtype(dtype)};
}

Dtypes decode_scales_dtypes(const Dtypes&) { return {DataType::FLOAT32}; }

// get_scales for the packed layout, where the format of the codes makes no difference.
Shapes get_scales_shapes(const Shape& codes) {
  if (codes.size() != 2 || (codes[1] >= 0 && codes[1] <= static_cast<int64_t>(sizeof(float)))) {
    kGetScales.fail("q.codes must have a row of codes and a scale for each group, but has shape ",
                    codes);
  }
  return {{codes[0], 1}};
}

Dtypes get_scales_dtypes(DataType) { return {DataType::FLOAT32}; }

Tensors get_scales_op(const Tensor& codes) {
  const std::string n_group = std::to_string(get_scales_shapes(codes.shape())[0][0]);
  const std::string bytes = std::to_string(codes.shape()[1] - sizeof(float));
  return decode_scales<Tensor>({codes}, "fp8_e4m3 packed 1 " + bytes + " " + n_group + " " + bytes);
}

}  // namespace
}  // namespace pco::quantization

using namespace pco;
using namespace pco::quantization;

PD_BUILD_OP(pco_dequantize_v3)
    .Inputs({paddle::Vec("Fields")})
    .Attrs({"description: std::string", "out_dtype: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kDequantize, whole<Tensor>))
    .SetInferShapeFn(PCO_INFER_SHAPES(whole<Shape>, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(dequantize_dtypes));

PD_BUILD_OP(pco_selective_dequantize_v3)
    .Inputs({paddle::Vec("Fields"), "Indexes"})
    .Attrs({"description: std::string", "out_dtype: std::string", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kSelective, selected<Tensor>))
    .SetInferShapeFn(PCO_INFER_SHAPES(selected<Shape>, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(selective_dtypes));

PD_BUILD_OP(pco_decode_scales_v2)
    .Inputs({paddle::Vec("Fields")})
    .Attrs({"description: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kGetScales, decode_scales<Tensor>))
    .SetInferShapeFn(PCO_INFER_SHAPES(decode_scales<Shape>, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(decode_scales_dtypes));

PD_BUILD_OP(pco_get_scales)
    .Inputs({"Codes"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kGetScales, get_scales_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(get_scales_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(get_scales_dtypes));
