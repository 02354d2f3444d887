// Registers fused_experts, for float and for quantized matrices.
#include "binding/register.h"
#include "moe/experts/experts_passes.h"

namespace pco::moe {
namespace {

Shapes shapes_for(const ExpertSizes& found, bool keep) {
  return {{found.n_token, found.out}, {keep ? found.n_row : 0, max(2 * found.width, kUnknown)}};
}

Shapes experts_shapes(const Shapes& operands, const Shape& counts, const Shape& rows,
                      const Shape& sources, const ByRole& sizes, const ByRole&, const std::string&,
                      bool, bool keep) {
  return shapes_for(check_shapes({operands, sizes}, counts, rows, sources), keep);
}

Shapes quantized_shapes(const Shapes& operands, const Shapes& stored, const Shape& counts,
                        const Shape& rows, const Shape& sources, const ByRole& sizes, const ByRole&,
                        const std::string&, bool, bool keep, const std::string& gate_up,
                        const std::string& down) {
  return shapes_for(check_shapes({operands, sizes, stored, gate_up, down}, counts, rows, sources),
                    keep);
}

Dtypes experts_dtypes(const Dtypes& operands, DataType, DataType, DataType) {
  return Dtypes(2, operands.at(0));
}

Dtypes quantized_dtypes(const Dtypes& operands, const Dtypes&, DataType, DataType, DataType) {
  return Dtypes(2, operands.at(0));
}

template <typename Body>
void run(const Call& call, Body body) {
  kExperts.run({{"x", call.operands.x()},
                {"routing.weights", call.operands.weights()},
                {"routing.counts", call.counts},
                {"routing.rows", call.rows},
                {"routing.sources", call.sources}},
               [&](auto device) {
                 Shapes shapes;
                 body(device, check_shapes(call.operands.shapes(shapes), call.counts.shape(),
                                           call.rows.shape(), call.sources.shape()));
               });
}

Tensors run_forward(const Call& call, bool keep) {
  const Tensor& x = call.operands.x();
  Tensor out, projections;
  run(call, [&](auto device, const ExpertSizes& found) {
    projections = allocate({keep ? found.n_row : 0, 2 * found.width}, x.dtype(), x.place());
    out = Experts(device, call, found, /*only_forward=*/true).forward(projections);
  });
  return {out, projections};
}

Tensors run_backward(const Call& call, const Tensor& projections, const Tensor& grad,
                     const ByRole& wanted) {
  const Tensor& x = call.operands.x();
  Tensors grads;
  run(call, [&](auto device, const ExpertSizes& found) {
    kExperts.check_gradient(grad, {found.n_token, found.out}, x.dtype());
    kExperts.check_placement({{"x", x}, {"the output gradient", grad}});
    Experts(device, call, found, /*only_forward=*/false)
        .backward(projections, grad, call.operands.gradients(wanted, grads));
  });
  return grads;
}

Tensors forward(const Tensors& operands, const Tensor& counts, const Tensor& rows,
                const Tensor& sources, const ByRole& sizes, const ByRole&,
                const std::string& activation, bool interleaved, bool keep) {
  return run_forward({{operands, sizes}, counts, rows, sources, activation, interleaved}, keep);
}

Tensors backward(const Tensors& operands, const Tensor& counts, const Tensor& rows,
                 const Tensor& sources, const Tensor& projections, const Tensor& grad,
                 const ByRole& sizes, const ByRole& wanted, const std::string& activation,
                 bool interleaved, bool) {
  const Call call{{operands, sizes}, counts, rows, sources, activation, interleaved};
  return run_backward(call, projections, grad, wanted);
}

Tensors quantized_forward(const Tensors& operands, const Tensors& stored, const Tensor& counts,
                          const Tensor& rows, const Tensor& sources, const ByRole& sizes,
                          const ByRole&, const std::string& activation, bool interleaved, bool keep,
                          const std::string& gate_up, const std::string& down) {
  const Call call{
      {operands, sizes, stored, gate_up, down}, counts, rows, sources, activation, interleaved};
  return run_forward(call, keep);
}

Tensors quantized_backward(const Tensors& operands, const Tensors& stored, const Tensor& counts,
                           const Tensor& rows, const Tensor& sources, const Tensor& projections,
                           const Tensor& grad, const ByRole& sizes, const ByRole& wanted,
                           const std::string& activation, bool interleaved, bool,
                           const std::string& gate_up, const std::string& down) {
  const Call call{
      {operands, sizes, stored, gate_up, down}, counts, rows, sources, activation, interleaved};
  return run_backward(call, projections, grad, wanted);
}

// `wanted` says which roles get a gradient, and `keep` whether the projections are kept for that.
std::vector<std::string> attributes(bool is_quantized = false) {
  std::vector<std::string> all = {"sizes: std::vector<int>", "wanted: std::vector<int>",
                                  "activation: std::string", "interleaved: bool", "keep: bool"};
  if (is_quantized) all.insert(all.end(), {"gate_up: std::string", "down: std::string"});
  return all;
}

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;
using paddle::Vec;

PD_BUILD_OP(pco_moe_fused_experts)
    .Inputs({Vec("Operands"), "Counts", "Rows", "Sources"})
    .Attrs(attributes())
    .Outputs({"Out", "Projections"})
    .SetKernelFn(PCO_KERNEL(kExperts, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(experts_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(experts_dtypes));

PD_BUILD_GRAD_OP(pco_moe_fused_experts)
    .Inputs({Vec("Operands"), "Counts", "Rows", "Sources", "Projections", Grad("Out")})
    .Attrs(attributes())
    .Outputs({Grad(Vec("Operands"))})
    .SetKernelFn(PCO_KERNEL(kExperts, backward));

PCO_REFUSE_DOUBLE_GRAD_OF_LIST(pco_moe_fused_experts, kExperts);

PD_BUILD_OP(pco_moe_quantized_experts)
    .Inputs({Vec("Operands"), Vec("Stored"), "Counts", "Rows", "Sources"})
    .Attrs(attributes(true))
    .Outputs({"Out", "Projections"})
    .SetKernelFn(PCO_KERNEL(kExperts, quantized_forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(quantized_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(quantized_dtypes));

PD_BUILD_GRAD_OP(pco_moe_quantized_experts)
    .Inputs({Vec("Operands"), Vec("Stored"), "Counts", "Rows", "Sources", "Projections",
             Grad("Out")})
    .Attrs(attributes(true))
    .Outputs({Grad(Vec("Operands"))})
    .SetKernelFn(PCO_KERNEL(kExperts, quantized_backward));

PCO_REFUSE_DOUBLE_GRAD_OF_LIST(pco_moe_quantized_experts, kExperts);
