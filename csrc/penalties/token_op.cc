#include "binding/per_row.h"
#include "binding/register.h"
#include "penalties/token.h"

namespace pco::penalties {
namespace {

constexpr Op kOp("apply_token_penalties");
constexpr const char* kPenaltyNames[] = {"repetition", "frequency", "presence"};

Shapes token_shapes(const Shape& logits, const Shape& ids, const MaybeShape& repetition,
                    const MaybeShape& frequency, const MaybeShape& presence,
                    const MaybeShape& prompt_lengths, const std::vector<float>& numbers, bool) {
  if (logits.size() != 2 || std::max(logits[0], logits[1]) > INT32_MAX) {
    kOp.fail("logits must have shape [batch, vocabulary], each below 2^31, but has ", logits);
  }
  if (ids.size() != 2 || !may_equal(ids[0], logits[0]) || ids[1] > INT32_MAX) {
    kOp.fail("token_ids must have shape [", logits[0], ", length], below 2^31, but has ", ids);
  }
  if (numbers.size() != 3) kOp.fail("there must be three numbers");
  check_per_row(kOp, "repetition", repetition, logits[0]);
  check_per_row(kOp, "frequency", frequency, logits[0]);
  check_per_row(kOp, "presence", presence, logits[0]);
  check_per_row(kOp, "prompt_lengths", prompt_lengths, logits[0], false);
  return {logits};
}

Dtypes token_dtypes(DataType logits, DataType, const MaybeDtype&, const MaybeDtype&,
                    const MaybeDtype&, const MaybeDtype&) {
  return {logits};
}

// Updates `out`, which is the logits, or without `out` a copy of them. A penalty that has no tensor
// takes its entry of `numbers`.
Tensor apply(const Tensor& logits, const Tensor& ids, const MaybeTensor& repetition,
             const MaybeTensor& frequency, const MaybeTensor& presence,
             const MaybeTensor& prompt_lengths, const std::vector<float>& numbers, bool validate,
             Tensor out = {}) {
  const Argument prompts{"prompt_lengths", prompt_lengths ? *prompt_lengths : logits};
  kOp.run({{"logits", logits},
           {"token_ids", ids},
           option("repetition", repetition, logits),
           option("frequency", frequency, logits),
           option("presence", presence, logits),
           prompts},
          [&](auto device) {
            token_shapes(logits.shape(), ids.shape(), shape_if_given(repetition),
                         shape_if_given(frequency), shape_if_given(presence),
                         shape_if_given(prompt_lengths), numbers, validate);
            TokenPenalties work{{nullptr, kOp.up_to_float32({"logits", logits})},
                                kOp.integers({"token_ids", ids}),
                                logits.shape()[0],
                                logits.shape()[1],
                                ids.shape()[1],
                                per_row(kOp, "repetition", repetition, numbers[0]),
                                per_row(kOp, "frequency", frequency, numbers[1]),
                                per_row(kOp, "presence", presence, numbers[2]),
                                prompt_lengths ? kOp.integers(prompts) : Integers{}};
            const int64_t n_check = CheckTokenPenalties{work, {}}.count();
            const int64_t bad =
                kOp.find_invalid(device, validate, logits.place(), [&](FirstInvalid invalid) {
                  if (invalid) for_each(device, n_check, CheckTokenPenalties{work, invalid});
                });
            if (const int64_t token = bad - 3 * work.n_row; bad >= 0 && token >= 0) {
              kOp.fail("token_ids must be below ", work.vocabulary, ", but element ", token, " is ",
                       fetch(device, work.ids, token));
            } else if (bad >= 0) {
              kOp.fail(kPenaltyNames[bad / work.n_row], " must be finite",
                       bad < work.n_row ? " and positive" : "", ", but is not for row ",
                       bad % work.n_row);
            }
            if (!out.defined()) out = copy_of(device, logits);
            work.logits.data = data_of(out);
            if (out.numel() == 0 || work.length == 0) return;
            Scratch scratch(logits.place());
            penalize_history(device, work, scratch.take(scratch_bytes(device, work)));
          });
  return out;
}

Tensors forward(const Tensor& logits, const Tensor& ids, const MaybeTensor& repetition,
                const MaybeTensor& frequency, const MaybeTensor& presence,
                const MaybeTensor& prompt_lengths, const std::vector<float>& numbers,
                bool validate) {
  return {apply(logits, ids, repetition, frequency, presence, prompt_lengths, numbers, validate)};
}

void forward_in_place(Tensor& logits, const Tensor& ids, const MaybeTensor& repetition,
                      const MaybeTensor& frequency, const MaybeTensor& presence,
                      const MaybeTensor& prompt_lengths, const std::vector<float>& numbers,
                      bool validate) {
  apply(logits, ids, repetition, frequency, presence, prompt_lengths, numbers, validate, logits);
}

Tensors backward(const Tensor&) { kOp.fail("its gradient is not implemented"); }

}  // namespace
}  // namespace pco::penalties

using namespace pco::penalties;
using paddle::Grad;
using paddle::Optional;

PD_BUILD_OP(pco_token_penalties)
    .Inputs({"Logits", "TokenIds", Optional("Repetition"), Optional("Frequency"),
             Optional("Presence"), Optional("PromptLengths")})
    .Attrs({"numbers: std::vector<float>", "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(token_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(token_dtypes));

PD_BUILD_GRAD_OP(pco_token_penalties)
    .Inputs({Grad("Out")})
    .Outputs({Grad("Logits")})
    .SetKernelFn(PCO_KERNEL(kOp, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(pco::same_shape));

PD_BUILD_OP(pco_token_penalties_inplace)
    .Inputs({"Logits", "TokenIds", Optional("Repetition"), Optional("Frequency"),
             Optional("Presence"), Optional("PromptLengths")})
    .Attrs({"numbers: std::vector<float>", "validate: bool"})
    .Outputs({"Out"})
    .SetInplaceMap({{"Logits", "Out"}})
    .SetKernelFn(PCO_KERNEL(kOp, forward_in_place));
