// The decoder's linear layers. Those that read the same rows run as one product where a GPU has a
// kernel for that. Otherwise each runs by itself, and one more pass puts their results together.
#include "binding/products.h"
#include "binding/register.h"
#include "models/checks.h"
#include "models/steps.h"

namespace pco::models {
namespace {

using gemm::Form;

void make_swiglu(gemm::Product& product) {
  product.n_part = 2;
  product.make_gated(gemm::Activation::kSwiGlu, gemm::Order::kSeparate);
}

// It is the epilogue of a gated product.
Tensors swiglu(const Tensor& gate, const Tensor& up) {
  Tensor out;
  kOp.run({{"gate", gate}, {"up", up}}, [&](auto device) {
    const Shape shape = rows_shape({"gate", gate});
    check_like({"up", up}, gate, shape);
    if (gate.is_cpu()) kOp.check_dtype({"gate", gate}, DataType::FLOAT32);
    out = allocate(shape, gate.dtype(), gate.place());
    gemm::Product product{kOp.up_to_float32({"gate", gate}), Form::kPlain};
    product.n = shape.back(), product.m = gate.numel() / product.n;
    make_swiglu(product);
    product.epilogue.out = gemm::Arrays::at(out.data());
    gemm::finish(device, {product, 0, {0, product.m}, {gate.data(), up.data()}});
  });
  return {out};
}

template <typename Unit, typename Device>
void join_as(Device device, const Tensor& q, const Tensor& k, const Tensor& v, Tensor& out) {
  const auto units = [](const Tensor& x) { return static_cast<const Unit*>(x.data()); };
  const auto width = [](const Tensor& x) -> int64_t {
    return x.shape().back() * phi::SizeOf(x.dtype()) / sizeof(Unit);
  };
  for_each(device, bytes_of(out) / sizeof(Unit),
           Join<Unit>{units(q), units(k), units(v), static_cast<Unit*>(out.data()), width(q),
                      width(k), Divisor(width(out))});
}

Tensors join(const Tensor& q, const Tensor& k, const Tensor& v) {
  Tensor out;
  kOp.run({{"q", q}, {"k", k}, {"v", v}}, [&](auto device) {
    const Shape shape = rows_shape({"q", q});
    const int64_t kv_width = rows_shape({"k", k}).back();
    check_like({"k", k}, q, with_last(shape, kv_width));
    check_like({"v", v}, q, k.shape());
    uintptr_t bytes = (shape.back() | kv_width) * size_of(kOp.up_to_float32({"q", q}));
    for (const Tensor* part : {&q, &k, &v}) bytes |= reinterpret_cast<uintptr_t>(part->data());
    out = allocate(with_last(shape, shape.back() + 2 * kv_width), q.dtype(), q.place());
    (bytes % sizeof(Bytes16) ? join_as<uint16_t, decltype(device)>
                             : join_as<Bytes16, decltype(device)>)(device, q, k, v, out);
  });
  return {out};
}

// Takes a layer's tensors off the front of `rest`. Its `shape` is [out, in] if they are floats.
Weight<Tensor> take_weight(Span<Tensor>& rest, const std::string& description) {
  const int64_t count =
      description.empty() ? 1 : Description::parse(kOp, "a weight", description).fields().size();
  if (count > rest.size) kOp.fail("a weight lacks some of its tensors");
  Weight<Tensor> weight(kOp, "a weight", rest.first(count), description);
  rest = rest.after(count);
  if (!weight.quantized) {
    weight.shape = matrix_shape({"a weight", weight.tensors[0]});
  } else if (const Shape& shape = weight.quantized->shape;
             shape.size() != 2 || shape[0] < 1 || shape[0] > gemm::kMaxSize) {
    kOp.fail("a weight must have shape [out, in], with 1 to 2^30 rows, but has ", shape);
  }
  return weight;
}

// The layers as parts of one product, if they are enough alike for that.
std::optional<WeightProduct> as_one(Span<WeightProduct> layers) {
  WeightProduct all = layers[0];
  if (all.form == Form::kTransposed) all.form = Form::kLinear;
  if (layers.size == 1) return all;
  int64_t n = 0;
  for (int part = 0; part < layers.size; ++part) {
    const WeightProduct& own = layers[part];
    const bool fits = layers.size == 2 ? own.n == all.n : own.n % gemm::kJoinedColumns == 0;
    const bool is_alike = own.b[0].is_like(all.b[0]) && own.rounds_a == all.rounds_a;
    if (!fits || !is_alike || (n += own.n) > gemm::kMaxSize) return {};
    all.b[part] = own.b[0], all.epilogue.bias[part] = own.epilogue.bias[0];
    if (layers.size == 3) all.widths[part] = own.n;
  }
  if (layers.size == 2) return make_swiglu(all), all;
  all.n_part = 3, all.n = all.epilogue.n_out = n;
  return all;
}

// `operands` are the tensors of each layer's weight, and then their biases if they have any. Two
// layers give their SwiGLU, and three their results side by side. If the weights are `settled`, the
// previous kernel does not write them, so a GPU starts to read them while that one runs.
Tensors linear(const Tensor& x, const Tensors& operands,
               const std::vector<std::string>& descriptions, bool settled) {
  Tensor out;
  kOp.run({{"x", x}}, [&](auto device) {
    const int64_t n_layer = descriptions.size();
    if (n_layer < 1 || n_layer > gemm::kMaxParts) kOp.fail("there must be 1 to 3 weights");
    kOp.up_to_float32({"x", x});
    const Shape shape = rows_shape({"x", x});
    Span<Tensor> rest = operands;
    Weight<Tensor> weights[gemm::kMaxParts];
    for (int i = 0; i < n_layer; ++i) weights[i] = take_weight(rest, descriptions[i]);
    if (rest && rest.size != n_layer) kOp.fail("each weight must have a bias, or none");

    Products products(kOp, device, {"x", x}, x.numel() / shape.back());
    WeightProduct layers[gemm::kMaxParts];
    for (int i = 0; i < n_layer; ++i) {
      layers[i] =
          products.with(weights[i].quantized ? Form::kPlain : Form::kTransposed, weights[i]);
      kOp.check_shape("x", shape, with_last(shape, weights[i].shape[!weights[i].quantized]));
      if (!rest) continue;
      kOp.check_shape("a bias", rest[i].shape(), {layers[i].n});
      layers[i].epilogue.bias[0] = products.arrays({kOp, "a bias", {&rest[i], 1}});
    }
    if (auto all = as_one({layers, n_layer}); all && products.has_gpu_kernel(*all)) {
      all->follows_product = settled;
      out = products.multiply(x, *all);
    } else {
      Tensor y[gemm::kMaxParts];
      for (int i = 0; i < n_layer; ++i) {
        const WeightProduct alone = *as_one({&layers[i], 1});
        y[i] = products.multiply(x, products.has_gpu_kernel(alone) ? alone : layers[i]);
      }
      out = n_layer == 1 ? y[0] : (n_layer == 2 ? swiglu(y[0], y[1]) : join(y[0], y[1], y[2]))[0];
    }
    out = reshaped(out, with_last(shape, out.shape().back()));
  });
  return {out};
}

}  // namespace
}  // namespace pco::models

using namespace pco::models;

PD_BUILD_OP(pco_models_linear)
    .Inputs({"X", paddle::Vec("Operands")})
    .Attrs({"descriptions: std::vector<std::string>", "settled: bool"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, linear));

PD_BUILD_OP(pco_models_swiglu)
    .Inputs({"Gate", "Up"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, swiglu));

PD_BUILD_OP(pco_models_join)
    .Inputs({"Q", "K", "V"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kOp, join));
