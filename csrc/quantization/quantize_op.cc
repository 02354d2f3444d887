#include "quantization/quantize_op.h"

#include "binding/description.h"
#include "binding/register.h"
#include "paddle/phi/core/generator.h"
#include "quantization/integers.h"

namespace pco::quantization {
namespace {

constexpr int kOutputs = 3;  // A scheme with more fields than this needs a new op.

// The field in each output. Those that the scheme lacks come last, and are empty.
std::vector<Field> output_fields(const Scheme& scheme) {
  std::vector<Field> fields;
  for (const Field field : scheme.fields) fields.push_back(field);
  fields.resize(kOutputs, kOuterScales);
  return fields;
}

Dtypes quantize_dtypes(DataType x, const MaybeDtype&, const std::string& format, int64_t, int64_t,
                       const std::string&, const std::string&, int64_t, bool) {
  const Scheme& scheme = find_scheme(format) ? *find_scheme(format) : kSchemes[0];
  Dtypes dtypes;
  for (const Field field : output_fields(scheme)) dtypes.push_back(dtype_of(scheme, field));
  if (scheme.is_integer()) dtypes[kScales] = x;
  return dtypes;
}

}  // namespace

Shapes quantize_shapes(const Shape& x, const MaybeShape&, const std::string& format,
                       int64_t block_rows, int64_t group_size, const std::string& layout,
                       const std::string&, int64_t, bool) {
  kQuantize.check_rank("x", x);
  kQuantize.check_size("x", x);
  if (!x.empty() && x.back() < 0) {
    const bool has_zeros = find_scheme(format) && find_scheme(format)->fields.contains(kZeros);
    return {layout == "packed" ? Shape{kUnknown, kUnknown} : x,
            {kUnknown, 1},
            {kUnknown, has_zeros ? 1 : 2}};
  }
  const Description q(kQuantize, "x", format, layout, block_rows, group_size, x);
  Shapes shapes;
  for (const Field field : output_fields(q.scheme)) shapes.push_back(q.shape_of(field));
  return shapes;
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
    Description q(kQuantize, "x", format, layout, block_rows, group_size, x.shape());
    if (q.reordered) kQuantize.fail("layout cannot be '", layout, "'");
    const FloatType type = kQuantize.up_to_float32({"x", x});
    if (q.scheme.is_integer()) q.scheme.scale_type = scale_type_of(type);
    const int rounding =
        kQuantize.choose("rounding", rounding_name, {"nearest", "seeded", "fresh"});
    if (rounding == kFresh) {
      if (is_capturing(device)) kQuantize.fail("a CUDA graph cannot draw afresh: pass a seed");
      seed = phi::DefaultCPUGenerator()->Random64();
    }
    uint8_t* data[kFieldCount] = {};
    for (const Field field : output_fields(q.scheme)) {
      out.push_back(allocate(q.shape_of(field), dtype_of(q.scheme, field), x.place()));
      data[field] = static_cast<uint8_t*>(data_of(out.back()));
    }
    const auto reset_outer_scales = [&] {
      for_each(device, q.shape_of(kOuterScales)[0],
               ResetOuterScale{reinterpret_cast<OuterScale*>(data[kOuterScales])});
    };
    if (x.numel() == 0) return reset_outer_scales();
    Quantize work{q.layout(data),       Codec(q.scheme.element), type, x.data(),
                  rounding != kNearest, RandomBits(seed),        {}};
    const int64_t bad =
        kQuantize.find_invalid(device, validate, x.place(), [&](FirstInvalid invalid) {
          work.invalid = invalid;
          Scratch scratch(x.place());
          void* const own = scratch.take(scratch_bytes(device, work));
          if (q.scheme.is_integer()) return quantize_integers(device, work, own);
          reset_outer_scales();
          quantize(device, work, own);
        });
    if (bad >= 0) {
      kQuantize.fail("x must be finite, but the group that starts at element ", bad, " is not");
    }
  });
  return out;
}

}  // namespace pco::quantization

using namespace pco::quantization;

PD_BUILD_OP(pco_quantize_v2)
    .Inputs({"X", paddle::Optional("NotConstant")})
    .Attrs({"format: std::string", "block_rows: int64_t", "group_size: int64_t",
            "layout: std::string", "rounding: std::string", "seed: int64_t", "validate: bool"})
    .Outputs({"Codes", "Scales", "OuterScales"})
    .SetKernelFn(PCO_KERNEL(kQuantize, quantize_op))
    .SetInferShapeFn(PCO_INFER_SHAPES(quantize_shapes, kOutputs))
    .SetInferDtypeFn(PD_INFER_DTYPE(quantize_dtypes));
