// grouped_matmul. Its operands are x, and then the weights: stacked, or one for each expert. They
// come as one list, because a grad op with a list among several outputs fails in static programs.
// Quantized weights have no gradient, and an op of their own.
#include "binding/products.h"
#include "binding/register.h"
#include "moe/checks.h"

namespace pco::moe {
namespace {

using gemm::Form;

constexpr Op kGrouped("grouped_matmul");

// For x and for the weights: whether the backward pass is to compute its gradient.
using Wanted = std::vector<int>;

template <typename T>
Weight<T> float_weight(const std::vector<T>& operands, const Wanted& wanted) {
  if (operands.size() < 2 || wanted.size() != 2) kGrouped.fail("x and weight must be given");
  return {kGrouped, "weight", Span(operands).after(1)};
}

template <typename T>
Weight<T> quantized_weight(const std::vector<T>& fields, const std::string& description) {
  if (description.empty()) kGrouped.fail("weight must be quantized");
  return {kGrouped, "weight", fields, description};
}

template <typename T>
Shape check_shapes(const Shape& x, Weight<T>& weight, const Shape& counts) {
  if (x.size() != 2 || x[0] > gemm::kMaxSize || x[1] > gemm::kMaxSize) {
    kGrouped.fail("x must have shape [rows, K], each at most 2^30, but has ", x);
  }
  if (counts.size() != 1 || counts[0] > kMaxCountedExperts) {
    kGrouped.fail("counts must have shape [experts], with at most 2^24, but has ", counts);
  }
  weight.check(counts[0], {x[1], kUnknown}, {"K", "N"});
  kGrouped.check_size("the result for this x and weight", {x[0], weight.shape[1]});
  return {x[0], weight.shape[1]};
}

Shapes grouped_shapes(const Shapes& operands, const Shape& counts, const Wanted& wanted, bool) {
  Weight<Shape> weight = float_weight(operands, wanted);
  return {check_shapes(operands[0], weight, counts)};
}

Shapes quantized_shapes(const Shape& x, const Shapes& fields, const Shape& counts,
                        const std::string& description, bool) {
  Weight<Shape> weight = quantized_weight(fields, description);
  return {check_shapes(x, weight, counts)};
}

Dtypes grouped_dtypes(const Dtypes& operands, DataType) { return {operands.at(0)}; }
Dtypes quantized_dtypes(DataType x, const Dtypes&, DataType) { return {x}; }

gemm::Groups groups_of(const Tensor& x, const Tensor& counts) {
  return {kGrouped.integers({"counts", counts}), static_cast<int>(counts.numel()), x.shape()[0],
          gemm::kNoCapacity};
}

template <typename Device>
Tensor multiply(Products<Device>& products, Form form, const Tensor& a,
                const Weight<Tensor>& weight) {
  Tensor out = products.multiply(a, products.with(form, weight));
  products.zero_rest(out);
  return out;
}

Tensors forward_with(const Tensor& x, Weight<Tensor> weight, const Tensor& counts, bool validate) {
  check_shapes(x.shape(), weight, counts.shape());
  Tensor out;
  kGrouped.run({{"x", x}, {"counts", counts}}, [&](auto device) {
    const gemm::Groups groups = groups_of(x, counts);
    const int64_t bad =
        kGrouped.find_invalid(device, validate, x.place(), [&](FirstInvalid invalid) {
          Products products(kGrouped, device, {"x", x}, groups, invalid);
          out = multiply(products, Form::kPlain, x, weight);
        });
    if (bad < 0) return;
    const int64_t count = fetch(device, groups.counts, bad);
    if (count < 0) kGrouped.fail("counts must not be negative, but element ", bad, " is ", count);
    kGrouped.fail("counts must sum to at most the ", groups.n_row, " rows of x, but element ", bad,
                  ", which is ", count, ", goes past them");
  });
  return {out};
}

Tensors forward(const Tensors& operands, const Tensor& counts, const Wanted& wanted,
                bool validate) {
  return forward_with(operands[0], float_weight(operands, wanted), counts, validate);
}

Tensors quantized_forward(const Tensor& x, const Tensors& fields, const Tensor& counts,
                          const std::string& description, bool validate) {
  return forward_with(x, quantized_weight(fields, description), counts, validate);
}

// The gradient of x, and then those of a float weight. One that is not wanted is empty.
Tensors backward_with(const Tensor& x, Weight<Tensor> weight, const Tensor& counts,
                      const Tensor& grad, const Wanted& wanted) {
  const Shape shape = check_shapes(x.shape(), weight, counts.shape());
  Tensors grads;
  kGrouped.run({{"x", x}, {"the output gradient", grad}}, [&](auto device) {
    kGrouped.check_gradient(grad, shape, x.dtype());
    Products products(kGrouped, device, {"x", x}, groups_of(x, counts));
    grads.push_back(wanted[0] ? multiply(products, Form::kTransposed, grad, weight)
                              : allocate({0}, x.dtype(), x.place()));
    if (weight.quantized) return;
    for (const Tensor& own : weight.tensors) {
      grads.push_back(allocate(wanted[1] ? own.shape() : Shape{0}, x.dtype(), x.place()));
    }
    if (grads[1].numel() > 0) products.weight_grad(x, data_of(grad), Span(grads).after(1));
  });
  return grads;
}

Tensors backward(const Tensors& operands, const Tensor& counts, const Tensor& grad,
                 const Wanted& wanted, bool) {
  return backward_with(operands[0], float_weight(operands, wanted), counts, grad, wanted);
}

Tensors quantized_backward(const Tensor& x, const Tensors& fields, const Tensor& counts,
                           const Tensor& grad, const std::string& description, bool) {
  return backward_with(x, quantized_weight(fields, description), counts, grad, {true, false});
}

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;
using paddle::Vec;

PD_BUILD_OP(pco_moe_grouped_matmul)
    .Inputs({Vec("Operands"), "Counts"})
    .Attrs({"wanted: std::vector<int>", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kGrouped, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(grouped_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(grouped_dtypes));

PD_BUILD_GRAD_OP(pco_moe_grouped_matmul)
    .Inputs({Vec("Operands"), "Counts", Grad("Out")})
    .Attrs({"wanted: std::vector<int>", "validate: bool"})
    .Outputs({Grad(Vec("Operands"))})
    .SetKernelFn(PCO_KERNEL(kGrouped, backward));

PCO_REFUSE_DOUBLE_GRAD_OF_LIST(pco_moe_grouped_matmul, kGrouped);

PD_BUILD_OP(pco_moe_quantized_grouped_matmul)
    .Inputs({"X", Vec("Stored"), "Counts"})
    .Attrs({"description: std::string", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kGrouped, quantized_forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(quantized_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(quantized_dtypes));

PD_BUILD_GRAD_OP(pco_moe_quantized_grouped_matmul)
    .Inputs({"X", Vec("Stored"), "Counts", Grad("Out")})
    .Attrs({"description: std::string", "validate: bool"})
    .Outputs({Grad("X")})
    .SetKernelFn(PCO_KERNEL(kGrouped, quantized_backward));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_quantized_grouped_matmul, kGrouped, "X", "Out");
