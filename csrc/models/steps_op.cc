// The decoder's own ops. They run only in dygraph and without gradients, so they infer no shapes,
// and no saved program names them. paddle_custom_ops/models/ops.py says what each computes.
#include "binding/products.h"
#include "binding/register.h"
#include "models/steps.h"

namespace pco::models {
namespace {

constexpr Op kOp("model");

Floats floats(const Argument& argument) {
  kOp.up_to_float32(argument);
  return kOp.floats(argument);
}

DataType named_dtype(const std::string& name) {
  constexpr DataType kDtypes[] = {DataType::FLOAT32, DataType::FLOAT16, DataType::BFLOAT16};
  return kDtypes[kOp.choose("dtype", name, {"float32", "float16", "bfloat16"})];
}

// Checks that a tensor has elements, and at least one axis.
Shape rows_shape(const Argument& argument) {
  const Shape shape = argument.tensor.shape();
  if (shape.empty() || argument.tensor.numel() == 0 || shape.back() > gemm::kMaxSize ||
      argument.tensor.numel() / shape.back() > gemm::kMaxSize) {
    kOp.fail(argument.name, " must have 1 to 2^30 rows and columns, but has shape ", shape);
  }
  return shape;
}

Shape matrix_shape(const Argument& argument) {
  kOp.check_shape(argument.name, argument.tensor.shape(), {kUnknown, kUnknown});
  return rows_shape(argument);
}

void check_like(const Argument& argument, const Tensor& like, const Shape& shape) {
  kOp.check_dtype(argument, like.dtype());
  kOp.check_shape(argument.name, argument.tensor.shape(), shape);
}

Tensors linear(const Tensor& x, const Tensor& matrix, const MaybeTensor& bias) {
  Tensor out;
  kOp.run({{"x", x}, {"a weight", matrix}}, [&](auto device) {
    kOp.up_to_float32({"x", x});
    const Shape shape = rows_shape({"x", x});
    Weight<Tensor> weight(kOp, "a weight", {&matrix, 1});
    weight.shape = matrix_shape({"a weight", matrix});
    kOp.check_shape("x", shape, with_last(shape, weight.shape[1]));
    if (bias) kOp.check_shape("a bias", bias->shape(), {weight.shape[0]});
    Products products(kOp, device, {"x", x}, x.numel() / shape.back());
    WeightProduct product = products.with(gemm::Form::kTransposed, weight);
    product.b[0].fields[0].step = bytes_of(matrix);  // It may run as one group.
    if (bias) product.epilogue.bias[0] = products.arrays({kOp, "a bias", {&*bias, 1}});
    out = reshaped(products.multiply(x, product), with_last(shape, weight.shape[0]));
  });
  return {out};
}

// It is the epilogue of a gated product.
Tensors swiglu(const Tensor& gate, const Tensor& up) {
  Tensor out;
  kOp.run({{"gate", gate}, {"up", up}}, [&](auto device) {
    const Shape shape = rows_shape({"gate", gate});
    check_like({"up", up}, gate, shape);
    if (gate.is_cpu()) kOp.check_dtype({"gate", gate}, DataType::FLOAT32);
    out = allocate(shape, gate.dtype(), gate.place());
    gemm::Product product{kOp.up_to_float32({"gate", gate}), gemm::Form::kPlain};
    product.n = shape.back(), product.m = gate.numel() / product.n, product.n_part = 2;
    product.make_gated(gemm::Activation::kSwiGlu, gemm::Order::kSeparate);
    product.epilogue.out = gemm::Arrays::at(out.data());
    gemm::finish(device, {product, 0, {0, product.m}, {gate.data(), up.data()}});
  });
  return {out};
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

Tensors join(const Tensor& q, const Tensor& k, const Tensor& v) {
  Tensor out;
  kOp.run({{"q", q}, {"k", k}, {"v", v}}, [&](auto device) {
    const Shape shape = rows_shape({"q", q});
    const int64_t kv_width = rows_shape({"k", k}).back(), width = shape.back() + 2 * kv_width;
    check_like({"k", k}, q, with_last(shape, kv_width));
    check_like({"v", v}, q, k.shape());
    out = allocate(with_last(shape, width), q.dtype(), q.place());
    for_each(device, out.numel(),
             Join{floats({"q", q}), floats({"k", k}), floats({"v", v}), floats({"", out}),
                  shape.back(), kv_width, Divisor(width)});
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

PD_BUILD_OP(pco_models_linear)
    .Inputs({"X", "Weight", Optional("Bias")})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, linear));

PD_BUILD_OP(pco_models_swiglu)
    .Inputs({"Gate", "Up"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, swiglu));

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

PD_BUILD_OP(pco_models_join)
    .Inputs({"Q", "K", "V"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, join));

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
