// The two passes of fused_experts. The forward pass keeps only the gate and up projections. The
// backward pass gets the activation from them again, and needs no expert's output: a routing
// weight's gradient is the dot product of the activation and the activation's gradient.
#pragma once

#include "moe/experts/experts.h"
#include "moe/experts/experts_operands.h"

namespace pco::moe {

using gemm::Form;
using gemm::Order;

struct Call {
  Operands<Tensor> operands;
  const Tensor &counts, &rows, &sources;
  const std::string& activation;
  bool interleaved;
};

// What both passes need.
template <typename Device>
class Experts {
 public:
  Experts(Device device, const Call& call, const ExpertSizes& sizes, bool only_forward)
      : device_(device),
        call_(call),
        sizes_(sizes),
        routing_(describe_routing()),
        products_(kExperts, device, {"x", x()}, groups(), only_forward),
        gate_up_(products_.weight("gate_up", call.operands.matrices(kGateUp),
                                  call.operands.matrices(kUp))),
        down_(products_.weight("down", call.operands.matrices(kDown))) {}

  // `projections` is written unless it is empty.
  Tensor forward(Tensor& projections) {
    Tensor outputs = products_.new_rows(sizes_.out);
    const Tensor activated = activate(projections);
    gemm::Product work = products_.product(Form::kPlain, activated, {}, outputs);
    work.epilogue.bias[0] = products_.bias("down_bias", call_.operands[kDownBias], down_);
    // A quantized product may have had a plan of its own, and then this one's comes after it.
    work.follows_product = activated.numel() > 0 && gate_up_.quantized.empty();
    products_.multiply(work, down_);
    Tensor out = allocate({sizes_.n_token, sizes_.out}, x().dtype(), x().place());
    sum_by_token(outputs, routing_.weights, out);
    return out;
  }

  // Fills the gradients that are not empty.
  void backward(Tensor projections, const Tensor& grad, const Operands<Tensor>& grads) {
    if (projections.numel() == 0) {  // The program was made without gradients in mind.
      projections = products_.new_rows(2 * sizes_.width);
      activate(projections);
    }
    const bool has_bias = is_wanted(grads[kGateUpBias]) || is_wanted(grads[kUpBias]);
    Tensor ones = products_.new_rows(has_bias ? kFactorColumns : 0);
    const Tensor projections_grad = through_down(projections, grad, ones, grads);
    through_gate_up(projections_grad, ones, grads);
  }

 private:
  const Tensor& x() const { return call_.operands.x(); }
  int n_part() const { return call_.operands[kUp] ? 2 : 1; }
  static bool is_wanted(Stack<Tensor> grads) { return grads && grads.first->numel() > 0; }
  static Floats floats(const Tensor& tensor) {
    return kExperts.floats({"routing.weights", tensor});
  }

  Permute describe_routing() const {
    kExperts.check_dtype({"routing.rows", call_.rows}, DataType::INT64);
    kExperts.check_dtype({"routing.sources", call_.sources}, DataType::INT64);
    return {
        {kExperts.float_type({"x", x()}), sizes_.n_token, static_cast<int>(call_.rows.shape()[1]),
         sizes_.n_row, 0, int64s(call_.rows), floats(call_.operands.weights())},
        int64s(call_.sources)};
  }

  gemm::Groups groups() const {
    const Shape sources = call_.sources.shape();
    return {kExperts.integers({"routing.counts", call_.counts}),
            static_cast<int>(call_.counts.numel()), sizes_.n_row,
            sources.size() == 2 ? sources[1] : gemm::kNoCapacity};
  }

  Tensor dispatch(const Tensor& tokens) const {
    Permute work = routing_;
    work.hidden = tokens.shape()[1];
    Tensor by_row = products_.new_rows(work.hidden);
    work.weights = {};
    work.tokens = data_of(tokens);
    work.by_row = data_of(by_row);
    permute(device_, work);
    return by_row;
  }

  void sum_by_token(const Tensor& by_row, Floats weights, Tensor tokens) const {
    Unpermute work{routing_, data_of(by_row), data_of(tokens)};
    work.hidden = tokens.shape()[1];
    work.weights = weights;
    unpermute(device_, work);
  }

  void make_gated(gemm::Epilogue& epilogue, Tensor& projections) const {
    const int activation = kExperts.choose("activation", call_.activation,
                                           {"swiglu", "geglu", "geglu_tanh", "clamped_swiglu"});
    const Order joined = call_.interleaved ? Order::kInterleaved : Order::kHalves;
    epilogue.make_gated(static_cast<gemm::Activation>(activation),
                        n_part() == 2 ? Order::kSeparate : joined);
    epilogue.projections = data_of(projections);
  }

  Tensor activate(Tensor& projections) {
    const bool gathers = x().numel() > 0 && products_.can_gather(gate_up_);
    const Tensor a = gathers ? x() : dispatch(x());
    Tensor activated = products_.new_rows(sizes_.width);
    gemm::Product work = products_.product(Form::kPlain, a, {}, activated);
    work.sources = gathers ? routing_.sources : nullptr;
    work.k = routing_.k;
    work.n_token = sizes_.n_token;
    make_gated(work.epilogue, projections);
    for (int part = 0; part < n_part(); ++part) {
      work.epilogue.bias[part] =
          products_.bias("gate_up_bias", call_.operands[kGateUpBias + part], gate_up_);
    }
    products_.multiply(work, gate_up_);
    return activated;
  }

  // Returns the gradient of the projections.
  Tensor through_down(Tensor& projections, const Tensor& grad, Tensor& ones,
                      const Operands<Tensor>& grads) {
    const DataType sums = x().dtype() == DataType::FLOAT64 ? x().dtype() : DataType::FLOAT32;
    const int n_dot = gemm::dots_for(device_, routing_.type, sizes_.width);
    Tensor row_weights = allocate({sizes_.n_row}, sums, x().place());
    Tensor dots = allocate({sizes_.n_row, n_dot}, sums, x().place());
    Tensor factors = products_.new_rows(is_wanted(grads[kDownBias]) ? kFactorColumns : 0);
    for_each(device_, sizes_.n_row,
             RowWeights{routing_, floats(row_weights), floats(ones), floats(factors)});

    const Tensor outputs_grad = dispatch(grad);
    Tensor weighted = products_.new_rows(sizes_.width);
    Tensor projections_grad = products_.new_rows(2 * sizes_.width);
    gemm::Product work = products_.product(Form::kTransposed, outputs_grad, {}, weighted);
    make_gated(work.epilogue, projections);
    work.epilogue.projections_grad = data_of(projections_grad);
    work.epilogue.row_weights = data_of(row_weights);
    work.epilogue.dots = data_of(dots);
    work.epilogue.n_dot = n_dot;
    products_.multiply(work, down_);

    if (is_wanted(grads[kDown]))
      products_.weight_grad(weighted, data_of(outputs_grad), grads[kDown]);
    if (is_wanted(grads[kDownBias]))
      products_.weight_grad(factors, data_of(outputs_grad), grads[kDownBias], 1);
    if (is_wanted(grads[kWeights])) {
      const gemm::Matrices bias = products_.matrices("down_bias", call_.operands[kDownBias]);
      Tensor bias_dots = products_.new_rows(bias.base ? 1 : 0);
      products_.multiply(products_.product(Form::kTransposed, outputs_grad, bias, bias_dots));
      for_each(
          device_, call_.rows.numel(),
          WeightGrads{routing_, floats(dots), n_dot, floats(bias_dots), floats(grads.weights())});
    }
    return projections_grad;
  }

  void through_gate_up(const Tensor& projections_grad, const Tensor& ones,
                       const Operands<Tensor>& grads) {
    if (is_wanted(grads[kX])) {
      Tensor by_row = products_.new_rows(sizes_.hidden);
      gemm::Product work = products_.product(Form::kTransposed, projections_grad, {}, by_row);
      work.depth /= n_part();
      products_.multiply(work, gate_up_);
      sum_by_token(by_row, {}, grads.x());
    }
    const Tensor inputs =
        is_wanted(grads[kGateUp]) || is_wanted(grads[kUp]) ? dispatch(x()) : Tensor();
    for (int part = 0; part < n_part(); ++part) {
      const char* own = static_cast<const char*>(data_of(projections_grad)) +
                        part * bytes_of(projections_grad) / 2;
      if (is_wanted(grads[kGateUp + part]))
        products_.weight_grad(inputs, own, grads[kGateUp + part]);
      if (is_wanted(grads[kGateUpBias + part]))
        products_.weight_grad(ones, own, grads[kGateUpBias + part], 1);
    }
  }

  Device device_;
  const Call& call_;
  ExpertSizes sizes_;
  Permute routing_;
  WeightProducts<Device> products_;
  Weight gate_up_, down_;
};

}  // namespace pco::moe
