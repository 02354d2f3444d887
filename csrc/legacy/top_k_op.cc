// Only programs that 0.1.0 saved name this op, which is the first half of `route`.
#include "moe/routing/routing_op.h"

namespace pco::moe {
namespace {

constexpr Op kRoute("route");

Shapes top_k_shapes(const Shape& logits, int64_t k, const std::string&, bool) {
  return Shapes(3, choices_shape(kRoute, logits, k));
}

Dtypes top_k_dtypes(DataType logits) {
  return {weight_dtype(logits), DataType::INT64, weight_dtype(logits)};
}

Tensors forward(const Tensor& logits, int64_t k, const std::string& score, bool normalize) {
  Tensors out;
  kRoute.run({{"logits", logits}}, [&](auto device) {
    out = allocate(top_k_shapes(logits.shape(), k, score, normalize), top_k_dtypes(logits.dtype()),
                   logits.place());
    const TopK work{describe_gate(kRoute, logits, k, score, normalize),
                    Selection{},
                    int64s(out[1]),
                    data_of(out[0]),
                    nullptr,
                    data_of(out[2])};
    if (work.n_token > 0) top_k(device, work);
  });
  return out;
}

Tensors backward(const Tensor& logits, const Tensor& experts, const Tensor& weights,
                 const Tensor& grad, int64_t k, const std::string& score, bool normalize) {
  return {gate_gradient(kRoute, logits, experts, weights, nullptr, grad, k, score, normalize, 1)};
}

Shapes backward_shapes(const Shape& logits, const Shape&, const Shape&, const Shape&, int64_t,
                       const std::string&, bool) {
  return {logits};
}

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;

PD_BUILD_OP(pco_moe_top_k)
    .Inputs({"Logits"})
    .Attrs({"k: int64_t", "score: std::string", "normalize: bool"})
    .Outputs({"Weights", "Experts", "Scores"})
    .SetKernelFn(PCO_KERNEL(kRoute, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(top_k_shapes, 3))
    .SetInferDtypeFn(PD_INFER_DTYPE(top_k_dtypes));

PD_BUILD_GRAD_OP(pco_moe_top_k)
    .Inputs({"Logits", "Experts", "Weights", Grad("Weights")})
    .Attrs({"k: int64_t", "score: std::string", "normalize: bool"})
    .Outputs({Grad("Logits")})
    .SetKernelFn(PCO_KERNEL(kRoute, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_moe_top_k, kRoute, "Logits", "Weights");
