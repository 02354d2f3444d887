#include "binding/register.h"
#include "paddle/phi/core/generator.h"
#include "quantization/quantize.h"
#include "quantization/storage.h"

namespace pco::quantization {
namespace {

constexpr Op kQuantize("quantize");

// The second input is never read. The predictor computes an op of constant inputs only once, so
// under the rounding "fresh" a static program passes a tensor that is not constant.
Shapes quantize_shapes(const Shape& x, const MaybeShape&, const std::string& format,
                       int64_t block_rows, int64_t group_size, const std::string& layout,
                       const std::string&, int64_t, bool) {
  kQuantize.check_rank("x", x);
  kQuantize.check_size("x", x);
  if (!x.empty() && x.back() < 0) {
    return {layout == "packed" ? Shape{kUnknown, kUnknown} : x, {kUnknown, 1}, {kUnknown, 2}};
  }
  const Storage storage(kQuantize, "x", {format, layout, block_rows, group_size, x});
  return {storage.codes_shape(), storage.scales_shape(), storage.outer_scales_shape()};
}

Dtypes quantize_dtypes(DataType, const MaybeDtype&, const std::string& format, int64_t, int64_t,
                       const std::string&, const std::string&, int64_t, bool) {
  const Scheme* scheme = find_scheme(format);
  const ScaleType scale_type = scheme ? scheme->scale_type : ScaleType::kFloat32;
  return {DataType::UINT8, Storage::dtype_of(scale_type), DataType::FLOAT32};
}

// Under the rounding "fresh", the seed comes from Paddle's generator. The attribute then only keeps
// a static program from merging two calls.
Tensors quantize_op(const Tensor& x, const MaybeTensor&, const std::string& format,
                    int64_t block_rows, int64_t group_size, const std::string& layout,
                    const std::string& rounding_name, int64_t seed, bool validate) {
  enum Rounding { kNearest, kSeeded, kFresh };
  Tensors out;
  kQuantize.run({{"x", x}}, [&](auto device) {
    kQuantize.check_size("x", x.shape());
    const Storage storage(kQuantize, "x", {format, layout, block_rows, group_size, x.shape()});
    const FloatType type = kQuantize.up_to_float32({"x", x});
    const int rounding =
        kQuantize.choose("rounding", rounding_name, {"nearest", "seeded", "fresh"});
    if (rounding == kFresh) {
      if (is_capturing(device)) kQuantize.fail("a CUDA graph cannot draw afresh: pass a seed");
      seed = phi::DefaultCPUGenerator()->Random64();
    }
    out = allocate({storage.codes_shape(), storage.scales_shape(), storage.outer_scales_shape()},
                   {DataType::UINT8, storage.scales_dtype(), DataType::FLOAT32}, x.place());
    const auto reset_outer_scales = [&] {
      for_each(device, out[2].numel() / 2,
               ResetOuterScale{static_cast<OuterScale*>(data_of(out[2]))});
    };
    if (x.numel() == 0) return reset_outer_scales();
    Quantize work{storage.layout(data_of(out[0]), data_of(out[1]), data_of(out[2])),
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
          reset_outer_scales();
          quantize(device, work, scratch.take(scratch_bytes(device, work)));
        });
    if (bad >= 0) {
      kQuantize.fail("x must be finite, but the group that starts at element ", bad, " is not");
    }
  });
  return out;
}

// The ops of version 1, which saved programs call. They have float32 scales and no outer ones.
namespace v1 {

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

Shapes unfolded_shapes(const Shape& x, const Shape&, const std::string& format, int64_t group_size,
                       const std::string& layout, const std::string& rounding, int64_t seed,
                       bool validate) {
  return shapes(x, format, group_size, layout, rounding, seed, validate);
}

Dtypes unfolded_dtypes(DataType x, DataType) { return dtypes(x); }

Tensors unfolded_op(const Tensor& x, const Tensor&, const std::string& format, int64_t group_size,
                    const std::string& layout, const std::string& rounding, int64_t seed,
                    bool validate) {
  return op(x, format, group_size, layout, rounding, seed, validate);
}

}  // namespace v1
}  // namespace
}  // namespace pco::quantization

using namespace pco::quantization;

PD_BUILD_OP(pco_quantize_v2)
    .Inputs({"X", paddle::Optional("NotConstant")})
    .Attrs({"format: std::string", "block_rows: int64_t", "group_size: int64_t",
            "layout: std::string", "rounding: std::string", "seed: int64_t", "validate: bool"})
    .Outputs({"Codes", "Scales", "OuterScales"})
    .SetKernelFn(PCO_KERNEL(kQuantize, quantize_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(quantize_shapes, 3))
    .SetInferDtypeFn(PD_INFER_DTYPE(quantize_dtypes));

PD_BUILD_OP(pco_quantize)
    .Inputs({"X"})
    .Attrs({"format: std::string", "group_size: int64_t", "layout: std::string",
            "rounding: std::string", "seed: int64_t", "validate: bool"})
    .Outputs({"Codes", "Scales"})
    .SetKernelFn(PCO_KERNEL(kQuantize, v1::op))
    .SetInferShapeFn(PCO_INFER_SHAPES(v1::shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(v1::dtypes));

PD_BUILD_OP(pco_quantize_unfolded)
    .Inputs({"X", "NotConstant"})
    .Attrs({"format: std::string", "group_size: int64_t", "layout: std::string",
            "rounding: std::string", "seed: int64_t", "validate: bool"})
    .Outputs({"Codes", "Scales"})
    .SetKernelFn(PCO_KERNEL(kQuantize, v1::unfolded_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(v1::unfolded_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(v1::unfolded_dtypes));
