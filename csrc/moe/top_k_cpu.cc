#include <algorithm>

#include "cpu/threads.h"
#include "moe/top_k.h"

namespace pco::moe {
namespace {

// A logit costs about as much time as this many bytes of memory traffic.
constexpr int64_t kLogitBytes = 32;

// Every loop over the experts is free of branches, and vectorizes.
template <typename Logit>
PCO_CPU_CLONES void top_k_tokens(const TopK& work, int64_t first, int64_t end) {
  using T = Accumulator<Logit>;
  const int n = work.n_expert;
  OrderKey<T> keys[kMaxGateExperts];
  for (int64_t token = first; token < end; ++token) {
    const Logit* logits = static_cast<const Logit*>(work.logits.data) + token * n;
    for (int e = 0; e < n; ++e) keys[e] = order_key(make_finite(static_cast<T>(logits[e])));
    const auto largest_key = [&] {
      OrderKey<T> largest = 0;
      for (int e = 0; e < n; ++e) largest = max(largest, keys[e]);
      return largest;
    };
    const T best = from_order_key<T>(largest_key());
    TermSum<T> all_terms;
    if (work.softmax) {
      for (int e = 0; e < n; ++e) all_terms.add(exp_of_negative(from_order_key<T>(keys[e]) - best));
    }
    int experts[kMaxChoices];
    T terms[kMaxChoices], chosen_terms = 0;
    for (int j = 0; j < work.k; ++j) {
      const OrderKey<T> largest = largest_key();
      int expert = n;
      for (int e = 0; e < n; ++e) expert = min(expert, e | (keys[e] != largest) << 30);
      keys[experts[j] = expert] = 0;
      chosen_terms += terms[j] = work.term(from_order_key<T>(largest), best);
    }
    for (int j = 0; j < work.k; ++j) {
      work.write(token * work.k + j, experts[j], best, terms[j], all_terms.value(), chosen_terms);
    }
  }
}

}  // namespace

void top_k(Cpu, const TopK& work) {
  visit_float(work.logits.type, [&](auto logit) {
    cpu::parallel_for(work.n_token, work.n_expert * kLogitBytes, [&](int64_t first, int64_t end) {
      top_k_tokens<decltype(logit)>(work, first, end);
    });
  });
}

void top_k_grad(Cpu, const TopKGrad& work) {
  visit_precision(work, [&](auto number) {
    cpu::parallel_for(work.n_token, work.n_expert * kLogitBytes, [&](int64_t first, int64_t end) {
      for (int64_t token = first; token < end; ++token) {
        const TokenGrad<decltype(number)> grad(work, token);
        for (int expert = 0; expert < work.n_expert; ++expert) grad.write_base(expert);
        for (int j = 0; j < work.k; ++j) grad.write_chosen(j);
      }
    });
  });
}

}  // namespace pco::moe
