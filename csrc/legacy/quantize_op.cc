// Only programs that 0.1.0 saved name this op. It has only float32 scales, and no blocks.
#include "quantization/quantize_op.h"

#include "binding/register.h"

namespace pco::quantization {
namespace {

Shapes shapes(const Shape& x, const std::string& format, int64_t group_size,
              const std::string& layout, const std::string& rounding, int64_t seed, bool validate) {
  const Shapes all =
      quantize_shapes(x, {}, format, 1, group_size, layout, rounding, seed, validate);
  return {all[0], all[1]};
}

Dtypes dtypes(DataType) { return {DataType::UINT8, DataType::FLOAT32}; }

Tensors op(const Tensor& x, const std::string& format, int64_t group_size,
           const std::string& layout, const std::string& rounding, int64_t seed, bool validate) {
  const Tensors all = quantize_op(x, {}, format, 1, group_size, layout, rounding, seed, validate);
  return {all[0], all[1]};
}

}  // namespace
}  // namespace pco::quantization

using namespace pco::quantization;

PD_BUILD_OP(pco_quantize)
    .Inputs({"X"})
    .Attrs({"format: std::string", "group_size: int64_t", "layout: std::string",
            "rounding: std::string", "seed: int64_t", "validate: bool"})
    .Outputs({"Codes", "Scales"})
    .SetKernelFn(PCO_KERNEL(kQuantize, op))
    .SetInferShapeFn(PCO_INFER_SHAPES(shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtypes));
