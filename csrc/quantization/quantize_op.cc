#include "binding/register.h"
#include "paddle/phi/core/generator.h"
#include "quantization/quantize.h"
#include "quantization/storage.h"

namespace pco::quantization {
namespace {

constexpr Op kQuantize("quantize");

Shapes quantize_shapes(const Shape& x, const std::string& format, int64_t group_size,
                       const std::string& layout, const std::string&, int64_t, bool) {
  kQuantize.check_rank("x", x);
  kQuantize.check_size("x", x);
  if (!x.empty() && x.back() < 0) {
    return {layout == "packed" ? Shape{kUnknown, kUnknown} : x, {kUnknown, 1}};
  }
  const Storage storage(kQuantize, "x", {format, layout, 1, group_size, x});
  return {storage.codes_shape(), storage.scales_shape()};
}

Dtypes quantize_dtypes(DataType) { return {DataType::UINT8, DataType::FLOAT32}; }

// Under the rounding "fresh", the seed comes from Paddle's generator. The attribute then only keeps
// a static program from merging two calls.
Tensors quantize_op(const Tensor& x, const std::string& format, int64_t group_size,
                    const std::string& layout, const std::string& rounding_name, int64_t seed,
                    bool validate) {
  enum Rounding { kNearest, kSeeded, kFresh };
  Tensors out;
  kQuantize.run({{"x", x}}, [&](auto device) {
    kQuantize.check_size("x", x.shape());
    const Storage storage(kQuantize, "x", {format, layout, 1, group_size, x.shape()});
    const FloatType type = kQuantize.up_to_float32({"x", x});
    const int rounding =
        kQuantize.choose("rounding", rounding_name, {"nearest", "seeded", "fresh"});
    if (rounding == kFresh) {
      if (is_capturing(device)) kQuantize.fail("a CUDA graph cannot draw afresh: pass a seed");
      seed = phi::DefaultCPUGenerator()->Random64();
    }
    out = allocate({storage.codes_shape(), storage.scales_shape()}, quantize_dtypes(x.dtype()),
                   x.place());
    if (x.numel() == 0) return;
    Quantize work{storage.layout(data_of(out[0]), data_of(out[1]), nullptr),
                  Codec(storage.scheme.format),
                  type,
                  x.data(),
                  rounding != kNearest,
                  RandomBits(seed),
                  {}};
    const int64_t bad =
        kQuantize.find_invalid(device, validate, x.place(), [&](FirstInvalid invalid) {
          work.invalid = invalid;
          Scratch scratch(x.place());
          quantize(device, work, scratch.take(scratch_bytes(device, work)));
        });
    if (bad >= 0) {
      kQuantize.fail("x must be finite, but the group that starts at element ",
                     work.layout.group(bad).first, " is not");
    }
  });
  return out;
}

// For the rounding "fresh" in a static program. The predictor computes an op of constant inputs
// only once, so this form has another input, which is not constant and is never read.
Tensors unfolded_op(const Tensor& x, const Tensor&, const std::string& format, int64_t group_size,
                    const std::string& layout, const std::string& rounding, int64_t seed,
                    bool validate) {
  return quantize_op(x, format, group_size, layout, rounding, seed, validate);
}

Shapes unfolded_shapes(const Shape& x, const Shape&, const std::string& format, int64_t group_size,
                       const std::string& layout, const std::string& rounding, int64_t seed,
                       bool validate) {
  return quantize_shapes(x, format, group_size, layout, rounding, seed, validate);
}

Dtypes unfolded_dtypes(DataType x, DataType) { return quantize_dtypes(x); }

}  // namespace
}  // namespace pco::quantization

using namespace pco::quantization;

PD_BUILD_OP(pco_quantize)
    .Inputs({"X"})
    .Attrs({"format: std::string", "group_size: int64_t", "layout: std::string",
            "rounding: std::string", "seed: int64_t", "validate: bool"})
    .Outputs({"Codes", "Scales"})
    .SetKernelFn(PCO_KERNEL(kQuantize, quantize_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(quantize_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(quantize_dtypes));

PD_BUILD_OP(pco_quantize_unfolded)
    .Inputs({"X", "NotConstant"})
    .Attrs({"format: std::string", "group_size: int64_t", "layout: std::string",
            "rounding: std::string", "seed: int64_t", "validate: bool"})
    .Outputs({"Codes", "Scales"})
    .SetKernelFn(PCO_KERNEL(kQuantize, unfolded_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(unfolded_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(unfolded_dtypes));
