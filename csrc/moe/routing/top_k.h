// Each token's k best experts, with their scores and weights, and the gradient of the weights.
#pragma once

#include "moe/routing/scores.h"

namespace pco::moe {

// A lane of a warp holds each choice.
constexpr int kMaxChoices = 32;
// A lane of a warp holds each group's score.
constexpr int kMaxGroups = 32;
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
  float scale = 1;
  const uint8_t* mask = nullptr;  // [n_token], 0 for padding.

  PCO_HOST_DEVICE bool is_padding(int64_t token) const { return mask && !mask[token]; }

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

  template <typename T>
  PCO_HOST_DEVICE T score_of_term(T term, T best, T all_terms) const {
    return softmax ? term / all_terms : rescales(best) ? term * sigmoid(best) : term;
  }
};

template <typename T>
PCO_HOST_DEVICE T score_of_logit(bool softmax, T finite_logit, T best, T all_terms) {
  return softmax ? exp_of_negative(finite_logit - best) / all_terms : sigmoid(finite_logit);
}

// With a bias or a limit on the groups, experts are compared by score plus bias, and not by logit.
struct Selection {
  const float* bias = nullptr;  // [n_expert]
  int n_group = 1;              // A group is a range of `group_size` experts.
  int n_kept_group = 1;
  int group_size = 0;
  bool sums_top_two = false;  // If false, a group's score is that of its best expert.

  PCO_HOST_DEVICE bool limits_groups() const { return n_kept_group < n_group; }
  PCO_HOST_DEVICE bool is_by_score() const { return bias || limits_groups(); }

  // From the keys of a group's two best experts.
  template <typename T>
  PCO_HOST_DEVICE OrderKey<T> group_key(OrderKey<T> first, OrderKey<T> second) const {
    if (!sums_top_two) return first;
    return order_key(make_finite(from_order_key<T>(first) + from_order_key<T>(second)));
  }
};

struct TopK : Gate {
  Selection selection;
  int64_t* experts;      // Each [n_token, k], best first.
  void* weights;         // Before scaling.
  void* scaled_weights;  // May be null.
  void* scores;          // The weights before normalizing. May be null.

  template <typename T>
  PCO_HOST_DEVICE void write(int64_t choice, int expert, T score, T term, T chosen_terms) const {
    const T weight = !normalize ? score : chosen_terms > 0 ? term / chosen_terms : 0;
    experts[choice] = expert;
    static_cast<T*>(weights)[choice] = weight;
    if (scaled_weights) static_cast<T*>(scaled_weights)[choice] = weight * scale;
    if (scores) static_cast<T*>(scores)[choice] = score;
  }

  template <typename T>
  PCO_HOST_DEVICE void write_padding(int64_t choice) const {
    write<T>(choice, -1, 0, 0, 0);
  }
};

void top_k(Cpu, const TopK&);
void top_k(Gpu, const TopK&);

// The weights that `top_k` would give these experts, had it chosen them. It ignores the selection.
struct Replay : TopK {
  Integers given;        // [n_token, k]. With -1, a token has one choice fewer.
  FirstInvalid invalid;  // Gets each other choice that is out of range, or repeats an expert.

  // The expert of a choice, or -1.
  PCO_HOST_DEVICE int expert(int64_t token, int j) const {
    if (is_padding(token)) return -1;
    const int64_t id = given[token * k + j];
    bool is_valid = id >= 0 && id < n_expert;
    for (int i = 0; i < j; ++i) is_valid &= given[token * k + i] != id;
    if (!is_valid && id != -1) invalid.report(token * k + j);
    return is_valid ? id : -1;
  }

  // Whether the scores need the sum over all experts. Normalizing cancels it.
  PCO_HOST_DEVICE bool needs_all() const { return softmax && (!normalize || scores); }
};

void replay(Cpu, const Replay&);
void replay(Gpu, const Replay&);

struct TopKGrad : Gate {
  const int64_t* experts;  // As `top_k` wrote them. They also tell which tokens are padding.
  const void* weights;
  const int64_t* rows;  // Negative for a choice that was dropped afterwards. May be null.
  const void* weights_grad;
  Floats logits_grad;
};

void top_k_grad(Cpu, const TopKGrad&);
void top_k_grad(Gpu, const TopKGrad&);

// One token's gradient. Write `of_unchosen` for each expert if it `reaches_all`, and 0 otherwise.
// After that, call `write_chosen` for each choice. A logit that is not finite gets none.
template <typename T>
class TokenGrad {
 public:
  PCO_HOST_DEVICE TokenGrad(const TopKGrad& work, int64_t token)
      : work_(work),
        token_(token),
        experts_(work.experts + token * work.k),
        weights_(static_cast<const T*>(work.weights) + token * work.k) {
    // Softmax and normalizing divide by a sum, which makes each weight depend on the other logits.
    if (!work.softmax && !work.normalize) return;
    for (int j = 0; j < work.k; ++j) shared_ += grad(j) * weights_[j];
    // Normalizing cancels softmax's sum over the experts that were not chosen.
    if (work.normalize) return;
    int heaviest = 0;
    for (int j = 1; j < work.k; ++j) heaviest = weights_[j] > weights_[heaviest] ? j : heaviest;
    reaches_all_ = experts_[heaviest] >= 0;
    known_score_ = weights_[heaviest];
    known_logit_ = make_finite(work.logit<T>(token, chosen(heaviest)));
  }

  PCO_HOST_DEVICE bool reaches_all() const { return reaches_all_; }

  // Any expert's softmax score follows from a chosen one's and the gap between their logits. Only a
  // bias or a lost group leaves out an expert with a higher logit.
  PCO_HOST_DEVICE T of_unchosen(T logit) const {
    const T gap = make_finite(logit) - known_logit_;
    const T ratio = exp_of_negative(gap > 0 ? -gap : gap);
    T grad = -shared_ * known_score_ * ratio;
    if (gap > 0) grad = ratio > 0 ? -shared_ * (known_score_ / ratio) : 0;
    return if_finite(logit, grad);
  }

  PCO_HOST_DEVICE void write_chosen(int j) const {
    if (experts_[j] < 0) return;
    const T logit = work_.logit<T>(token_, chosen(j));
    const T slope = work_.softmax ? T{1} : sigmoid(-make_finite(logit));
    const T own = weights_[j] * (grad(j) - shared_) * slope;
    work_.logits_grad.set(token_ * work_.n_expert + chosen(j), if_finite(logit, own));
  }

 private:
  // The gradient of a weight before it was scaled or dropped.
  PCO_HOST_DEVICE T grad(int j) const {
    const int64_t choice = token_ * work_.k + j;
    const T scaled = static_cast<const T*>(work_.weights_grad)[choice] * work_.scale;
    return work_.rows && work_.rows[choice] < 0 ? 0 : scaled;
  }

  PCO_HOST_DEVICE int chosen(int j) const {
    return clamp<int64_t>(experts_[j], 0, work_.n_expert - 1);
  }

  PCO_HOST_DEVICE static T if_finite(T logit, T grad) {
    return make_finite(logit) == logit ? grad : 0;
  }

  const TopKGrad& work_;
  int64_t token_;
  const int64_t* experts_;
  const T* weights_;
  bool reaches_all_ = false;
  T shared_ = 0, known_score_ = 0, known_logit_ = 0;
};

// Calls `function` with a value of the type that a gate computes in.
template <typename Function>
void visit_precision(const Gate& gate, Function function) {
  gate.logits.type == FloatType::kFloat64 ? function(double{}) : function(float{});
}

}  // namespace pco::moe
