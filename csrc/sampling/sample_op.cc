#include "binding/per_row.h"
#include "binding/register.h"
#include "paddle/phi/core/generator.h"
#include "sampling/sample.h"

namespace pco::sampling {
namespace {

constexpr Op kOp("sample");

// In the order of `Fault`.
constexpr const char* kComplaints[] = {
    "temperature must be finite and not negative, but is not",
    "top_k must be at least -1, but is not",
    "top_p must be from 0 to 1, but is not",
    "min_p must be from 0 to 1, but is not",
    "logits must not hold NaN, but do",
    "logits must not hold +inf, but do",
    "logits must have a finite value, but are all -inf",
};

Shapes sample_shapes(const Shape& logits, const MaybeShape& temperature, const MaybeShape& top_k,
                     const MaybeShape& top_p, const MaybeShape& min_p, const MaybeShape& seed,
                     const MaybeShape& step, const MaybeShape&, float, int64_t, float, float,
                     int64_t, int64_t, bool, bool with_logprobs, bool) {
  if (logits.size() != 2 || logits[0] > INT32_MAX || logits[1] == 0 || logits[1] > kMaxVocabulary) {
    kOp.fail("logits must have shape [batch, vocabulary], with a batch below 2^31 and a ",
             "vocabulary from 1 to 2^30, but has ", logits);
  }
  check_per_row(kOp, "temperature", temperature, logits[0]);
  check_per_row(kOp, "top_k", top_k, logits[0]);
  check_per_row(kOp, "top_p", top_p, logits[0]);
  check_per_row(kOp, "min_p", min_p, logits[0]);
  check_per_row(kOp, "seed", seed, logits[0]);
  check_per_row(kOp, "step", step, logits[0]);
  return {{with_logprobs ? logits[0] : 0}, {logits[0]}};
}

Dtypes sample_dtypes(DataType, const MaybeDtype&, const MaybeDtype&, const MaybeDtype&,
                     const MaybeDtype&, const MaybeDtype&, const MaybeDtype&, const MaybeDtype&) {
  return {DataType::FLOAT32, DataType::INT64};
}

// An option that has no tensor takes its attribute. If `is_fresh`, the seed comes from Paddle's
// generator, and its attribute only keeps a static program from merging two calls.
Tensors forward(const Tensor& logits, const MaybeTensor& temperatures, const MaybeTensor& top_ks,
                const MaybeTensor& top_ps, const MaybeTensor& min_ps, const MaybeTensor& seeds,
                const MaybeTensor& steps, const MaybeTensor&, float temperature, int64_t top_k,
                float top_p, float min_p, int64_t seed, int64_t step, bool is_fresh,
                bool with_logprobs, bool validate) {
  Tensors out;
  const auto body = [&](auto device) {
    const Shapes shapes =
        sample_shapes(logits.shape(), shape_if_given(temperatures), shape_if_given(top_ks),
                      shape_if_given(top_ps), shape_if_given(min_ps), shape_if_given(seeds),
                      shape_if_given(steps), {}, temperature, top_k, top_p, min_p, seed, step,
                      is_fresh, with_logprobs, validate);
    if (is_fresh) {
      if (is_capturing(device) && (!steps || is_on_host(steps))) {
        kOp.fail(
            "a CUDA graph would draw the same at each replay: pass step as a tensor on the GPU");
      }
      seed = phi::DefaultCPUGenerator()->Random64();
    }
    Sampling work{{const_cast<void*>(data_of(logits)), kOp.up_to_float32({"logits", logits})},
                  logits.shape()[0],
                  static_cast<int>(logits.shape()[1]),
                  per_row(kOp, "temperature", temperatures, temperature),
                  per_row(kOp, "top_p", top_ps, top_p),
                  per_row(kOp, "min_p", min_ps, min_p),
                  per_row(kOp, "top_k", top_ks, top_k),
                  per_row(kOp, "seed", seeds, seed),
                  per_row(kOp, "step", steps, step)};
    out = allocate(shapes, {DataType::FLOAT32, DataType::INT64}, logits.place());
    if (work.n_row == 0) return;
    Scratch scratch(logits.place());
    work.chunks = static_cast<Chunk*>(scratch.take(work.n_row * work.n_chunk() * sizeof(Chunk)));
    work.logprobs = static_cast<float*>(data_of(out[0]));
    work.tokens = int64s(out[1]);
    const int64_t bad = kOp.find_invalid(device, validate, logits.place(), [&](FirstInvalid slot) {
      work.invalid = slot;
      sample(device, work);
    });
    if (bad >= 0) kOp.fail(kComplaints[bad % kFaults], " in row ", bad / kFaults);
  };
  kOp.run({{"logits", logits},
           option("temperature", temperatures, logits),
           option("top_k", top_ks, logits),
           option("top_p", top_ps, logits),
           option("min_p", min_ps, logits),
           option("seed", seeds, logits),
           option("step", steps, logits)},
          body);
  return out;
}

Tensors backward(const Tensor&, const Tensor&) {
  kOp.fail("the gradient of the log-probabilities is not implemented");
}

Shapes backward_shapes(const Shape& logits, const Shape&) { return {logits}; }

}  // namespace
}  // namespace pco::sampling

using namespace pco::sampling;
using paddle::Grad;
using paddle::Optional;

PD_BUILD_OP(pco_sample)
    .Inputs({"Logits", Optional("Temperatures"), Optional("TopKs"), Optional("TopPs"),
             Optional("MinPs"), Optional("Seeds"), Optional("Steps"), Optional("NotConstant")})
    .Attrs({"temperature: float", "top_k: int64_t", "top_p: float", "min_p: float", "seed: int64_t",
            "step: int64_t", "is_fresh: bool", "with_logprobs: bool", "validate: bool"})
    .Outputs({"Logprobs", "Tokens"})
    .SetKernelFn(PCO_KERNEL(kOp, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(sample_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(sample_dtypes));

PD_BUILD_GRAD_OP(pco_sample)
    .Inputs({"Logits", Grad("Logprobs")})
    .Outputs({Grad("Logits")})
    .SetKernelFn(PCO_KERNEL(kOp, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));
