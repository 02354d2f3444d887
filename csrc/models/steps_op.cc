// The decoder's ops other than its products.
#include "binding/register.h"
#include "models/checks.h"
#include "models/steps.h"

namespace pco::models {
namespace {

DataType named_dtype(const std::string& name) {
  constexpr DataType kDtypes[] = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16};
  return kDtypes[kOp.choose("dtype", name, {"float32", "float16", "bfloat16"})];
}

Tensors embed(const Tensor& table, const Tensor& ids, const std::string& dtype, bool validate) {
  Tensor out;
  kOp.run({{"the embedding", table}, {"ids", ids}}, [&](auto device) {
    const Shape sizes = matrix_shape({"the embedding", table});
    Shape shape = rows_shape({"ids", ids});
    shape.push_back(sizes[1]);
    kOp.check_size("the embedding of ids", shape);
    out = allocate(shape, named_dtype(dtype), table.place());
    Embed step{floats({"the embedding", table}), floats({"", out}), kOp.integers({"ids", ids}),
               sizes[0], Divisor(sizes[1])};
    const int64_t wrong =
        kOp.find_invalid(device, validate, ids.place(), [&](FirstInvalid invalid) {
          step.invalid = invalid;
          for_each(device, out.numel(), step);
        });
    if (wrong < 0) return;
    kOp.fail("ids must be from 0 to ", sizes[0] - 1, ", but has ", fetch(device, step.ids, wrong));
  });
  return {out};
}

Tensors scale_add(const Tensor& x, const MaybeTensor& y, float scale) {
  Tensor out;
  kOp.run({{"x", x}, {"y", y ? *y : x}}, [&](auto device) {
    if (y) check_like({"y", *y}, x, x.shape());
    out = allocate(x.shape(), x.dtype(), x.place());
    for_each(
        device, x.numel(),
        ScaleAdd{floats({"x", x}), y ? floats({"y", *y}) : Floats{}, floats({"", out}), scale});
  });
  return {out};
}

void advance(Tensor& ids, Tensor& lengths, Tensor& history, const Tensor& tokens,
             const Tensor& logits) {
  kOp.run({{"ids", ids},
           {"lengths", lengths},
           {"history", history},
           {"tokens", tokens},
           {"logits", logits}},
          [&](auto device) {
            const Shape shape = matrix_shape({"logits", logits});
            const int64_t n_row = shape[0], capacity = matrix_shape({"history", history})[1];
            kOp.check_dtype({"ids", ids}, DataType::INT64);
            kOp.check_shape("ids", ids.shape(), {n_row, 1});
            check_like({"lengths", lengths}, ids, {n_row});
            check_like({"history", history}, ids, {n_row, capacity});
            check_like({"tokens", tokens}, ids, {n_row});
            for_each(device, n_row,
                     Advance{int64s(ids), int64s(lengths), int64s(history), int64s(tokens),
                             floats({"logits", logits}), capacity, shape[1]});
          });
}

Tensors converted(const Tensor& x, const std::string& dtype, bool transposes) {
  Tensor out;
  kOp.run({{"x", x}}, [&](auto device) {
    Shape shape = rows_shape({"x", x});
    if (transposes && shape.size() < 2) kOp.fail("x must have two axes, but has shape ", shape);
    const int64_t width = shape.back(), height = transposes ? size_from_end(shape, 1) : 1;
    if (transposes) std::swap(shape.back(), shape[shape.size() - 2]);
    out = allocate(shape, named_dtype(dtype), x.place());
    convert(device,
            {floats({"x", x}), floats({"", out}), x.numel() / (height * width), height, width});
  });
  return {out};
}

}  // namespace
}  // namespace pco::models

using namespace pco::models;
using paddle::Optional;

PD_BUILD_OP(pco_models_embed)
    .Inputs({"Table", "Ids"})
    .Attrs({"dtype: std::string", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, embed));

PD_BUILD_OP(pco_models_scale_add)
    .Inputs({"X", Optional("Y")})
    .Attrs({"scale: float"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, scale_add));

PD_BUILD_OP(pco_models_advance_inplace)
    .Inputs({"Ids", "Lengths", "History", "Tokens", "Logits"})
    .Outputs({"IdsOut", "LengthsOut", "HistoryOut"})
    .SetInplaceMap({{"Ids", "IdsOut"}, {"Lengths", "LengthsOut"}, {"History", "HistoryOut"}})
    .SetKernelFn(PCO_KERNEL(kOp, advance));

PD_BUILD_OP(pco_models_convert)
    .Inputs({"X"})
    .Attrs({"dtype: std::string", "transposes: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, converted));
