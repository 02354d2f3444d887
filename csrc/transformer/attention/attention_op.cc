#include "binding/per_row.h"
#include "binding/register.h"
#include "transformer/attention/attention.h"
#include "transformer/heads_op.h"

namespace pco::transformer {
namespace {

constexpr Op kOp("attention");

Shapes attention_shapes(const Shape& q_shape, const Shape& k_shape, const Shape& v_shape,
                        const MaybeShape& lengths, const MaybeShape& sinks, const MaybeShape& mask,
                        bool, int64_t, float, bool heads_first, bool) {
  HeadsShape q(kOp, "q", q_shape, heads_first), k(kOp, "k", k_shape, heads_first);
  const HeadsShape v(kOp, "v", v_shape, heads_first);
  if (q.heads > 0 && k.heads > 0 && q.heads % k.heads != 0) {
    kOp.fail("the ", k.heads, " heads of k must divide the ", q.heads, " heads of q");
  }
  if (count_of({q.batch, q.tokens, q.heads}) >= kMaxPositions) {
    kOp.fail("q must hold fewer than 2^30 queries, but has shape ", q_shape);
  }
  k.batch = q.batch, k.size = q.size;
  kOp.check_shape("k", k_shape, k.shape(heads_first));
  k.size = q.size = v.size;
  kOp.check_shape("v", v_shape, k.shape(heads_first));
  if (lengths) kOp.check_shape("lengths", *lengths, {q.batch});
  if (sinks) kOp.check_shape("sinks", *sinks, {q.heads});
  const Shape scores{q.batch, q.heads, q.tokens, k.tokens};
  for (size_t axis = 0; mask && axis < 4; ++axis) {
    if (mask->size() == 4 && ((*mask)[axis] == 1 || may_equal((*mask)[axis], scores[axis])))
      continue;
    kOp.fail("mask must have 4 axes and broadcast to [batch, heads, tokens, capacity], ", scores,
             ", but has shape ", *mask);
  }
  return {q.shape(heads_first)};
}

Dtypes attention_dtypes(DataType q, DataType, DataType, const MaybeDtype&, const MaybeDtype&,
                        const MaybeDtype&) {
  return {q};
}

Mask mask_of(const Tensor& given, DataType q) {
  Mask mask{{const_cast<void*>(data_of(given))}, given.dtype() == DataType::BOOL};
  if (!mask.is_bool && given.dtype() != DataType::FLOAT32) kOp.check_dtype({"mask", given}, q);
  if (!mask.is_bool) mask.values.type = kOp.up_to_float32({"mask", given});
  const Shape shape = given.shape();
  int64_t* steps[] = {&mask.batch_step, &mask.head_step, &mask.token_step, &mask.key_step};
  for (int64_t axis = 3, step = 1; axis >= 0; step *= shape[axis--]) {
    *steps[axis] = shape[axis] == 1 ? 0 : step;
  }
  return mask;
}

// Copies a view at an odd offset. A slower kernel for it would give other bits.
template <typename Device>
void align(Device device, const Tensor& tensor, Heads& heads, Scratch& scratch) {
  if (tensor.is_cpu() || reinterpret_cast<uintptr_t>(heads.values.data) % 16 == 0) return;
  heads.values.data = scratch.take(bytes_of(tensor));
  copy_bytes(device, heads.values.data, tensor.data(), bytes_of(tensor));
}

// A window of 0 is none, and a scale of 0 is the usual one.
Tensors forward(const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& lengths,
                const MaybeTensor& sinks, const MaybeTensor& mask, bool is_causal, int64_t window,
                float scale, bool heads_first, bool validate) {
  const Argument given_lengths{"lengths", lengths ? *lengths : q};
  const Argument given_sinks{"sinks", sinks ? *sinks : q}, given_mask{"mask", mask ? *mask : q};
  Tensor out;
  kOp.run({{"q", q}, {"k", k}, {"v", v}, given_lengths, given_sinks, given_mask}, [&](auto device) {
    const Shape shape = attention_shapes(q.shape(), k.shape(), v.shape(), shape_if_given(lengths),
                                         shape_if_given(sinks), shape_if_given(mask), false, 0, 0,
                                         heads_first, false)[0];
    if (q.dtype() != DataType::FLOAT32) kOp.check_dtype({"k", k}, q.dtype());
    kOp.check_dtype({"v", v}, k.dtype());
    const HeadsShape queries(kOp, "q", q.shape(), heads_first),
        cache(kOp, "k", k.shape(), heads_first);
    Attention work{heads_of(kOp, {"q", q}, heads_first), heads_of(kOp, {"k", k}, heads_first),
                   heads_of(kOp, {"v", v}, heads_first)};
    work.n_batch = queries.batch, work.n_token = queries.tokens;
    work.n_kv_head = cache.heads, work.group = queries.heads / cache.heads;
    work.lengths = {lengths ? kOp.integers(given_lengths) : Integers{}, int(cache.tokens)};
    work.is_causal = is_causal;
    work.window = is_causal && window > 0 ? min<int64_t>(window, kMaxPositions) : kMaxPositions;
    if (sinks) work.sinks = kOp.floats(given_sinks);
    if (mask) work.mask = mask_of(*mask, q.dtype());
    work.scale = (scale > 0 ? scale : 1 / std::sqrt(double(queries.size))) * M_LOG2E;
    if (lengths) check_lengths(kOp, device, *lengths, work.lengths, validate);
    out = allocate(shape, q.dtype(), q.place());
    if (out.numel() == 0) return;
    work.by_group = Divisor(work.group);
    work.out = heads_of(kOp, {"the result", out}, heads_first);
    Scratch scratch(q.place());
    align(device, q, work.q, scratch);
    align(device, k, work.k, scratch);
    align(device, v, work.v, scratch);
    attend(device, work,
           scratch.lay_out([&](Arena& arena) { return plan_splits(device, work, arena); }));
  });
  return {out};
}

Tensors backward(const Tensor&, const Tensor&, const Tensor&, const Tensor&) {
  kOp.fail("its gradient is not implemented");
}

Shapes backward_shapes(const Shape& q, const Shape& k, const Shape& v, const Shape&) {
  return {q, k, v};
}

}  // namespace
}  // namespace pco::transformer

using namespace pco::transformer;
using paddle::Grad;
using paddle::Optional;

PD_BUILD_OP(pco_attention)
    .Inputs({"Q", "K", "V", Optional("Lengths"), Optional("Sinks"), Optional("Mask")})
    .Attrs({"causal: bool", "window: int64_t", "scale: float", "heads_first: bool",
            "validate: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(attention_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(attention_dtypes));

PD_BUILD_GRAD_OP(pco_attention)
    .Inputs({"Q", "K", "V", Grad("Out")})
    .Outputs({Grad("Q"), Grad("K"), Grad("V")})
    .SetKernelFn(PCO_KERNEL(kOp, backward))
    .SetInferShapeFn(PD_INFER_SHAPE(backward_shapes));
