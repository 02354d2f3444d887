// grouped_matmul. Its operands are x, and then the weights: stacked, or one for each expert. They
// come as one list, because a grad op with a list among several outputs fails in static programs.
#include "binding/products.h"
#include "binding/register.h"
#include "moe/checks.h"

namespace pco::moe {
namespace {

using gemm::Form;

constexpr Op kGrouped("grouped_matmul");

// For x and for the weights: whether the backward pass is to compute its gradient.
using Wanted = std::vector<int>;

template <typename Element>
Stack<Element> weights_in(const std::vector<Element>& operands) {
  return {operands.data() + 1, static_cast<int64_t>(operands.size()) - 1};
}

Shapes grouped_shapes(const Shapes& operands, const Shape& counts, const Wanted& wanted, bool) {
  if (operands.size() < 2 || wanted.size() != 2) kGrouped.fail("x and weight must be given");
  const Shape& x = operands[0];
  if (x.size() != 2 || x[0] > gemm::kMaxSize || x[1] > gemm::kMaxSize) {
    kGrouped.fail("x must have shape [rows, K], each at most 2^30, but has ", x);
  }
  if (counts.size() != 1 || counts[0] > kMaxCountedExperts) {
    kGrouped.fail("counts must have shape [experts], with at most 2^24, but has ", counts);
  }
  const Shape matrix =
      check_stack(kGrouped, "weight", weights_in(operands), counts[0], {x[1], kUnknown}, "K, N");
  kGrouped.check_size("the result for this x and weight", {x[0], matrix[1]});
  return {{x[0], matrix[1]}};
}

Dtypes grouped_dtypes(const Dtypes& operands, DataType) { return {operands.at(0)}; }

gemm::Groups groups_of(const Tensor& x, const Tensor& counts) {
  return {kGrouped.integers({"counts", counts}), static_cast<int>(counts.numel()), x.shape()[0],
          gemm::kNoCapacity};
}

Tensors forward(const Tensors& operands, const Tensor& counts, const Wanted& wanted,
                bool validate) {
  const Tensor& x = operands.at(0);
  Tensor out;
  kGrouped.run({{"x", x}, {"counts", counts}}, [&](auto device) {
    const Shape shape = grouped_shapes(shapes_of(operands), counts.shape(), wanted, validate)[0];
    const gemm::Groups groups = groups_of(x, counts);
    out = allocate(shape, x.dtype(), x.place());
    const int64_t bad =
        kGrouped.find_invalid(device, validate, x.place(), [&](FirstInvalid invalid) {
          Products products(kGrouped, device, {"x", x}, groups, /*only_plain=*/true, invalid);
          const gemm::Matrices weights = products.matrices("weight", weights_in(operands));
          products.multiply(products.product(Form::kPlain, x, weights, out));
          products.zero_rest(out);
        });
    if (bad < 0) return;
    const int64_t count = fetch(device, groups.counts, bad);
    if (count < 0) kGrouped.fail("counts must not be negative, but element ", bad, " is ", count);
    kGrouped.fail("counts must sum to at most the ", groups.n_row, " rows of x, but element ", bad,
                  ", which is ", count, ", goes past them");
  });
  return {out};
}

Tensors backward(const Tensors& operands, const Tensor& counts, const Tensor& grad,
                 const Wanted& wanted, bool validate) {
  const Tensor& x = operands.at(0);
  Tensors grads;
  kGrouped.run({{"x", x}, {"the output gradient", grad}}, [&](auto device) {
    const Shapes shapes = shapes_of(operands);
    kGrouped.check_gradient(grad, grouped_shapes(shapes, counts.shape(), wanted, validate)[0],
                            x.dtype());
    for (size_t i = 0; i < shapes.size(); ++i) {
      grads.push_back(allocate(wanted[i > 0] ? shapes[i] : Shape{0}, x.dtype(), x.place()));
    }
    Products products(kGrouped, device, {"x", x}, groups_of(x, counts), /*only_plain=*/false);
    if (wanted[0]) {
      const gemm::Matrices weights = products.matrices("weight", weights_in(operands));
      products.multiply(products.product(Form::kTransposed, grad, weights, grads[0]));
      products.zero_rest(grads[0]);
    }
    if (wanted[1]) products.weight_grad(x, data_of(grad), weights_in(grads));
  });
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
