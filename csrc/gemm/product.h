// A matrix product of M x K by K x N, and the epilogue that finishes its result. In a grouped
// product, each expert's rows of `a` meet that expert's own `b`. All matrices are row-major.
//
// dispatch.h chooses the kernel. Where there is none, binding/products.h calls Paddle's BLAS for
// each expert, and then `finish`.
#pragma once

#include "gemm/epilogue/activation.h"
#include "gemm/operand.h"
#include "gemm/plan.h"

namespace pco::gemm {

// The limit of M, N and K. Kernels count them in 32 bits, and round them up to whole tiles.
constexpr int64_t kMaxSize = int64_t{1} << 30;

constexpr int kMaxParts = 3;        // Of `b`.
constexpr int kJoinedColumns = 64;  // Joined parts are multiples of this wide, so no tile has two.

// How float operands are stored. A quantized `b` is stored transposed: [N, K] for kPlain.
enum class Form {
  kPlain,       // a [M, K] times b [K, N].
  kTransposed,  // a [M, K] times the transpose of b [N, K].
  kWeightGrad,  // The transpose of a [K, M] times b [K, N]. Here the groups divide K.
  kLinear,      // The operands of kTransposed, and all else as in kPlain. It needs a GPU kernel.
};

// What happens to the result on its way to `out`, which is [M, n_out]. For kWeightGrad each expert
// has its own `out`.
//
//   not gated           `out` gets the result plus any bias.
//   gated, kPlain       The result plus any bias is the gate and up projections. `out` gets their
//                       activation.
//   gated, kTransposed  The result is the activation's gradient, before the routing weight. `out`
//                       gets the weighted activation, and `projections_grad` and `dots` are
//                       written.
struct Epilogue {
  Arrays out;
  int n_out;
  Arrays bias[kMaxParts];  // For each part.

  bool gated = false;
  Activation activation;
  Order order;
  // Before the activation: [M, 2 * n_out], or [2, M, n_out] for Order::kSeparate. The forward pass
  // writes them unless this is null.
  void* projections = nullptr;
  void* projections_grad;
  const void* row_weights;  // [M] of Accumulator<T>. A row whose weight is 0 gets no gradient.
  void* dots;  // [M, n_dot] of Accumulator<T>. A row's sum is its routing weight's gradient.
  int n_dot;

  // Whether the next product takes FP8 activations. A kernel that has them itself then gives a
  // gated `out` their codes, and `out_scales` their scales: see fp8/round.h.
  bool may_be_fp8 = false;
  float* out_scales = nullptr;

  // Of the projections: the length of a row, and the distance from its gate to its up columns.
  int pitch;
  int64_t up_offset;

  // If not null, [M, N] that are added to the result first: one for each part of kPlain, or else
  // one.
  const void* addends[2] = {};
  // Whether the result is added to `out`. That needs one group, and no gate or bias. A 16-bit `out`
  // comes with `low_bits`: see accumulate.h.
  bool accumulates = false;
  int16_t* low_bits = nullptr;

  Epilogue without_biases() const {
    Epilogue own = *this;
    for (Arrays& part : own.bias) part = {};
    return own;
  }
};

// A second product with a short K, whose sums join those of the first. Its `b` is stacked, and has
// the same form. kTransposed has only one part of it.
struct LowRank {
  int k = 0;  // A multiple of 8, or 0 for none.
  const void *a, *b[2];
};

struct Product {
  FloatType type;  // Of the result and the biases.
  Form form;
  int m, n, k;
  int lda;       // The length of a row of `a`. It is K, or for kWeightGrad at least M.
  int n_expert;  // 0 for a product without groups.
  Operand a, b[kMaxParts];
  // With two parts, each has N columns, and they share a scheme. kPlain takes the gate from b[0]
  // and up from b[1]. For kTransposed, `a` is [2, M, K], and the parts' products are summed.
  // Three parts are joined: their results lie side by side. That needs a GPU kernel, and no groups.
  int n_part = 1;
  int widths[kMaxParts];  // Of joined parts. Their sum is N.
  // For kPlain, if not null: `a` has a row for each token, and row r of the product reads token
  // `sources[r] / top_k`. If there is no such token, the result's row r may hold anything.
  const int64_t* sources = nullptr;
  int top_k;  // With `n_token`, it is also set without `sources` if the rows are tokens' choices.
  int64_t n_token;
  Epilogue epilogue;
  // Whether another product has been launched since the plan and `b` were written. Then both may be
  // read while that one still runs.
  bool follows_product = false;
  LowRank low_rank;

  PCO_HOST_DEVICE bool activates() const { return form != Form::kTransposed && epilogue.gated; }
  PCO_HOST_DEVICE bool is_joined() const { return n_part == kMaxParts; }
  PCO_HOST_DEVICE int width_of(int part) const { return is_joined() ? widths[part] : n; }

  Arrays low_rank_b(int part) const {
    return {Arrays::at(low_rank.b[part]).base, int64_t{size_of(type)} * low_rank.k * n, nullptr,
            n_expert - 1};
  }

  template <typename T>
  PCO_HOST_DEVICE const T* a_data() const {
    return reinterpret_cast<const T*>(a.elements().base);
  }

  // Of a float `b`. On the CPU it may have 16 bits beside a float32 `a`.
  FloatType b_type() const { return static_cast<FloatType>(b[0].element); }

  PCO_HOST_DEVICE int token_of(int row) const {
    const uint64_t source = sources[row];
    return source < static_cast<uint64_t>(n_token * top_k) ? static_cast<int>(source) / top_k : -1;
  }

  void make_gated(Activation activation, Order order) {
    Epilogue& own = epilogue;
    own.gated = true, own.activation = activation, own.order = order;
    own.n_out = activates() && order != Order::kSeparate ? n / 2 : n;
    own.pitch = order == Order::kSeparate ? own.n_out : 2 * own.n_out;
    own.up_offset = order == Order::kSeparate ? int64_t{m} * own.n_out
                    : order == Order::kHalves ? own.n_out
                                              : 1;
  }
};

// Runs the epilogue on some rows of an expert's result, which has one part or two. Its elements
// are Accumulator<T> on the CPU, and T on the GPU.
struct Finish {
  Product product;
  int expert;
  Rows rows;
  const void* results[2];  // The CPU adds the addends into them.
};

void finish(Cpu, const Finish&);
void finish(Gpu, const Finish&);

// Between bfloat16 and float32, for a BLAS that takes only the second.
void convert(Gpu, Floats from, Floats to, int64_t count);

// For `Epilogue::n_dot`.
constexpr int kDotColumns = 64;  // The narrowest tile. A wider one fills its other dots with zeros.
inline int dots_for(Cpu, int n_out) { return n_out > 0; }
inline int dots_for(Gpu, int n_out) { return ceil_div(n_out, kDotColumns); }

}  // namespace pco::gemm
