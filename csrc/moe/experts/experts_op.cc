// Registers fused_experts, for float and for quantized matrices, and with adapters.
#include "binding/register.h"
#include "moe/experts/experts_passes.h"

namespace pco::moe {
namespace {

Shapes shapes_for(const CheckedExperts<Shape>& found, bool keep) {
  return {{found.n_token, found.out}, {keep ? found.n_row : 0, max(2 * found.width, kUnknown)}};
}

Shapes experts_shapes(const Shapes& operands, const Shape& counts, const Shape& rows,
                      const Shape& sources, const ByRole& sizes, const ByRole&, const std::string&,
                      bool, bool keep) {
  return shapes_for({{operands, sizes}, counts, rows, sources}, keep);
}

Shapes quantized_shapes(const Shapes& operands, const Shapes& fields, const Shape& counts,
                        const Shape& rows, const Shape& sources, const ByRole& sizes, const ByRole&,
                        const std::string&, bool, bool keep, const std::string& gate_up,
                        const std::string& down) {
  return shapes_for({{operands, sizes, fields, gate_up, down}, counts, rows, sources}, keep);
}

Dtypes experts_dtypes(const Dtypes& operands, DataType, DataType, DataType) {
  return Dtypes(2, operands.at(0));
}

Dtypes quantized_dtypes(const Dtypes& operands, const Dtypes&, DataType, DataType, DataType) {
  return Dtypes(2, operands.at(0));
}

template <typename Body>
Tensors run(const Call& call, Body body) {
  Tensors results;
  kExperts.run({{"x", call.inputs.x()},
                {"routing.weights", call.inputs.routing_weights()},
                {"routing.counts", call.counts},
                {"routing.rows", call.rows},
                {"routing.sources", call.sources}},
               [&](auto device) { results = body(Experts(device, call)); });
  return results;
}

Tensors quantized_forward(const Tensors& operands, const Tensors& fields, const Tensor& counts,
                          const Tensor& rows, const Tensor& sources, const ByRole& sizes,
                          const ByRole&, const std::string& activation, bool interleaved, bool keep,
                          const std::string& gate_up, const std::string& down) {
  const Call call{
      {operands, sizes, fields, gate_up, down}, counts, rows, sources, activation, interleaved};
  return run(call, [&](auto&& experts) { return experts.forward(keep); });
}

Tensors quantized_backward(const Tensors& operands, const Tensors& fields, const Tensor& counts,
                           const Tensor& rows, const Tensor& sources, const Tensor& projections,
                           const Tensor& grad, const ByRole& sizes, const ByRole& wanted,
                           const std::string& activation, bool interleaved, bool,
                           const std::string& gate_up, const std::string& down) {
  const Call call{
      {operands, sizes, fields, gate_up, down}, counts, rows, sources, activation, interleaved};
  return run(call, [&](auto&& experts) { return experts.backward(projections, grad, wanted); });
}

Tensors forward(const Tensors& operands, const Tensor& counts, const Tensor& rows,
                const Tensor& sources, const ByRole& sizes, const ByRole&,
                const std::string& activation, bool interleaved, bool keep) {
  return quantized_forward(operands, {}, counts, rows, sources, sizes, {}, activation, interleaved,
                           keep, "", "");
}

Tensors backward(const Tensors& operands, const Tensor& counts, const Tensor& rows,
                 const Tensor& sources, const Tensor& projections, const Tensor& grad,
                 const ByRole& sizes, const ByRole& wanted, const std::string& activation,
                 bool interleaved, bool) {
  return quantized_backward(operands, {}, counts, rows, sources, projections, grad, sizes, wanted,
                            activation, interleaved, false, "", "");
}

// The op with adapters takes all that has no gradient in one list: these, and then the fields of
// the quantized matrices. The seed counts only with dropout.
enum { kCounts, kRows, kSources, kSeed, kFields };

template <typename T>
Span<T> fields_in(const std::vector<T>& fixed) {
  if (fixed.size() < kFields) kExperts.fail("the routing and the seed must be given");
  return Span(fixed).after(kFields);
}

Shapes adapted_shapes(const Shapes& operands, const Shapes& fixed, const ByRole& sizes,
                      const ByRole&, const std::string&, bool, bool keep,
                      const std::string& gate_up, const std::string& down,
                      const std::vector<float>&, const std::vector<float>&) {
  const ExpertInputs<Shape> inputs(operands, sizes, fields_in(fixed), gate_up, down);
  return shapes_for({inputs, fixed[kCounts], fixed[kRows], fixed[kSources]}, keep);
}

Dtypes adapted_dtypes(const Dtypes& operands, const Dtypes&) { return Dtypes(2, operands.at(0)); }

Call adapted_call(const ExpertInputs<Tensor>& inputs, const Tensors& fixed,
                  const std::string& activation, bool interleaved, const std::vector<float>& scales,
                  const std::vector<float>& dropouts) {
  Call call{inputs, fixed[kCounts], fixed[kRows], fixed[kSources], activation, interleaved};
  kExperts.check_shape("scales", {static_cast<int64_t>(scales.size())}, {3});
  std::copy(scales.begin(), scales.end(), call.adapter_scales.begin());
  kExperts.check_shape("dropouts", {static_cast<int64_t>(dropouts.size())}, {2});
  for (const float share : dropouts) {
    if (!(share >= 0 && share <= 1)) kExperts.fail("dropout must be from 0 to 1");
  }
  if (dropouts[0] == 0 && dropouts[1] == 0) return call;
  const Argument seed{"the seed", fixed[kSeed]};
  kExperts.check_placement({{"x", inputs.x()}, seed});
  kExperts.check_dtype(seed, DataType::INT64);
  kExperts.check_shape(seed.name, seed.tensor.shape(), {1});
  for (int i = 0; i < 2; ++i) call.dropouts[i] = {dropouts[i], int64s(seed.tensor), i};
  return call;
}

Tensors adapted_forward(const Tensors& operands, const Tensors& fixed, const ByRole& sizes,
                        const ByRole&, const std::string& activation, bool interleaved, bool keep,
                        const std::string& gate_up, const std::string& down,
                        const std::vector<float>& scales, const std::vector<float>& dropouts) {
  const Call call = adapted_call({operands, sizes, fields_in(fixed), gate_up, down}, fixed,
                                 activation, interleaved, scales, dropouts);
  return run(call, [&](auto&& experts) { return experts.forward(keep); });
}

Tensors adapted_backward(const Tensors& operands, const Tensors& fixed, const Tensor& projections,
                         const Tensor& grad, const ByRole& sizes, const ByRole& wanted,
                         const std::string& activation, bool interleaved, bool,
                         const std::string& gate_up, const std::string& down,
                         const std::vector<float>& scales, const std::vector<float>& dropouts) {
  const Call call = adapted_call({operands, sizes, fields_in(fixed), gate_up, down}, fixed,
                                 activation, interleaved, scales, dropouts);
  return run(call, [&](auto&& experts) { return experts.backward(projections, grad, wanted); });
}

// `wanted` says which roles get a gradient, and `keep` whether the projections are kept for that.
std::vector<std::string> attributes(bool is_quantized = false) {
  std::vector<std::string> all = {"sizes: std::vector<int>", "wanted: std::vector<int>",
                                  "activation: std::string", "interleaved: bool", "keep: bool"};
  if (is_quantized) all.insert(all.end(), {"gate_up: std::string", "down: std::string"});
  return all;
}

std::vector<std::string> adapted_attributes() {
  std::vector<std::string> all = attributes(true);
  all.insert(all.end(), {"scales: std::vector<float>", "dropouts: std::vector<float>"});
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

PD_BUILD_OP(pco_moe_adapted_experts)
    .Inputs({Vec("Operands"), Vec("Fixed")})
    .Attrs(adapted_attributes())
    .Outputs({"Out", "Projections"})
    .SetKernelFn(PCO_KERNEL(kExperts, adapted_forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(adapted_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(adapted_dtypes));

PD_BUILD_GRAD_OP(pco_moe_adapted_experts)
    .Inputs({Vec("Operands"), Vec("Fixed"), "Projections", Grad("Out")})
    .Attrs(adapted_attributes())
    .Outputs({Grad(Vec("Operands"))})
    .SetKernelFn(PCO_KERNEL(kExperts, adapted_backward));

PCO_REFUSE_DOUBLE_GRAD_OF_LIST(pco_moe_adapted_experts, kExperts);
