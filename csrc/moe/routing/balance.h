// Two ways to balance the experts' load: the gate's losses, and a step of the selection bias.
//
// The balancing loss is k * n_expert * sum_t sum_e load[e] * p[t, e] / n^2, where n is the sum of
// the load, and p[t] are a token's scores, scaled to sum to 1. The z-loss is
// k * sum_t logsumexp(logits[t])^2 / n. So both are sums of one number for each token.
#pragma once

#include "moe/routing/top_k.h"

namespace pco::moe {

// What the losses need of a token's row.
template <typename T>
struct RowSums {
  T best;
  T terms;   // The sum of `Gate::term`.
  T loaded;  // The same, with each term times its expert's load. NaN if a logit is.
  T exps;    // The sum of e^(logit - best). It is only there if the z-loss has a weight.

  PCO_HOST_DEVICE T mean_load() const { return loaded / terms; }
  PCO_HOST_DEVICE T log_sum_exp() const { return best + std::log(exps); }
};

// A number for each of the two losses.
template <typename T>
struct Losses {
  T balance, z;
};

// `normalize` is set, so that `term` holds however low a token's logits are.
struct GateLoss : Gate {
  const int64_t* load;  // [n_expert]. Negative numbers count as 0.
  Losses<float> weights;

  // NaN counts as the lower bound. No difference of two such logits overflows.
  template <typename T>
  PCO_HOST_DEVICE static T bounded(T logit) {
    constexpr T kLargest = 1e30;
    return logit > -kLargest ? min(logit, kLargest) : -kLargest;
  }

  // Added to a sum, this passes on the NaN that `bounded` hides.
  template <typename T>
  PCO_HOST_DEVICE static T nan_or_zero(T logit) {
    return logit == logit ? 0 : logit;
  }

  PCO_HOST_DEVICE int64_t load_of(int expert) const { return max<int64_t>(load[expert], 0); }
  PCO_HOST_DEVICE bool has_z() const { return weights.z != 0; }

  // What each loss's sum over the tokens is multiplied by.
  template <typename T>
  PCO_HOST_DEVICE Losses<T> factors(T total_load) const {
    const T n = max<T>(total_load, 1);
    return {k * n_expert / n / n * weights.balance, k / n * weights.z};
  }

  template <typename T>
  PCO_HOST_DEVICE Losses<T> of_token(const RowSums<T>& row) const {
    const T log_sum = has_z() ? row.log_sum_exp() : 0;
    return {row.mean_load(), log_sum * log_sum};
  }

  // `loss` has the type of a gate's weights.
  PCO_HOST_DEVICE void write(Losses<double> sums, double total_load, Floats loss) const {
    const Losses<double> factor = factors(total_load);
    loss.set(0, factor.balance * sums.balance + factor.z * sums.z);
  }
};

// The sums of so many tokens go to scratch memory, and are added up from there in a fixed order.
constexpr int kLossTokens = 32;

inline int64_t n_partial_sum(const GateLoss& work) { return ceil_div(work.n_token, kLossTokens); }

// There may be no tokens. `partial` has `n_partial_sum` elements.
void gate_loss(Cpu, const GateLoss&, Losses<double>* partial, Floats loss);
void gate_loss(Gpu, const GateLoss&, Losses<double>* partial, Floats loss);

void gate_loss_grad(Cpu, const GateLoss&, Floats loss_grad, void* logits_grad);
void gate_loss_grad(Gpu, const GateLoss&, Floats loss_grad, void* logits_grad);

// The gradient of one token's logits. A logit past the bounds gets none.
template <typename T>
struct RowGrad {
  T best, mean_load, per_term, per_exp;

  PCO_HOST_DEVICE RowGrad(const GateLoss& work, const RowSums<T>& row, T total_load, T loss_grad)
      : best(row.best), mean_load(row.mean_load()) {
    const Losses<T> factor = work.factors(total_load);
    per_term = loss_grad * factor.balance / row.terms;
    per_exp = work.has_z() ? loss_grad * factor.z * 2 * row.log_sum_exp() / row.exps : 0;
  }

  // `term_slope` is the derivative of the logit's term, and `exp` is e^(logit - best).
  PCO_HOST_DEVICE T operator()(T logit, T load, T term_slope, T exp) const {
    const T grad = per_term * term_slope * (load - mean_load) + per_exp * exp;
    return GateLoss::bounded(logit) == logit ? grad : GateLoss::nan_or_zero(logit);
  }
};

// Moves each expert's bias by `rate`: up if its load is below the mean, and down if it is above.
struct BiasStep {
  const float* bias;
  const int64_t* load;
  int n_expert;  // Not 0.
  float rate;
  float* updated;

  // The comparison is exact. Loads of 2^52 and more, which no batch has, wrap around.
  PCO_HOST_DEVICE void write(int expert, uint64_t total_load) const {
    const int64_t shortfall = total_load - static_cast<uint64_t>(load[expert]) * n_expert;
    updated[expert] = bias[expert] + (shortfall > 0 ? rate : shortfall < 0 ? -rate : 0);
  }
};

void step_bias(Cpu, const BiasStep&);
void step_bias(Gpu, const BiasStep&);

}  // namespace pco::moe
