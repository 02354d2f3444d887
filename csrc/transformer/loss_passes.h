// One pass of linear_cross_entropy over its tokens: the losses, and any of the two gradients.
//
// A chunk of tokens has all its logits at once. They are computed for a block of the vocabulary at
// a time, which bounds the memory for a dequantized head, and keeps rows aligned for any
// vocabulary.
#pragma once

#include "binding/products.h"
#include "transformer/loss.h"

namespace pco::transformer {

inline constexpr Op kLoss("linear_cross_entropy");

// T is Tensor, or Shape for shape inference.
template <typename T>
struct LossInputs {
  // `operands` are x and a float weight, and `fixed` the labels and the fields of a quantized one.
  LossInputs(const std::vector<T>& operands, const std::vector<T>& fixed,
             const std::string& description, bool transposed)
      : transposed(transposed) {
    const bool is_float = description.empty();
    if (operands.size() != 1u + is_float || fixed.empty() || (is_float && fixed.size() != 1))
      kLoss.fail("it takes x, one weight and labels");
    x = &operands[0], labels = &fixed[0];
    weight = {kLoss, "weight", Span(is_float ? operands : fixed).after(1), description};
    const Shape rows = shape_of(*x),
                own = is_float ? shape_of(operands[1]) : weight.quantized->shape;
    if (transposed && !is_float) kLoss.fail("transposed must be False for a quantized weight");
    if (weight.size() != 1 || own.size() != 2 || own[0] == 0 || own[1] == 0 ||
        max(own[0], own[1]) > gemm::kMaxSize) {
      kLoss.fail("weight must have shape ",
                 transposed ? "[hidden, vocabulary]" : "[vocabulary, hidden]",
                 ", each from 1 to 2^30, but has ", own);
    }
    n_word = own[transposed], hidden = own[!transposed];
    kLoss.check_rank("x", rows);
    if (rows.empty() || !may_equal(rows.back(), hidden) ||
        count_of(with_last(rows, 1)) > gemm::kMaxSize) {
      kLoss.fail("x must have shape [..., ", hidden, "], with at most 2^30 tokens, but has ", rows);
    }
    kLoss.check_shape("labels", shape_of(*labels), Shape(rows.begin(), rows.end() - 1));
  }

  const T *x, *labels;
  Weight<T> weight;
  bool transposed;
  int64_t n_word, hidden;
};

template <typename Device>
class LossPass {
 public:
  // It waits for the device if it validates.
  LossPass(Device device, const LossInputs<Tensor>& inputs, int64_t ignored, bool validate)
      : device_(device),
        given_(inputs),
        x_(*inputs.x),
        type_(kLoss.up_to_float32({"x", x_})),
        scratch_(x_.place()),
        losses_(allocate(inputs.labels->shape(), DataType::FLOAT32, x_.place())),
        select_{kLoss.integers({"labels", *inputs.labels}), losses_.numel(), inputs.n_word, ignored,
                chunk_rows()} {
    kLoss.check_placement({{"x", x_}, {"weight", inputs.weight.tensors[0]}});
    select_.tokens = static_cast<int*>(scratch_.take(select_.n_token * sizeof(int)));
    select_.counts =
        static_cast<int64_t*>(scratch_.take((1 + select_.n_chunk()) * sizeof(int64_t)));
    select_.losses = static_cast<float*>(data_of(losses_));
    const int64_t bad = kLoss.find_invalid(device, validate, x_.place(), [&](FirstInvalid invalid) {
      select_.invalid = invalid;
      select_tokens(device, select_);
    });
    if (bad >= 0) {
      kLoss.fail("labels must be from 0 to ", inputs.n_word - 1, " or the ignore_index ", ignored,
                 ", but element ", bad, " is ", fetch(device, select_.labels, bad));
    }
    knows_count_ = validate || !kIsGpu;
    n_row_ = knows_count_ ? fetch(device, count()) : select_.n_token;
  }

  // The number of labels that count, on the device.
  const int64_t* count() const { return select_.counts; }

  // Returns each token's loss. It fills each gradient that is not empty.
  Tensor run(const Factors& factors, Tensor& x_grad, Tensor& weight_grad) {
    fill_zero(device_, data_of(x_grad), bytes_of(x_grad));
    if (n_row_ == 0)
      return fill_zero(device_, data_of(weight_grad), bytes_of(weight_grad)), losses_;
    const int64_t most = min<int64_t>(select_.chunk_rows, n_row_), size = size_of(type_);
    const int64_t row_bytes = given_.hidden * size;
    Buffers own{scratch_.take(most * row_bytes),
                static_cast<char*>(scratch_.take(most * given_.n_word * size))};
    own.rows_grad = x_grad.numel() > 0 ? scratch_.take(most * row_bytes) : nullptr;
    own.weight_grad = static_cast<char*>(data_of(weight_grad));
    own.weight_low_bits = low_bits(n_row_ > most ? weight_grad.numel() : 0, scratch_);
    for (int64_t first = 0, i = 1; first < n_row_; first += most, ++i) {
      const Chunk chunk{select_.tokens + first, select_.counts + i,
                        static_cast<int>(min(most, n_row_ - first))};
      move_rows(chunk, x_, own.rows, true);
      run_chunk(chunk, own, factors, first == 0);
      if (own.rows_grad) move_rows(chunk, x_grad, own.rows_grad, false);
    }
    return losses_;
  }

 private:
  static constexpr bool kIsGpu = std::is_same_v<Device, Gpu>;
  // On an H100, 2,048 tokens at a time keep the tensor cores busy. This holds them for a vocabulary
  // of 152,000 in 16 bits.
  static constexpr int64_t kChunkBytes = kIsGpu ? 640'000'000 : 320'000'000;
  static constexpr int64_t kRowMultiple = kIsGpu ? 256 : 64, kMaxRows = 8192;
  // Of a block of the head that is dequantized or widened.
  static constexpr int64_t kBlockBytes = kIsGpu ? 640'000'000 : 32'000'000;
  static constexpr int64_t kWordMultiple = 64;

  struct Buffers {
    void* rows;
    char* logits;
    void* rows_grad;
    char* weight_grad;
    int16_t* weight_low_bits;
  };

  // The bytes of an element of the products' results.
  int64_t sum_size() const { return kIsGpu ? size_of(type_) : sizeof(float); }

  int chunk_rows() const {
    const int64_t fitting = kChunkBytes / (given_.n_word * sum_size());
    return clamp<int64_t>(fitting < kRowMultiple ? fitting : fitting - fitting % kRowMultiple, 1,
                          kMaxRows);
  }

  // The columns of a transposed weight cannot be cut.
  int block_words() const {
    if (given_.transposed || given_.n_word < kWordMultiple) return given_.n_word;
    const bool is_copied = !kIsGpu || given_.weight.quantized;
    const int64_t most =
        is_copied ? min(given_.n_word, kBlockBytes / (given_.hidden * sum_size())) : given_.n_word;
    return max(most - most % kWordMultiple, kWordMultiple);
  }

  // For a sum of this many elements: see gemm/epilogue/accumulate.h.
  int16_t* low_bits(int64_t count, Scratch& scratch) const {
    const int64_t bytes = size_of(type_) == 2 ? count * sizeof(int16_t) : 0;
    void* const bits = scratch.take(bytes);
    fill_zero(device_, bits, bytes);
    return static_cast<int16_t*>(bits);
  }

  void move_rows(const Chunk& chunk, const Tensor& all, void* own, bool gathers) const {
    const int64_t bytes = given_.hidden * size_of(type_);
    void* const data = const_cast<void*>(all.data());
    const auto move = [&](auto unit) {
      using Unit = decltype(unit);
      const int64_t width = bytes / sizeof(Unit);
      for_each(device_, chunk.n_row * width,
               MoveRows<Unit>{chunk, static_cast<Unit*>(data), static_cast<Unit*>(own),
                              Divisor(width), gathers});
    };
    (bytes | reinterpret_cast<uintptr_t>(data)) % sizeof(Bytes16) ? move(uint16_t{})
                                                                  : move(Bytes16{});
  }

  // These words of the head, in floats.
  const Tensor& block(int first, int count) {
    if (std::exchange(block_start_, first) == first) return block_;
    block_ = Tensor();  // Before the next one takes its memory.
    if (const auto& q = given_.weight.quantized) {
      block_ = allocate({count, given_.hidden}, x_.dtype(), x_.place());
      dequantize(device_, q->rows(first, count, type_, block_.data()));
    } else {
      const Tensor& all = given_.weight.tensors[0];
      block_ = count == given_.n_word ? all : all.slice(first, first + count);
    }
    return block_;
  }

  void run_chunk(const Chunk& chunk, const Buffers& own, const Factors& factors, bool is_first) {
    using gemm::Arrays;
    using gemm::Form;
    const int64_t hidden = given_.hidden, size = size_of(type_);
    const int n_word = given_.n_word, step = block_words();
    const auto logits_from = [&](int64_t first) { return own.logits + first * chunk.n_row * size; };
    // Each has its own plan, and so does not read a block before it is written.
    const auto products_for_block = [&] {
      const Integers counts{knows_count_ ? nullptr : chunk.count, true};
      return Products<Device>(kLoss, device_, {"x", x_},
                              {counts, 1, chunk.n_row, gemm::kNoCapacity});
    };
    const auto multiply = [&](Products<Device>& products, int first, bool gives_logits,
                              const void* a, void* out, int16_t* low_bits) {
      Weight<Tensor> weight(kLoss, "weight", {&block(first, min(step, n_word - first)), 1});
      weight.shape = block_.shape();
      WeightProduct product = products.with(
          gives_logits == given_.transposed ? Form::kPlain : Form::kTransposed, weight);
      product.a.fields[0] = Arrays::at(a), product.epilogue.out = Arrays::at(out);
      product.epilogue.accumulates = !gives_logits && first > 0,
      product.epilogue.low_bits = low_bits;
      products.run(product);
    };

    for (int first = 0; first < n_word; first += step) {
      Products<Device> products = products_for_block();
      multiply(products, first, true, own.rows, logits_from(first), nullptr);
    }
    const bool differentiates = own.rows_grad || own.weight_grad;
    cross_entropy(device_, {chunk, type_, own.logits, n_word, step, select_.labels, select_.losses,
                            differentiates, factors});

    Scratch scratch(x_.place());
    int16_t* const rows_low_bits =
        low_bits(own.rows_grad && step < n_word ? chunk.n_row * hidden : 0, scratch);
    for (int first = 0; first < n_word && differentiates; first += step) {
      Products<Device> products = products_for_block();
      const void* const grad = logits_from(first);
      if (own.rows_grad) multiply(products, first, false, grad, own.rows_grad, rows_low_bits);
      if (!own.weight_grad) continue;
      const int64_t count = min(step, n_word - first);
      WeightProduct product = given_.transposed
                                  ? products.transposed_times(own.rows, hidden, grad, count)
                                  : products.transposed_times(grad, count, own.rows, hidden);
      product.epilogue.out = Arrays::at(own.weight_grad + first * hidden * size);
      product.epilogue.accumulates = !is_first;
      if (own.weight_low_bits) product.epilogue.low_bits = own.weight_low_bits + first * hidden;
      products.run(product);
    }
  }

  Device device_;
  const LossInputs<Tensor>& given_;
  const Tensor& x_;
  const FloatType type_;
  Scratch scratch_;
  Tensor losses_;
  SelectTokens select_;
  bool knows_count_;  // If not, each chunk's products read their number of rows on the device.
  int64_t n_row_;     // Of all chunks.
  Tensor block_;
  int block_start_ = -1;
};

}  // namespace pco::transformer
