// The two passes of fused_experts. The forward pass keeps only the gate and up projections. The
// backward pass gets the activation from them again, and needs no expert's output: a routing
// weight's gradient is the dot product of the activation and the activation's gradient.
#pragma once

#include "moe/experts/adapter_passes.h"
#include "moe/experts/experts.h"

namespace pco::moe {

using gemm::Form;
using gemm::Order;

struct Call {
  ExpertInputs<Tensor> inputs;
  const Tensor &counts, &rows, &sources;
  const std::string& activation;
  bool interleaved;
  std::array<float, 3> adapter_scales = {};     // In the order of `CheckedExperts::adapters`.
  std::array<DropoutOptions, 2> dropouts = {};  // Before each of the two products.
};

// What both passes need.
template <typename Device>
class Experts {
 public:
  Experts(Device device, const Call& call)
      : device_(device),
        call_(call),
        block_(call.inputs, call.counts.shape(), call.rows.shape(), call.sources.shape()),
        routing_(describe_routing()),
        products_(kExperts, device, {"x", x()}, groups()),
        gate_up_adapter_(adapter(0, n_part())),
        down_adapter_(adapter(2, 1)) {}

  // Returns the output and the projections, which are empty unless `keep`.
  Tensors forward(bool keep) {
    Tensor projections =
        allocate({keep ? block_.n_row : 0, 2 * block_.width}, x().dtype(), x().place());
    WeightProduct down = of_choices(block_.down);
    down.epilogue.bias[0] = products_.arrays(block_.down_bias);
    const bool may_be_fp8 = !down_adapter_ && products_.takes_fp8(down);
    const Tensor outputs = down_adapter_.forward(activate(projections, may_be_fp8), down);
    Tensor out = allocate({block_.n_token, block_.out}, x().dtype(), x().place());
    sum_by_token(outputs, routing_.weights, out);
    return {out, projections};
  }

  // Returns a gradient for each float input. It is empty unless its role is `wanted`.
  Tensors backward(Tensor projections, const Tensor& grad, const ByRole& wanted) {
    kExperts.check_gradient(grad, {block_.n_token, block_.out}, x().dtype());
    kExperts.check_placement({{"x", x()}, {"the output gradient", grad}});
    Tensors grads[kRoleCount], all;
    for (int role = 0; role < kRoleCount; ++role) {
      if (call_.inputs.is_quantized(role)) continue;
      for (const Tensor& input : call_.inputs[role]) {
        if (role >= static_cast<int>(wanted.size())) kExperts.fail("wanted is too short");
        all.push_back(
            allocate(wanted[role] ? input.shape() : Shape{0}, input.dtype(), x().place()));
        grads[role].push_back(all.back());
      }
    }
    if (projections.numel() == 0) {  // The program was made without gradients in mind.
      projections = products_.new_rows(2 * block_.width);
      activate(projections);
    }
    const bool has_bias = is_wanted(grads[kGateUpBias]) || is_wanted(grads[kUpBias]);
    Tensor ones = products_.new_rows(has_bias ? kFactorColumns : 0);
    const Tensor projections_grad = through_down(projections, grad, ones, grads);
    through_gate_up(projections_grad, ones, grads);
    return all;
  }

 private:
  using Grads = Tensors[kRoleCount];

  const Tensor& x() const { return call_.inputs.x(); }
  int n_part() const { return block_.up ? 2 : 1; }
  static Floats floats(const Tensor& tensor) {
    return kExperts.floats({"routing.weights", tensor});
  }

  Adapter<Device> adapter(int first, int count) {
    return {device_,
            products_,
            x(),
            groups(),
            {{block_.adapters + first, count},
             &call_.adapter_scales[first],
             first == 0 && call_.interleaved,
             call_.dropouts[first > 0]}};
  }

  Permute describe_routing() const {
    kExperts.check_dtype({"routing.rows", call_.rows}, DataType::INT64);
    kExperts.check_dtype({"routing.sources", call_.sources}, DataType::INT64);
    return {
        {kExperts.float_type({"x", x()}), block_.n_token, static_cast<int>(call_.rows.shape()[1]),
         block_.n_row, 0, int64s(call_.rows), floats(call_.inputs.routing_weights())},
        int64s(call_.sources)};
  }

  gemm::Groups groups() const {
    const Shape sources = call_.sources.shape();
    return {kExperts.integers({"routing.counts", call_.counts}),
            static_cast<int>(call_.counts.numel()), block_.n_row,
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

  void make_gated(gemm::Product& product, Tensor& projections) const {
    const int activation = kExperts.choose("activation", call_.activation,
                                           {"swiglu", "geglu", "geglu_tanh", "clamped_swiglu"});
    const Order joined = call_.interleaved ? Order::kInterleaved : Order::kHalves;
    product.make_gated(static_cast<gemm::Activation>(activation),
                       n_part() == 2 ? Order::kSeparate : joined);
    product.epilogue.projections = data_of(projections);
  }

  WeightProduct of_choices(const Weight<Tensor>& weight, const Weight<Tensor>& second_part = {}) {
    WeightProduct work = products_.with(Form::kPlain, weight, second_part);
    work.top_k = routing_.k, work.n_token = block_.n_token;
    return work;
  }

  Tensor activate(Tensor& projections, bool may_be_fp8 = false) {
    WeightProduct work = of_choices(block_.gate_up, block_.up);
    make_gated(work, projections);
    work.epilogue.may_be_fp8 = may_be_fp8;
    work.epilogue.bias[0] = products_.arrays(block_.gate_up_bias);
    work.epilogue.bias[1] = products_.arrays(block_.up_bias);
    if (x().numel() == 0 || !products_.can_gather(work) || !gate_up_adapter_.can_gather()) {
      return gate_up_adapter_.forward(dispatch(x()), work);
    }
    work.sources = routing_.sources;
    return gate_up_adapter_.forward(x(), work);
  }

  // Returns the gradient of the projections.
  Tensor through_down(Tensor& projections, const Tensor& grad, Tensor& ones, const Grads& grads) {
    const DataType sums = x().dtype() == DataType::FLOAT64 ? x().dtype() : DataType::FLOAT32;
    const int n_dot = gemm::dots_for(device_, block_.width);
    Tensor row_weights = allocate({block_.n_row}, sums, x().place());
    Tensor dots = allocate({block_.n_row, n_dot}, sums, x().place());
    Tensor factors = products_.new_rows(is_wanted(grads[kDownBias]) ? kFactorColumns : 0);
    for_each(device_, block_.n_row,
             RowWeights{routing_, floats(row_weights), floats(ones), floats(factors)});

    const Tensor outputs_grad = dispatch(grad);
    Tensor projections_grad = products_.new_rows(2 * block_.width);
    WeightProduct work = products_.with(Form::kTransposed, block_.down);
    make_gated(work, projections);
    work.epilogue.projections_grad = data_of(projections_grad);
    work.epilogue.row_weights = data_of(row_weights);
    work.epilogue.dots = data_of(dots);
    work.epilogue.n_dot = n_dot;
    const Tensor weighted = down_adapter_.backward(outputs_grad, work);

    if (is_wanted(grads[kDownA]) || is_wanted(grads[kDownB]))
      down_adapter_.find_gradients(weighted, outputs_grad, grads + kDownA);
    if (is_wanted(grads[kDown]))
      products_.weight_grad(weighted, data_of(outputs_grad), grads[kDown]);
    if (is_wanted(grads[kDownBias]))
      products_.weight_grad(factors, data_of(outputs_grad), grads[kDownBias], 1);
    if (is_wanted(grads[kWeights])) {
      const Tensor bias_dots =
          block_.down_bias && block_.out > 0
              ? products_.multiply(outputs_grad,
                                   products_.with(Form::kTransposed, block_.down_bias))
              : products_.new_rows(0);
      for_each(device_, call_.rows.numel(),
               WeightGrads{routing_, floats(dots), n_dot, floats(bias_dots),
                           floats(grads[kWeights][0])});
    }
    return projections_grad;
  }

  void through_gate_up(const Tensor& projections_grad, const Tensor& ones, const Grads& grads) {
    if (is_wanted(grads[kX])) {
      const WeightProduct work = products_.with(Form::kTransposed, block_.gate_up, block_.up);
      sum_by_token(gate_up_adapter_.backward(projections_grad, work), {}, grads[kX][0]);
    }
    const bool adapts = std::any_of(grads + kGateUpA, grads + kDownA, is_wanted);
    const Tensor inputs =
        adapts || is_wanted(grads[kGateUp]) || is_wanted(grads[kUp]) ? dispatch(x()) : Tensor();
    if (adapts) gate_up_adapter_.find_gradients(inputs, projections_grad, grads + kGateUpA);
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
  CheckedExperts<Tensor> block_;
  Permute routing_;
  Products<Device> products_;
  Adapter<Device> gate_up_adapter_, down_adapter_;
};

}  // namespace pco::moe
