// What the bindings that read a gate's logits or give a `Routing` share.
#pragma once

#include "binding/per_row.h"
#include "binding/register.h"
#include "moe/checks.h"
#include "moe/routing/assign.h"
#include "moe/routing/top_k.h"

namespace pco::moe {

inline DataType weight_dtype(DataType logits) {
  return logits == DataType::FLOAT64 ? logits : DataType::FLOAT32;
}

// The shape [tokens, k].
inline Shape choices_shape(const Op& op, const Shape& logits, int64_t k) {
  if (logits.size() != 2 || logits[1] == 0 || logits[1] > kMaxGateExperts) {
    op.fail("logits must have shape [tokens, experts] with 1 to ", kMaxGateExperts,
            " experts, but has ", logits);
  }
  const int64_t max_k = logits[1] < 0 ? kMaxChoices : min<int64_t>(logits[1], kMaxChoices);
  if (k < 1 || k > max_k) {
    op.fail("k must be from 1 to ", max_k, " for logits of shape ", logits, ", but is ", k);
  }
  return {logits[0], k};
}

// Null if the tensor is absent.
template <typename T>
const T* optional_data(const Op& op, const char* name, const MaybeTensor& tensor, DataType dtype) {
  if (!tensor) return nullptr;
  op.check_dtype({name, *tensor}, dtype);
  return static_cast<const T*>(data_of(*tensor));
}

inline Gate describe_gate(const Op& op, const Tensor& logits, int64_t k, const std::string& score,
                          bool normalize, float scale = 1, const MaybeTensor& mask = {}) {
  const Shape shape = logits.shape();
  return {op.floats({"logits", logits}),
          shape[0],
          static_cast<int>(shape[1]),
          static_cast<int>(k),
          op.choose("score", score, {"sigmoid", "softmax"}) == 1,
          normalize,
          scale,
          optional_data<uint8_t>(op, "mask", mask, DataType::BOOL)};
}

// The gradient of the logits. `rows` may be null if no choice was dropped.
inline Tensor gate_gradient(const Op& op, const Tensor& logits, const Tensor& chosen,
                            const Tensor& weights, const int64_t* rows, const Tensor& grad,
                            int64_t k, const std::string& score, bool normalize, float scale) {
  Tensor out;
  op.run({{"logits", logits}, {"the weights' gradient", grad}}, [&](auto device) {
    op.check_gradient(grad, weights.shape(), weights.dtype());
    out = allocate(logits.shape(), logits.dtype(), logits.place());
    const Gate gate = describe_gate(op, logits, k, score, normalize, scale);
    const Floats grads = op.floats({"logits", out});
    const TopKGrad work{gate, int64s(chosen), data_of(weights), rows, data_of(grad), grads};
    if (work.n_token > 0) top_k_grad(device, work);
  });
  return out;
}

// The fields of a `Routing`, in the order of an op's outputs.
enum Output { kWeights, kExperts, kSlots, kCounts, kRequested, kRows, kSources, kRoutingOutputs };

inline Shapes routing_shapes(const Op& op, const Shape& choices, int64_t n_expert,
                             int64_t capacity) {
  if (capacity < kNoCapacity || capacity > kMaxSlots / max<int64_t>(n_expert, 1)) {
    op.fail("capacity must be from 0 to 2^28 / n_expert, but is ", capacity);
  }
  const Shape sources =
      capacity == kNoCapacity ? Shape{count_of(choices)} : Shape{n_expert, capacity};
  return {choices, choices, choices, {n_expert}, {n_expert}, choices, sources};
}

inline Dtypes routing_dtypes(DataType weights) {
  Dtypes dtypes(kRoutingOutputs, DataType::INT64);
  dtypes[kWeights] = weights;
  return dtypes;
}

inline Priority choose_priority(const Op& op, const std::string& name) {
  return static_cast<Priority>(op.choose("priority", name, {"token", "choice", "score"}));
}

inline Assign describe_assign(Integers chosen, int64_t capacity, Tensors& out) {
  return {chosen,
          IndexMap(),
          nullptr,
          capacity,
          int64s(out[kExperts]),
          int64s(out[kSlots]),
          int64s(out[kCounts]),
          int64s(out[kRequested]),
          int64s(out[kRows]),
          int64s(out[kSources])};
}

// Fills all of `out` but the weights, and leaves the order of the queue in `work`.
template <typename Device>
void rank_choices(Device device, Assign& work, const Tensors& out, Priority priority, Floats scores,
                  FirstInvalid invalid, Scratch& scratch) {
  const int64_t n_choice = out[kRows].numel();
  if (priority == Priority::kChoice && n_choice > 0) {
    const Shape shape = out[kRows].shape();
    work.order.add_outer_axis(shape[0], shape[1]);
    work.order.add_outer_axis(shape[1], 1);
  }
  if (priority == Priority::kScore && n_choice > 0) {
    const ScoreOrder order{scores, n_choice};
    work.sorted = sort_by_score(device, order, scratch.take(scratch_bytes(device, order)));
  }
  const Keys keys{n_choice, out[kCounts].numel(), invalid, work.sources, out[kSources].numel()};
  assign(device, keys, work, scratch.take(scratch_bytes(device, keys)));
}

template <typename Device>
void zero_dropped(const Op& op, Device device, const Tensor& rows, const Tensor& from, Tensor& to) {
  for_each(device, rows.numel(),
           ZeroDropped{int64s(rows), op.floats({"weights", from}), op.floats({"weights", to})});
}

// The gradient of an op that drops some choices, and passes on the weights of the others.
template <const Op& kOp>
Tensors kept_weights_grad(const Tensor& rows, const Tensor& grad) {
  Tensor weights_grad;
  kOp.run({{"the weights' gradient", grad}, {"rows", rows}}, [&](auto device) {
    kOp.check_gradient(grad, rows.shape(), grad.dtype());
    weights_grad = allocate(grad.shape(), grad.dtype(), grad.place());
    zero_dropped(kOp, device, rows, grad, weights_grad);
  });
  return {weights_grad};
}

inline Shapes kept_weights_grad_shapes(const Shape& rows, const Shape&) { return {rows}; }

}  // namespace pco::moe
