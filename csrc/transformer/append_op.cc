// append_kv_. Dygraph updates the cache in place, and a static program gets a new one.
#include "binding/per_row.h"
#include "binding/register.h"
#include "transformer/append.h"
#include "transformer/heads_op.h"

namespace pco::transformer {
namespace {

constexpr Op kOp("append_kv_");

Shapes append_shapes(const Shape& k, const Shape& v, const Shape& qkv, const Shape& lengths,
                     const MaybeShape& frequencies, const MaybeShape& q_weight,
                     const MaybeShape& k_weight, float, bool, float, bool heads_first, bool) {
  const HeadsShape cache(kOp, "k", k, heads_first);
  kOp.check_shape("v", v, k);
  const bool is_known = qkv.size() == 3 && qkv[2] >= 0 && cache.size > 0 && cache.heads > 0;
  HeadsShape q = cache;
  q.heads = is_known ? qkv[2] / cache.size - 2 * cache.heads : kUnknown;
  if (qkv.size() != 3 || !may_equal(qkv[0], cache.batch) ||
      (is_known && (qkv[2] % cache.size != 0 || q.heads <= 0))) {
    kOp.fail("qkv must have shape [", cache.batch, ", tokens, (heads + 2 * ", cache.heads, ") * ",
             cache.size, "] for a cache of shape ", k, ", but has ", qkv);
  }
  q.batch = qkv[0], q.tokens = qkv[1];
  if (count_of({q.batch, q.tokens, q.heads}) >= kMaxPositions) {
    kOp.fail("qkv must hold fewer than 2^30 queries, but has shape ", qkv);
  }
  kOp.check_shape("lengths", lengths, {cache.batch});
  if (frequencies &&
      (frequencies->size() != 1 || (cache.size > 0 && (*frequencies)[0] > cache.size / 2))) {
    kOp.fail("frequencies must have one axis, at most half as long as a head, ", cache.size,
             ", but has shape ", *frequencies);
  }
  if (q_weight) kOp.check_shape("q_weight", *q_weight, {cache.size});
  if (k_weight) kOp.check_shape("k_weight", *k_weight, {cache.size});
  return {k, v, q.shape(heads_first)};
}

Dtypes append_dtypes(DataType k, DataType v, DataType qkv, DataType, const MaybeDtype&,
                     const MaybeDtype&, const MaybeDtype&) {
  return {k, v, qkv};
}

Floats weight_of(const char* name, const MaybeTensor& weight) {
  if (!weight) return {};
  kOp.up_to_float32({name, *weight});
  return kOp.floats({name, *weight});
}

// Returns the two caches and the queries.
template <bool kInPlace>
Tensors apply(const Tensor& k, const Tensor& v, const Tensor& qkv, const Tensor& lengths,
              const MaybeTensor& frequencies, const MaybeTensor& q_weight,
              const MaybeTensor& k_weight, float epsilon, bool is_interleaved, float scale,
              bool heads_first, bool validate) {
  const Argument given_frequencies{"frequencies", frequencies ? *frequencies : k};
  Tensors out;
  kOp.run(
      {{"k", k},
       {"v", v},
       {"qkv", qkv},
       {"lengths", lengths},
       given_frequencies,
       {"q_weight", q_weight ? *q_weight : k},
       {"k_weight", k_weight ? *k_weight : k}},
      [&](auto device) {
        const Shape shape = append_shapes(
            k.shape(), v.shape(), qkv.shape(), lengths.shape(), shape_if_given(frequencies),
            shape_if_given(q_weight), shape_if_given(k_weight), 0, false, 0, heads_first, false)[2];
        if (qkv.dtype() != DataType::FLOAT32) kOp.check_dtype({"qkv", qkv}, k.dtype());
        kOp.check_dtype({"v", v}, k.dtype());
        if (frequencies) kOp.check_dtype(given_frequencies, DataType::FLOAT32);
        if (kInPlace && k.numel() > 0 && overlap(k, v)) kOp.fail("k and v must not share memory");
        const HeadsShape q(kOp, "q", shape, heads_first), cache(kOp, "k", k.shape(), heads_first);
        Append work{};
        work.n_batch = q.batch, work.n_token = q.tokens;
        work.n_head = q.heads, work.n_kv_head = cache.heads;
        work.lengths = {kOp.integers({"lengths", lengths}), int(cache.tokens)};
        work.weights[0] = weight_of("q_weight", q_weight),
        work.weights[1] = weight_of("k_weight", k_weight);
        work.epsilon = epsilon, work.is_interleaved = is_interleaved, work.scale = scale;
        work.n_pair = frequencies ? frequencies->numel() : 0;
        if (frequencies) work.frequencies = static_cast<const float*>(data_of(*frequencies));
        check_lengths(kOp, device, lengths, work.lengths, validate);
        out = {kInPlace ? k : copy_of(device, k), kInPlace ? v : copy_of(device, v),
               allocate(shape, qkv.dtype(), k.place())};
        const int64_t width = qkv.shape()[2];
        work.qkv = {kOp.floats({"qkv", qkv}), int(q.size), q.tokens * width, width, q.size};
        work.k = heads_of(kOp, {"k", out[0]}, heads_first);
        work.v = heads_of(kOp, {"v", out[1]}, heads_first);
        work.q = heads_of(kOp, {"qkv", out[2]}, heads_first);
        if (qkv.numel() > 0) append(device, work);
      });
  return out;
}

Tensors apply_in_place(Tensor& k, Tensor& v, const Tensor& qkv, const Tensor& lengths,
                       const MaybeTensor& frequencies, const MaybeTensor& q_weight,
                       const MaybeTensor& k_weight, float epsilon, bool is_interleaved, float scale,
                       bool heads_first, bool validate) {
  return {apply<true>(k, v, qkv, lengths, frequencies, q_weight, k_weight, epsilon, is_interleaved,
                      scale, heads_first, validate)[2]};
}

Tensors backward(const Tensor&, const Tensor&, const Tensor&, const Tensor&) {
  kOp.fail("its gradient is not implemented");
}

}  // namespace
}  // namespace pco::transformer

using namespace pco::transformer;
using paddle::Grad;
using paddle::Optional;

PD_BUILD_OP(pco_append_kv)
    .Inputs({"K", "V", "Qkv", "Lengths", Optional("Frequencies"), Optional("QWeight"),
             Optional("KWeight")})
    .Attrs({"epsilon: float", "interleaved: bool", "scale: float", "heads_first: bool",
            "validate: bool"})
    .Outputs({"KOut", "VOut", "Q"})
    .SetKernelFn(PCO_KERNEL(kOp, apply<false>))
    .SetInferShapeFn(PCO_INFER_SHAPES(append_shapes, 3))
    .SetInferDtypeFn(PD_INFER_DTYPE(append_dtypes));

PD_BUILD_GRAD_OP(pco_append_kv)
    .Inputs({"Qkv", Grad("KOut"), Grad("VOut"), Grad("Q")})
    .Outputs({Grad("Qkv")})
    .SetKernelFn(PCO_KERNEL(kOp, backward));

PD_BUILD_OP(pco_append_kv_inplace)
    .Inputs({"K", "V", "Qkv", "Lengths", Optional("Frequencies"), Optional("QWeight"),
             Optional("KWeight")})
    .Attrs({"epsilon: float", "interleaved: bool", "scale: float", "heads_first: bool",
            "validate: bool"})
    .Outputs({"KOut", "VOut", "Q"})
    .SetInplaceMap({{"K", "KOut"}, {"V", "VOut"}})
    .SetKernelFn(PCO_KERNEL(kOp, apply_in_place));
