// fused_experts. The forward pass keeps only the gate and up projections. The backward pass gets
// the activation from them again, and needs no expert's output: a routing weight's gradient is the
// dot product of the activation and the activation's gradient.
#include "binding/register.h"
#include "moe/experts.h"
#include "moe/experts_operands.h"

namespace pco::moe {
namespace {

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
        gate_up_{products_.matrices("gate_up", call.operands[kGateUp]),
                 products_.matrices("gate_up", call.operands[kUp])},
        down_(products_.matrices("down", call.operands[kDown])) {}

  // `projections` is written unless it is empty.
  Tensor forward(Tensor& projections) {
    Tensor outputs = products_.new_rows(sizes_.out);
    const Tensor activated = activate(projections);
    gemm::Product work = products_.product(Form::kPlain, activated, down_, outputs);
    work.epilogue.bias[0] = products_.matrices("down_bias", call_.operands[kDownBias]);
    work.follows_product = activated.numel() > 0;
    products_.multiply(work);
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

  gemm::Product with_gate_up(Form form, const Tensor& a, Tensor& out) const {
    gemm::Product work = products_.product(form, a, gate_up_[0], out);
    work.b[1] = gate_up_[1];
    work.n_part = n_part();
    return work;
  }

  Tensor activate(Tensor& projections) {
    const bool gathers = products_.can_gather();
    const Tensor a = gathers ? x() : dispatch(x());
    Tensor activated = products_.new_rows(sizes_.width);
    gemm::Product work = with_gate_up(Form::kPlain, a, activated);
    work.sources = gathers ? routing_.sources : nullptr;
    work.k = routing_.k;
    work.n_token = sizes_.n_token;
    make_gated(work.epilogue, projections);
    for (int part = 0; part < n_part(); ++part) {
      work.epilogue.bias[part] =
          products_.matrices("gate_up_bias", call_.operands[kGateUpBias + part]);
    }
    products_.multiply(work);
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
    gemm::Product work = products_.product(Form::kTransposed, outputs_grad, down_, weighted);
    make_gated(work.epilogue, projections);
    work.epilogue.projections_grad = data_of(projections_grad);
    work.epilogue.row_weights = data_of(row_weights);
    work.epilogue.dots = data_of(dots);
    work.epilogue.n_dot = n_dot;
    products_.multiply(work);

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
      gemm::Product work = with_gate_up(Form::kTransposed, projections_grad, by_row);
      work.depth /= n_part();
      products_.multiply(work);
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
  Products<Device> products_;
  gemm::Matrices gate_up_[2], down_;
};

Shapes experts_shapes(const Shapes& operands, const Shape& counts, const Shape& rows,
                      const Shape& sources, const ByRole& sizes, const ByRole&, const std::string&,
                      bool, bool keep) {
  const ExpertSizes found = check_shapes({operands, sizes}, counts, rows, sources);
  return {{found.n_token, found.out}, {keep ? found.n_row : 0, max(2 * found.width, kUnknown)}};
}

Dtypes experts_dtypes(const Dtypes& operands, DataType, DataType, DataType) {
  return Dtypes(2, operands.at(0));
}

template <typename Body>
void run(const Call& call, const Tensors& operands, const ByRole& sizes, Body body) {
  kExperts.run({{"x", call.operands.x()},
                {"routing.weights", call.operands.weights()},
                {"routing.counts", call.counts},
                {"routing.rows", call.rows},
                {"routing.sources", call.sources}},
               [&](auto device) {
                 body(device, check_shapes({shapes_of(operands), sizes}, call.counts.shape(),
                                           call.rows.shape(), call.sources.shape()));
               });
}

Tensors forward(const Tensors& operands, const Tensor& counts, const Tensor& rows,
                const Tensor& sources, const ByRole& sizes, const ByRole&,
                const std::string& activation, bool interleaved, bool keep) {
  const Call call{{operands, sizes}, counts, rows, sources, activation, interleaved};
  const Tensor& x = call.operands.x();
  Tensor out, projections;
  run(call, operands, sizes, [&](auto device, const ExpertSizes& found) {
    projections = allocate({keep ? found.n_row : 0, 2 * found.width}, x.dtype(), x.place());
    out = Experts(device, call, found, /*only_forward=*/true).forward(projections);
  });
  return {out, projections};
}

Tensors backward(const Tensors& operands, const Tensor& counts, const Tensor& rows,
                 const Tensor& sources, const Tensor& projections, const Tensor& grad,
                 const ByRole& sizes, const ByRole& wanted, const std::string& activation,
                 bool interleaved, bool) {
  const Call call{{operands, sizes}, counts, rows, sources, activation, interleaved};
  const Tensor& x = call.operands.x();
  Tensors grads;
  run(call, operands, sizes, [&](auto device, const ExpertSizes& found) {
    kExperts.check_gradient(grad, {found.n_token, found.out}, x.dtype());
    kExperts.check_placement({{"x", x}, {"the output gradient", grad}});
    kExperts.check_shape("wanted", {static_cast<int64_t>(wanted.size())}, {kRoleCount});
    for (int role = 0; role < kRoleCount; ++role) {
      for (int64_t i = 0; i < sizes[role]; ++i) {
        const Tensor& operand = call.operands[role].first[i];
        grads.push_back(
            allocate(wanted[role] ? operand.shape() : Shape{0}, operand.dtype(), x.place()));
      }
    }
    Experts(device, call, found, /*only_forward=*/false)
        .backward(projections, grad, {grads, sizes});
  });
  return grads;
}

// `wanted` says which roles get a gradient, and `keep` whether the projections are kept for that.
std::vector<std::string> attributes() {
  return {"sizes: std::vector<int>", "wanted: std::vector<int>", "activation: std::string",
          "interleaved: bool", "keep: bool"};
}

}  // namespace
}  // namespace pco::moe

using namespace pco::moe;
using paddle::Grad;
using paddle::Vec;

PD_BUILD_OP(pco_moe_fused_experts)
    .Inputs({Vec("Operands"), "Counts", "Rows", "Sources"})
    .Attrs(attributes())
    .Outputs({"Out", "Projections"})
    .SetKernelFn(PCO_KERNEL(kExperts, forward))
    .SetInferShapeFn(PCO_INFER_SHAPES(experts_shapes, 2))
    .SetInferDtypeFn(PD_INFER_DTYPE(experts_dtypes));

PD_BUILD_GRAD_OP(pco_moe_fused_experts)
    .Inputs({Vec("Operands"), "Counts", "Rows", "Sources", "Projections", Grad("Out")})
    .Attrs(attributes())
    .Outputs({Grad(Vec("Operands"))})
    .SetKernelFn(PCO_KERNEL(kExperts, backward));

PCO_REFUSE_DOUBLE_GRAD_OF_LIST(pco_moe_fused_experts, kExperts);
