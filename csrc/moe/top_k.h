// Each token's k best experts, with their scores and weights, and the gradient of the weights.
#pragma once

#include "moe/scores.h"

namespace pco::moe {

// A lane of a warp holds each choice.
constexpr int kMaxChoices = 32;
// A warp holds a token's logits in its registers.
constexpr int kMaxGateExperts = 2048;

// Weights, scores and their gradients are float64 for float64 logits, and otherwise float32.
struct Gate {
  Floats logits;
  int64_t n_token;  // Not 0.
  int n_expert;
  int k;
  bool softmax;  // If false, sigmoid.
  bool normalize;

  template <typename T>
  PCO_HOST_DEVICE T logit(int64_t token, int expert) const {
    return logits.get<T>(token * n_expert + expert);
  }

  // Far below 0, sigmoid(x) is e^x, and soon underflows. Normalizing cancels a common factor, so
  // such a row's terms are taken relative to its best logit, as under softmax.
  template <typename T>
  PCO_HOST_DEVICE bool rescales(T best) const {
    return !softmax && normalize && best < -40 && best > make_finite<T>(-INFINITY);
  }

  // A number that is proportional to the score, with the same factor for all of a token's experts.
  template <typename T>
  PCO_HOST_DEVICE T term(T finite_logit, T best) const {
    return softmax || rescales(best) ? exp_of_negative(finite_logit - best) : sigmoid(finite_logit);
  }
};

struct TopK : Gate {
  int64_t* experts;  // Each [n_token, k], best first.
  void* weights;
  void* scores;  // The weights before normalizing.

  template <typename T>
  PCO_HOST_DEVICE void write(int64_t choice, int expert, T best, T term, T all_terms,
                             T chosen_terms) const {
    const T score = softmax ? term / all_terms : rescales(best) ? term * sigmoid(best) : term;
    experts[choice] = expert;
    static_cast<T*>(scores)[choice] = score;
    static_cast<T*>(weights)[choice] = !normalize         ? score
                                       : chosen_terms > 0 ? term / chosen_terms
                                                          : 0;
  }
};

void top_k(Cpu, const TopK&);
void top_k(Gpu, const TopK&);

struct TopKGrad : Gate {
  const int64_t* experts;
  const void* weights;
  const void* weights_grad;
  Floats logits_grad;
};

void top_k_grad(Cpu, const TopKGrad&);
void top_k_grad(Gpu, const TopKGrad&);

// One token's gradient: call `write_base` for each expert, and after that `write_chosen` for each
// choice. A logit that is not finite gets none.
template <typename T>
class TokenGrad {
 public:
  PCO_HOST_DEVICE TokenGrad(const TopKGrad& work, int64_t token)
      : work_(work),
        token_(token),
        experts_(work.experts + token * work.k),
        weights_(static_cast<const T*>(work.weights) + token * work.k),
        grads_(static_cast<const T*>(work.weights_grad) + token * work.k) {
    // Softmax and normalizing divide by a sum, which makes each weight depend on the other logits.
    if (!work.softmax && !work.normalize) return;
    for (int j = 0; j < work.k; ++j) shared_ += grads_[j] * weights_[j];
    if (reaches_all()) best_ = make_finite(work.logit<T>(token, chosen(0)));
  }

  PCO_HOST_DEVICE void write_base(int expert) const {
    if (!reaches_all()) return work_.logits_grad.set(token_ * work_.n_expert + expert, T{0});
    const T logit = work_.logit<T>(token_, expert);
    write(expert, logit, -shared_ * weights_[0] * exp_of_negative(make_finite(logit) - best_));
  }

  PCO_HOST_DEVICE void write_chosen(int j) const {
    const T logit = work_.logit<T>(token_, chosen(j));
    const T slope = work_.softmax ? T{1} : sigmoid(-make_finite(logit));
    write(chosen(j), logit, weights_[j] * (grads_[j] - shared_) * slope);
  }

 private:
  // Normalizing cancels softmax's sum over the experts that were not chosen.
  PCO_HOST_DEVICE bool reaches_all() const { return work_.softmax && !work_.normalize; }

  PCO_HOST_DEVICE int chosen(int j) const {
    return clamp<int64_t>(experts_[j], 0, work_.n_expert - 1);
  }

  PCO_HOST_DEVICE void write(int expert, T logit, T grad) const {
    work_.logits_grad.set(token_ * work_.n_expert + expert, make_finite(logit) == logit ? grad : 0);
  }

  const TopKGrad& work_;
  int64_t token_;
  const int64_t* experts_;
  const T *weights_, *grads_;
  T shared_ = 0, best_ = 0;
};

// Calls `function` with a value of the type that a gate computes in.
template <typename Function>
void visit_precision(const Gate& gate, Function function) {
  gate.logits.type == FloatType::kFloat64 ? function(double{}) : function(float{});
}

}  // namespace pco::moe
