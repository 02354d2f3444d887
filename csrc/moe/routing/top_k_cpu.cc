#include <algorithm>

#include "cpu/threads.h"
#include "moe/routing/top_k.h"

namespace pco::moe {
namespace {

// A logit costs about as much time as this many bytes of memory traffic.
constexpr int64_t kLogitBytes = 32;

template <typename Key>
PCO_HOST_DEVICE Key largest_of(const Key* keys, int n) {
  Key largest = 0;
  for (int e = 0; e < n; ++e) largest = max(largest, keys[e]);
  return largest;
}

// Turns the keys of the logits into those of score plus bias.
template <typename T>
PCO_HOST_DEVICE void key_by_score(const TopK& work, T best, T all_terms, OrderKey<T>* keys) {
  static constexpr float kNoBias[kMaxGateExperts] = {};
  const float* bias = work.selection.bias ? work.selection.bias : kNoBias;
  const int n = work.n_expert;
  const auto key_all = [&](bool softmax) __attribute__((always_inline)) {
    for (int e = 0; e < n; ++e) {
      const T score = score_of_logit(softmax, from_order_key<T>(keys[e]), best, all_terms);
      keys[e] = order_key(make_finite(score + bias[e]));
    }
  };
  work.softmax ? key_all(true) : key_all(false);  // The loop vectorizes only without the branch.
}

template <typename T>
PCO_HOST_DEVICE void mask_lost_groups(const Selection& selection, OrderKey<T>* keys) {
  const int n_group = selection.n_group, size = selection.group_size;
  OrderKey<T> group_keys[kMaxGroups];
  for (int group = 0; group < n_group; ++group) {
    const OrderKey<T>* own = keys + group * size;
    OrderKey<T> first = largest_of(own, size), below = 0, n_tied = 0;
    for (int e = 0; e < size; ++e) {
      const OrderKey<T> is_tied = own[e] == first;
      n_tied += is_tied;
      below = max(below, own[e] & (is_tied - 1));
    }
    group_keys[group] = selection.group_key<T>(first, n_tied > 1 ? first : below);
  }
  for (int group = 0; group < n_group; ++group) {
    int ahead = 0;  // A lower group also wins a tie.
    for (int other = 0; other < n_group; ++other) {
      ahead += group_keys[other] > group_keys[group] - (other < group);
    }
    const OrderKey<T> kept = -static_cast<OrderKey<T>>(ahead < selection.n_kept_group);
    for (int e = 0; e < size; ++e) keys[group * size + e] &= kept;
  }
}

// Every loop over the experts is free of branches, and vectorizes.
template <typename Logit, bool kByScore>
PCO_CPU_CLONES void top_k_tokens(const TopK& work, int64_t first, int64_t end) {
  using T = Accumulator<Logit>;
  const int n = work.n_expert, k = work.k;
  OrderKey<T> keys[kMaxGateExperts];
  for (int64_t token = first; token < end; ++token) {
    if (work.is_padding(token)) {
      for (int j = 0; j < k; ++j) work.write_padding<T>(token * k + j);
      continue;
    }
    const Logit* logits = static_cast<const Logit*>(work.logits.data) + token * n;
    for (int e = 0; e < n; ++e) keys[e] = order_key(make_finite(static_cast<T>(logits[e])));
    const T best = from_order_key<T>(largest_of(keys, n));
    TermSum<T> sum;
    if (work.softmax) {
      for (int e = 0; e < n; ++e) sum.add(exp_of_negative(from_order_key<T>(keys[e]) - best));
    }
    const T all_terms = sum.value();
    if constexpr (kByScore) {
      key_by_score(work, best, all_terms, keys);
      if (work.selection.limits_groups()) mask_lost_groups<T>(work.selection, keys);
    }

    int experts[kMaxChoices];
    T chosen[kMaxChoices], terms[kMaxChoices], chosen_terms = 0;
    for (int j = 0; j < k; ++j) {
      const OrderKey<T> largest = largest_of(keys, n);
      int expert = n;
      for (int e = 0; e < n; ++e) expert = min(expert, e | (keys[e] != largest) << 30);
      keys[experts[j] = expert] = 0;
      if constexpr (kByScore) {
        chosen[j] = make_finite(static_cast<T>(logits[expert]));
      } else {
        chosen_terms += terms[j] = work.term(from_order_key<T>(largest), best);
      }
    }
    if constexpr (kByScore) {
      const T best_chosen = *std::max_element(chosen, chosen + k);
      for (int j = 0; j < k; ++j) chosen_terms += terms[j] = work.term(chosen[j], best_chosen);
    }
    for (int j = 0; j < k; ++j) {
      const T score = kByScore ? score_of_logit(work.softmax, chosen[j], best, all_terms)
                               : work.score_of_term(terms[j], best, all_terms);
      work.write(token * k + j, experts[j], score, terms[j], chosen_terms);
    }
  }
}

template <typename Logit>
PCO_CPU_CLONES void replay_token(const Replay& work, int64_t token) {
  using T = Accumulator<Logit>;
  const Logit* logits = static_cast<const Logit*>(work.logits.data) + token * work.n_expert;
  const auto logit = [=](int expert) { return make_finite(static_cast<T>(logits[expert])); };
  const int n = work.needs_all() ? work.n_expert : 0;
  T best = make_finite<T>(-INFINITY), best_chosen = best, chosen_terms = 0;
  for (int e = 0; e < n; ++e) best = max(best, logit(e));
  TermSum<T> sum;
  for (int e = 0; e < n; ++e) sum.add(exp_of_negative(logit(e) - best));

  int experts[kMaxChoices];
  T terms[kMaxChoices];
  for (int j = 0; j < work.k; ++j) {
    experts[j] = work.expert(token, j);
    if (experts[j] >= 0) best_chosen = max(best_chosen, logit(experts[j]));
  }
  for (int j = 0; j < work.k; ++j)
    chosen_terms += terms[j] = experts[j] < 0 ? 0 : work.term(logit(experts[j]), best_chosen);
  for (int j = 0; j < work.k; ++j) {
    const bool has_score = experts[j] >= 0 && (n > 0 || !work.softmax);
    const T score =
        has_score ? score_of_logit(work.softmax, logit(experts[j]), best, sum.value()) : 0;
    work.write(token * work.k + j, experts[j], score, terms[j], chosen_terms);
  }
}

template <typename Logit>
PCO_CPU_CLONES void top_k_grad_tokens(const TopKGrad& work, int64_t first, int64_t end) {
  using T = Accumulator<Logit>;
  const int n = work.n_expert;
  for (int64_t token = first; token < end; ++token) {
    const Logit* logits = static_cast<const Logit*>(work.logits.data) + token * n;
    Logit* out = static_cast<Logit*>(work.logits_grad.data) + token * n;
    const TokenGrad<T> grad(work, token);
    if (grad.reaches_all()) {
      for (int e = 0; e < n; ++e) out[e] = Logit(grad.of_unchosen(static_cast<T>(logits[e])));
    } else {
      std::fill_n(out, n, Logit(0.0f));
    }
    for (int j = 0; j < work.k; ++j) grad.write_chosen(j);
  }
}

}  // namespace

void top_k(Cpu, const TopK& work) {
  visit_float(work.logits.type, [&](auto logit) {
    cpu::parallel_for(work.n_token, work.n_expert * kLogitBytes, [&](int64_t first, int64_t end) {
      work.selection.is_by_score() ? top_k_tokens<decltype(logit), true>(work, first, end)
                                   : top_k_tokens<decltype(logit), false>(work, first, end);
    });
  });
}

void replay(Cpu, const Replay& work) {
  visit_float(work.logits.type, [&](auto logit) {
    cpu::parallel_for(work.n_token, work.n_expert * kLogitBytes, [&](int64_t first, int64_t end) {
      for (int64_t token = first; token < end; ++token) replay_token<decltype(logit)>(work, token);
    });
  });
}

void top_k_grad(Cpu, const TopKGrad& work) {
  visit_float(work.logits.type, [&](auto logit) {
    cpu::parallel_for(work.n_token, work.n_expert * kLogitBytes, [&](int64_t first, int64_t end) {
      top_k_grad_tokens<decltype(logit)>(work, first, end);
    });
  });
}

}  // namespace pco::moe
