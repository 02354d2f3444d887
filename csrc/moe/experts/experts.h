// The small steps of fused_experts' backward pass, for `for_each`. The large ones are the products
// of gemm/product.h and the copies of permute.h.
#pragma once

#include "core/for_each.h"
#include "moe/permute/permute.h"

namespace pco::moe {

// A bias's gradient is a product with a column of factors. The column is padded to this width, so
// that the rows are aligned.
constexpr int kFactorColumns = 8;

// For each row: its routing weight, or 0 if no choice uses it.
struct RowWeights {
  Permute routing;
  Floats weights;        // [n_row]
  Floats ones, factors;  // [n_row, kFactorColumns] of 1, and of the weight. Each may have no data.

  PCO_HOST_DEVICE void operator()(int64_t row) const {
    const double weight = routing.is_used(row) ? routing.weight<double>(routing.sources[row]) : 0;
    weights.set(row, weight);
    for (int64_t i = row * kFactorColumns; i < (row + 1) * kFactorColumns; ++i) {
      if (ones.data) ones.set(i, 1.0f);
      if (factors.data) factors.set(i, weight);
    }
  }
};

// For each choice: its weight's gradient, which is the dot product of its expert's output and the
// token's gradient.
struct WeightGrads {
  Permutation routing;
  Floats dots;  // [n_row, n_dot]: the parts that come from the down projection.
  int n_dot;
  Floats bias_dots;  // [n_row]: the part that comes from its bias. It may have no data.
  Floats grads;

  PCO_HOST_DEVICE void operator()(int64_t choice) const {
    dots.type == FloatType::kFloat64 ? write<double>(choice) : write<float>(choice);
  }

  template <typename Sum>
  PCO_HOST_DEVICE void write(int64_t choice) const {
    const int64_t row = routing.row(choice);
    Sum sum = row >= 0 && bias_dots.data ? bias_dots.get<Sum>(row) : 0;
    for (int i = 0; row >= 0 && i < n_dot; ++i) sum += dots.get<Sum>(row * n_dot + i);
    grads.set(choice, sum);
  }
};

}  // namespace pco::moe
