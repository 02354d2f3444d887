// grouped_matmul. Its operands are x, and then the weights: stacked, or one for each expert. They
// come as one list, because a grad op with a list among several outputs fails in static programs.
// Quantized weights have no gradient, and an op of their own.
#include "binding/register.h"
#include "moe/checks.h"
#include "moe/weights.h"

namespace pco::moe {
namespace {

using gemm::Form;

constexpr Op kGrouped("grouped_matmul");

// For x and for the weights: whether the backward pass is to compute its gradient.
using Wanted = std::vector<int>;

Shape output_shape(const Shape& x, GivenWeight<Shape> weight, const Shape& counts) {
  if (x.size() != 2 || x[0] > gemm::kMaxSize || x[1] > gemm::kMaxSize) {
    kGrouped.fail("x must have shape [rows, K], each at most 2^30, but has ", x);
  }
  if (counts.size() != 1 || counts[0] > kMaxCountedExperts) {
    kGrouped.fail("counts must have shape [experts], with at most 2^24, but has ", counts);
  }
  const Shape matrix =
      check_weight(kGrouped, "weight", weight, counts[0], {x[1], kUnknown}, "K", "N");
  kGrouped.check_size("the result for this x and weight", {x[0], matrix[1]});
  return {x[0], matrix[1]};
}

Shapes grouped_shapes(const Shapes& operands, const Shape& counts, const Wanted& wanted, bool) {
  if (operands.size() < 2 || wanted.size() != 2) kGrouped.fail("x and weight must be given");
  return {output_shape(operands[0], {stack_of(operands, 1)}, counts)};
}

Shapes quantized_shapes(const Shape& x, const Shapes& stored, const Shape& counts,
                        const std::string& description, bool) {
  return {output_shape(x, {stack_of(stored), &description}, counts)};
}

Dtypes grouped_dtypes(const Dtypes& operands, DataType) { return {operands.at(0)}; }
Dtypes quantized_dtypes(DataType x, const Dtypes&, DataType) { return {x}; }

gemm::Groups groups_of(const Tensor& x, const Tensor& counts) {
  return {kGrouped.integers({"counts", counts}), static_cast<int>(counts.numel()), x.shape()[0],
          gemm::kNoCapacity};
}

template <typename Device>
void multiply(WeightProducts<Device>& products, Form form, const Tensor& a,
              GivenWeight<Tensor> given, Tensor& out) {
  products.multiply(products.product(form, a, {}, out), products.weight("weight", given));
  products.zero_rest(out);
}

Tensors forward_with(const Tensor& x, GivenWeight<Tensor> weight, const Tensor& counts,
                     const Shape& shape, bool validate) {
  Tensor out;
  kGrouped.run({{"x", x}, {"counts", counts}}, [&](auto device) {
    const gemm::Groups groups = groups_of(x, counts);
    out = allocate(shape, x.dtype(), x.place());
    const int64_t bad =
        kGrouped.find_invalid(device, validate, x.place(), [&](FirstInvalid invalid) {
          WeightProducts<decltype(device)> products(kGrouped, device, {"x", x}, groups,
                                                    /*only_plain=*/true, invalid);
          multiply(products, Form::kPlain, x, weight, out);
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
  const Shape shape = grouped_shapes(shapes_of(operands), counts.shape(), wanted, validate)[0];
  return forward_with(operands[0], {stack_of(operands, 1)}, counts, shape, validate);
}

Tensors quantized_forward(const Tensor& x, const Tensors& stored, const Tensor& counts,
                          const std::string& description, bool validate) {
  const Shapes shapes =
      quantized_shapes(x.shape(), shapes_of(stored), counts.shape(), description, validate);
  return forward_with(x, {stack_of(stored), &description}, counts, shapes[0], validate);
}

// Fills the gradients of x and the weights that are not empty.
void backward_with(const Tensor& x, GivenWeight<Tensor> weight, const Tensor& counts,
                   const Shape& shape, const Tensor& grad, Tensors& grads) {
  kGrouped.run({{"x", x}, {"the output gradient", grad}}, [&](auto device) {
    kGrouped.check_gradient(grad, shape, x.dtype());
    WeightProducts<decltype(device)> products(kGrouped, device, {"x", x}, groups_of(x, counts),
                                              /*only_plain=*/false);
    if (grads[0].numel() > 0) multiply(products, Form::kTransposed, grad, weight, grads[0]);
    if (grads.size() > 1 && grads[1].numel() > 0)
      products.weight_grad(x, data_of(grad), stack_of(grads, 1));
  });
}

Tensors backward(const Tensors& operands, const Tensor& counts, const Tensor& grad,
                 const Wanted& wanted, bool validate) {
  const Shapes shapes = shapes_of(operands);
  const Shape shape = grouped_shapes(shapes, counts.shape(), wanted, validate)[0];
  const Tensor& x = operands[0];
  Tensors grads;
  for (size_t i = 0; i < shapes.size(); ++i) {
    grads.push_back(allocate(wanted[i > 0] ? shapes[i] : Shape{0}, x.dtype(), x.place()));
  }
  backward_with(x, {stack_of(operands, 1)}, counts, shape, grad, grads);
  return grads;
}

Tensors quantized_backward(const Tensor& x, const Tensors& stored, const Tensor& counts,
                           const Tensor& grad, const std::string& description, bool validate) {
  const Shapes shapes =
      quantized_shapes(x.shape(), shapes_of(stored), counts.shape(), description, validate);
  Tensors grads{allocate(x.shape(), x.dtype(), x.place())};
  backward_with(x, {stack_of(stored), &description}, counts, shapes[0], grad, grads);
  return grads;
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
