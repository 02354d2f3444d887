#include <cstdlib>
#include <utility>

#include "binding/register.h"
#include "quantization/dequantize.h"
#include "quantization/storage.h"

namespace pco::quantization {
namespace {

constexpr Op kDequantize("dequantize");
constexpr Op kSelective("selective_dequantize");
constexpr Op kGetScales("get_scales");

// A shape comes as "2 3": Paddle's shape functions cannot take a list of 64-bit integers.
Shape parse(const Op& op, const std::string& sizes) {
  Shape shape;
  char* end;
  for (const char* next = sizes.c_str();; next = end) {
    const int64_t size = std::strtoll(next, &end, 10);
    if (end == next) break;
    shape.push_back(size);
  }
  op.check_rank("q.shape", shape);
  op.check_size("q.shape", shape);
  return shape;
}

// Fills in the sizes that a static program left open, where the codes tell them.
Shape resolve(const Storage& storage, Shape shape, const Shape& codes) {
  if (count_of(shape) >= 0) return shape;
  const auto open = std::find_if(shape.begin(), shape.end(), [](int64_t size) { return size < 0; });
  if (!storage.packed) {
    for (size_t axis = 0; axis + 1 < std::min(shape.size(), codes.size()); ++axis) {
      if (shape[axis] < 0) shape[axis] = codes[axis];
    }
  } else if (!codes.empty() && codes[0] >= 0) {
    *open = 1;
    const int64_t groups = count_of(Shape(shape.begin(), shape.end() - 1)) * storage.row_groups();
    *open = groups > 0 ? codes[0] / groups : kUnknown;
  }
  return shape;
}

// A quantized tensor's arguments, checked against each other.
struct Stored {
  Shape shape;
  Storage storage;

  Stored(const Op& op, const Shape& codes, const Shape* scales, const Shape& sizes,
         const std::string& format, int64_t group_size, const std::string& layout)
      : shape(resolve(Storage(op, sizes, format, group_size, layout), sizes, codes)),
        storage(op, shape, format, group_size, layout) {
    op.check_shape("q.codes", codes, storage.codes_shape());
    // Paddle passes an empty optional tensor as none.
    if (storage.packed ? scales != nullptr : !scales && storage.scales_shape()[0] != 0)
      op.fail("q.scales must be given in the planar layout, and only there");
    if (scales) op.check_shape("q.scales", *scales, storage.scales_shape());
  }

  Shape output_shape(const Op& op, const Shape* indexes) const {
    if (!indexes) return shape;
    op.check_rank("indexes", *indexes);
    if (shape.empty()) op.fail("q must have an axis to index");
    Shape selected = *indexes;
    selected.insert(selected.end(), shape.begin() + 1, shape.end());
    op.check_rank("the result for these indexes", selected);
    op.check_size("the result for these indexes", selected);
    return selected;
  }
};

DataType output_dtype(const std::string& name) {
  if (name == "float16") return DataType::FLOAT16;
  return name == "bfloat16" ? DataType::BFLOAT16 : DataType::FLOAT32;
}

// If the rows hold only full groups, a slice's rows can be treated as one long row, which is
// faster.
void merge_rows(Dequantize& work) {
  Layout& layout = work.layout;
  if (layout.width % layout.group_size != 0) return;
  int64_t merged = work.slice_rows.value();
  if (!work.slices.indexes.data) merged *= std::exchange(work.slices.n_index, 1);
  layout.n_row /= merged, layout.width *= merged, layout.row_stride *= merged;
  layout.row_groups = Divisor(layout.row_groups.value() * merged);
  work.slice_rows = Divisor(1);
}

// The two ops are registered apart because empty indexes could not be an optional input.
Shapes dequantize_shapes(const Shape& codes, const MaybeShape& scales, const std::string& shape,
                         const std::string& format, int64_t group_size, const std::string& layout,
                         const std::string&) {
  return {Stored(kDequantize, codes, scales.get_ptr(), parse(kDequantize, shape), format,
                 group_size, layout)
              .shape};
}

Shapes selective_shapes(const Shape& codes, const MaybeShape& scales, const Shape& indexes,
                        const std::string& shape, const std::string& format, int64_t group_size,
                        const std::string& layout, const std::string&, bool) {
  return {Stored(kSelective, codes, scales.get_ptr(), parse(kSelective, shape), format, group_size,
                 layout)
              .output_shape(kSelective, &indexes)};
}

Dtypes dequantize_dtypes(DataType, const paddle::optional<DataType>&, const std::string&,
                         const std::string&, int64_t, const std::string&,
                         const std::string& dtype) {
  return {output_dtype(dtype)};
}

Dtypes selective_dtypes(DataType, const paddle::optional<DataType>&, DataType, const std::string&,
                        const std::string&, int64_t, const std::string&, const std::string& dtype,
                        bool) {
  return {output_dtype(dtype)};
}

Tensors decode(const Tensor& codes, const MaybeTensor& scales, const Tensor* indexes,
               const std::string& shape, const std::string& format, int64_t group_size,
               const std::string& layout, const std::string& dtype, bool validate) {
  const Op& op = indexes ? kSelective : kDequantize;
  const Argument scales_argument{"q.scales", scales ? *scales : codes},
      picks{"indexes", indexes ? *indexes : codes};
  Tensor out;
  op.run({{"q.codes", codes}, scales_argument, picks}, [&](auto device) {
    const Shape scales_shape = scales_argument.tensor.shape(), picks_shape = picks.tensor.shape();
    const Stored stored(op, codes.shape(), scales ? &scales_shape : nullptr, parse(op, shape),
                        format, group_size, layout);
    if (count_of(stored.shape) < 0)
      op.fail("q.shape must have at most one open size, but is ", parse(op, shape));
    op.check_dtype({"q.codes", codes}, DataType::UINT8);
    if (scales) op.check_dtype(scales_argument, DataType::FLOAT32);
    out = allocate(stored.output_shape(op, indexes ? &picks_shape : nullptr), output_dtype(dtype),
                   codes.place());

    const bool is_vector = stored.shape.size() < 2;
    const int64_t n_slice = is_vector && !indexes ? 1 : stored.shape[0];
    Slices slices{indexes ? op.integers(picks) : Integers{},
                  indexes ? picks.tensor.numel() : n_slice,
                  n_slice,
                  {}};
    if (slices.n_index == 0) return;
    const int64_t bad = op.find_invalid(device, validate, codes.place(), [&](FirstInvalid invalid) {
      slices.invalid = invalid;
      if (count_of(stored.shape) == 0) {
        fill_zero(device, data_of(out), bytes_of(out));
        return for_each(device, invalid ? slices.n_index : 0, CheckIndex{slices});
      }
      const Layout places = stored.storage.layout(codes, data_of(scales_argument.tensor));
      Dequantize work{places,
                      Codec(stored.storage.format),
                      op.float_type({"dtype", out}),
                      slices,
                      Divisor(is_vector ? 1 : places.n_row / n_slice),
                      out.data()};
      if (is_vector && indexes) return for_each(device, slices.n_index, SelectElement{work});
      merge_rows(work);
      dequantize(device, work);
    });
    if (bad < 0) return;
    op.fail("indexes must be from 0 to ", n_slice - 1, ", but element ", bad, " is ",
            fetch(device, slices.indexes, bad));
  });
  return {out};
}

Tensors dequantize_op(const Tensor& codes, const MaybeTensor& scales, const std::string& shape,
                      const std::string& format, int64_t group_size, const std::string& layout,
                      const std::string& dtype) {
  return decode(codes, scales, nullptr, shape, format, group_size, layout, dtype, false);
}

Tensors selective_op(const Tensor& codes, const MaybeTensor& scales, const Tensor& indexes,
                     const std::string& shape, const std::string& format, int64_t group_size,
                     const std::string& layout, const std::string& dtype, bool validate) {
  return decode(codes, scales, &indexes, shape, format, group_size, layout, dtype, validate);
}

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

}  // namespace
}  // namespace pco::quantization

using namespace pco::quantization;

PD_BUILD_OP(pco_dequantize)
    .Inputs({"Codes", paddle::Optional("Scales")})
    .Attrs({"shape: std::string", "format: std::string", "group_size: int64_t",
            "layout: std::string", "out_dtype: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kDequantize, dequantize_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(dequantize_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(dequantize_dtypes));

PD_BUILD_OP(pco_selective_dequantize)
    .Inputs({"Codes", paddle::Optional("Scales"), "Indexes"})
    .Attrs({"shape: std::string", "format: std::string", "group_size: int64_t",
            "layout: std::string", "out_dtype: std::string", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kSelective, selective_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(selective_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(selective_dtypes));

PD_BUILD_OP(pco_get_scales)
    .Inputs({"Codes"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kGetScales, get_scales_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(get_scales_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(get_scales_dtypes));
