// The low-rank adapter of one of the experts' two products: it adds `dropout(rows) A B`, times a
// scale, to the result. A and B are first packed in the products' type, with the scale in B and the
// rank padded. A gate and an up projection that are separate have their A side by side, and each B
// has zeros for the other's rank.
#pragma once

#include "moe/experts/adapters.h"
#include "moe/experts/experts_inputs.h"

namespace pco::moe {

struct DropoutOptions {
  float share = 0;
  const int64_t* seed = nullptr;
  int stream = 0;  // Of the random numbers.
};

template <typename Device>
class Adapter {
 public:
  // It has a pair of matrices for each part of the product. Some or all may be omitted.
  struct Options {
    Span<AdapterPair<Tensor>> pairs;
    const float* scales;
    bool interleaves;
    DropoutOptions dropout;
  };

  // Make it before any product has run: those may read their weights early.
  Adapter(Device device, Products<Device>& products, const Tensor& like, const gemm::Groups& groups,
          const Options& options)
      : device_(device), products_(products), like_(like), groups_(groups), given_(options) {
    int64_t n_in = 0, n_out = 0, used = 0;
    for (const AdapterPair<Tensor>& pair : given_.pairs) {
      if (pair) n_in = pair.a.shape[0], n_out = pair.b.shape[1], used += pair.rank();
    }
    if (used == 0) return;
    const int64_t rank = ceil_div(used, kRankMultiple) * kRankMultiple;
    for (int i = 0; i <= n_part(); ++i) {
      const Shape shape = i == 0 ? Shape{n_in, rank} : Shape{rank, n_out};
      stacks_[i] = allocate({groups.n_expert, shape[0], shape[1]}, like.dtype(), like.place());
      if (rank != used || n_part() > 1)
        fill_zero(device, data_of(stacks_[i]), bytes_of(stacks_[i]));
      packed_[i] = {kExperts, "an adapter", {&stacks_[i], 1}};
      packed_[i].shape = shape;
    }
    for (int part = 0; part < n_part(); ++part) {
      if (!given_.pairs[part]) continue;
      pack(device, place(given_.pairs[part].a, stacks_[0], part, false), groups.counts);
      pack(device, place(given_.pairs[part].b, stacks_[1 + part], part, true), groups.counts);
    }
  }

  Adapter(const Adapter&) = delete;

  explicit operator bool() const { return stacks_[0].defined(); }
  bool drops() const { return *this && given_.dropout.share > 0; }

  bool can_gather() {
    return !*this ||
           (!drops() && products_.can_gather(products_.with(gemm::Form::kPlain, packed_[0])));
  }

  // `Products::multiply`, with the adapter's term.
  Tensor forward(const Tensor& rows, const WeightProduct& product) {
    if (!*this) return products_.multiply(rows, product);
    WeightProduct narrow = products_.with(gemm::Form::kPlain, packed_[0]);
    narrow.sources = product.sources, narrow.top_k = product.top_k,
    narrow.n_token = product.n_token;
    return multiply(rows, product, products_.multiply(dropped(rows), narrow),
                    products_.with(gemm::Form::kPlain, packed_[1], packed_[2]));
  }

  // The same for the product that gives the gradient of the rows.
  Tensor backward(const Tensor& grad, WeightProduct product) {
    if (!*this) return products_.multiply(grad, product);
    const WeightProduct wide = products_.with(gemm::Form::kTransposed, packed_[0]);
    if (!drops()) return multiply(grad, product, narrow_grad(grad), wide);
    Tensor term = products_.multiply(narrow_grad(grad), wide);
    apply_dropout(term, term);
    product.epilogue.addends[0] = data_of(term);
    return products_.multiply(grad, product);
  }

  // `grads` has those of A and of B for each part. They are empty where they are not wanted.
  void find_gradients(const Tensor& rows, const Tensor& grad, const Tensors* grads) {
    const Tensor inputs = dropped(rows);
    const auto find = [&](const Tensor& a, const void* b, int i) {
      Tensor stack = allocate(stacks_[i].shape(), like_.dtype(), like_.place());
      products_.weight_grad(a, b, {&stack, 1});
      return stack;
    };
    Tensor a_grad, narrow;
    for (int part = 0; part < n_part(); ++part, grads += 2) {
      const AdapterPair<Tensor>& pair = given_.pairs[part];
      if (is_wanted(grads[0])) {
        if (!a_grad.defined()) a_grad = find(inputs, data_of(narrow_grad(grad)), 0);
        unpack(device_, place(like(pair.a, grads[0]), a_grad, part, false));
      }
      if (is_wanted(grads[1])) {
        if (!narrow.defined())
          narrow = products_.multiply(inputs, products_.with(gemm::Form::kPlain, packed_[0]));
        const char* own = static_cast<const char*>(data_of(grad)) + part * bytes_of(grad) / 2;
        unpack(device_, place(like(pair.b, grads[1]), find(narrow, own, 1), part, true));
      }
    }
  }

 private:
  static constexpr int kRankMultiple = 8;  // So that rows start at multiples of 16 bytes.

  int n_part() const { return given_.pairs.size; }

  static Weight<Tensor> like(const Weight<Tensor>& matrices, const Tensors& grads) {
    Weight<Tensor> weight(kExperts, "a gradient", grads);
    weight.shape = matrices.shape;
    return weight;
  }

  Placement place(const Weight<Tensor>& own, const Tensor& stack, int part, bool is_b) {
    Placement work{products_.float32_arrays(own), groups_.n_expert};
    work.height = own.shape[0], work.width = own.shape[1];
    work.stack = kExperts.floats({"x", stack});
    work.stack_height = stack.shape()[1], work.stack_width = stack.shape()[2];
    (is_b ? work.top : work.left) = part > 0 && given_.pairs[0] ? given_.pairs[0].rank() : 0;
    work.scale = is_b ? given_.scales[part] : 1;
    work.interleaves = is_b && given_.interleaves;
    return work;
  }

  // The gradient of `rows A`.
  const Tensor& narrow_grad(const Tensor& grad) {
    if (!narrow_grad_.defined()) {
      narrow_grad_ =
          products_.multiply(grad, products_.with(gemm::Form::kTransposed, packed_[1], packed_[2]));
    }
    return narrow_grad_;
  }

  // The product, plus `narrow` times the `b` of `wide`. Unless one kernel does both, the second
  // product adds the first one's result and runs its epilogue.
  Tensor multiply(const Tensor& a, WeightProduct product, const Tensor& narrow,
                  WeightProduct wide) {
    if (products_.can_add_low_rank(a, product)) {
      product.low_rank = {
          wide.k, data_of(narrow), {wide.b[0].elements().base, wide.b[1].elements().base}};
      return products_.multiply(a, product);
    }
    wide.top_k = product.top_k, wide.n_token = product.n_token;
    wide.epilogue = std::exchange(product.epilogue, {{}, product.n});
    Tensor results[2];
    for (int part = 0; part < wide.n_part; ++part) {
      if (wide.n_part > 1) {
        product.n_part = 1, product.b[0] = product.b[part],
        product.weights[0] = product.weights[part];
      }
      results[part] = products_.multiply(a, product);
      wide.epilogue.addends[part] = data_of(results[part]);
    }
    return products_.multiply(narrow, wide);
  }

  Tensor dropped(const Tensor& rows) const {
    if (!drops()) return rows;
    Tensor kept = allocate(rows.shape(), rows.dtype(), rows.place());
    apply_dropout(rows, kept);
    return kept;
  }

  void apply_dropout(const Tensor& from, Tensor& to) const {
    if (from.numel() == 0) return;
    const uint32_t threshold = min<int64_t>(std::lround(given_.dropout.share * 0x1p16f), 0xffff);
    drop(device_, {kExperts.float_type({"x", from}), from.data(), to.data(), from.numel(),
                   given_.dropout.seed, given_.dropout.stream, threshold});
  }

  Device device_;
  Products<Device>& products_;
  const Tensor& like_;
  const gemm::Groups groups_;
  const Options given_;
  Tensor stacks_[3], narrow_grad_;  // A, and each part's B.
  Weight<Tensor> packed_[3];
};

}  // namespace pco::moe
