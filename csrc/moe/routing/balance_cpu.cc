#include <algorithm>
#include <numeric>

#include "cpu/threads.h"
#include "moe/routing/balance.h"

namespace pco::moe {
namespace {

// A logit costs about as much time as this many bytes of memory traffic.
constexpr int64_t kLogitBytes = 16;
// A row is summed in this many interleaved parts, so that it vectorizes in a fixed order.
constexpr int kLanes = 8;

double total_load(const GateLoss& work) {
  double total = 0;
  for (int e = 0; e < work.n_expert; ++e) total += work.load_of(e);
  return total;
}

// A thread's copy of one row at a time. Every loop over it is free of branches, and vectorizes.
template <typename Logit, typename T = Accumulator<Logit>>
struct Row {
  const GateLoss work;
  const int n, n_padded;  // Past `n`, the arrays hold zeros.
  T logits[kMaxGateExperts], loads[kMaxGateExperts], terms[kMaxGateExperts], exps[kMaxGateExperts];

  explicit Row(const GateLoss& work)
      : work(work), n(work.n_expert), n_padded(ceil_div(n, kLanes) * kLanes) {
    for (T* array : {logits, loads, terms, exps}) std::fill_n(array, n_padded, 0);
    for (int e = 0; e < n; ++e) loads[e] = work.load_of(e);
  }

  template <typename Value>
  PCO_HOST_DEVICE T sum(Value value) const {
    T parts[kLanes] = {};
    for (int first = 0; first < n_padded; first += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) parts[lane] += value(first + lane);
    }
    return std::accumulate(parts, parts + kLanes, T{0});
  }

  PCO_HOST_DEVICE RowSums<T> read(int64_t token) {
    const Logit* row = static_cast<const Logit*>(work.logits.data) + token * n;
    OrderKey<T> largest = 0;
    for (int e = 0; e < n; ++e) {
      logits[e] = static_cast<T>(row[e]);
      largest = max(largest, order_key(work.bounded(logits[e])));
    }
    const T best = from_order_key<T>(largest);
    const auto fill_exps = [&](T* array) __attribute__((always_inline)) {
      for (int e = 0; e < n; ++e) array[e] = exp_of_negative(work.bounded(logits[e]) - best);
    };
    if (work.softmax || work.rescales(best)) {
      fill_exps(terms);
    } else {
      for (int e = 0; e < n; ++e) terms[e] = sigmoid(work.bounded(logits[e]));
    }
    const T all_terms = sum([&](int e) { return terms[e]; });
    const T loaded = sum([&](int e) { return terms[e] * loads[e] + work.nan_or_zero(logits[e]); });
    RowSums<T> sums{best, all_terms, loaded, all_terms};
    if (!work.softmax && work.has_z()) {
      fill_exps(exps);
      sums.exps = sum([&](int e) { return exps[e]; });
    }
    return sums;
  }

  // For the row that was read last.
  PCO_HOST_DEVICE void write(const RowGrad<T> grad, Logit* out) const {
    if (work.softmax) {
      for (int e = 0; e < n; ++e) out[e] = Logit(grad(logits[e], loads[e], terms[e], terms[e]));
      return;
    }
    for (int e = 0; e < n; ++e) {
      const T term_slope = terms[e] * sigmoid(-work.bounded(logits[e]));
      out[e] = Logit(grad(logits[e], loads[e], term_slope, exps[e]));
    }
  }
};

template <typename Logit>
PCO_CPU_CLONES void sum_parts(const GateLoss& work, int64_t first, int64_t end,
                              Losses<double>* partial) {
  Row<Logit> row(work);
  std::fill(partial + first, partial + end, Losses<double>{});
  for (int64_t token = first * kLossTokens; token < min(end * kLossTokens, work.n_token); ++token) {
    if (work.is_padding(token)) continue;
    const auto own = work.of_token(row.read(token));
    partial[token / kLossTokens].balance += own.balance;
    partial[token / kLossTokens].z += own.z;
  }
}

template <typename Logit>
PCO_CPU_CLONES void write_rows(const GateLoss& work, int64_t first, int64_t end, Floats loss_grad,
                               Logit* logits_grad) {
  using T = Accumulator<Logit>;
  Row<Logit> row(work);
  const T total = total_load(work), outer = loss_grad.get<T>(0);
  for (int64_t token = first; token < end; ++token) {
    Logit* out = logits_grad + token * work.n_expert;
    if (work.is_padding(token)) {
      std::fill_n(out, work.n_expert, Logit(0.0f));
    } else {
      row.write(RowGrad<T>(work, row.read(token), total, outer), out);
    }
  }
}

}  // namespace

void gate_loss(Cpu, const GateLoss& work, Losses<double>* partial, Floats loss) {
  const int64_t n_part = n_partial_sum(work),
                part_bytes = kLossTokens * work.n_expert * kLogitBytes;
  visit_float(work.logits.type, [&](auto logit) {
    cpu::parallel_for(n_part, part_bytes, [&](int64_t first, int64_t end) {
      sum_parts<decltype(logit)>(work, first, end, partial);
    });
  });
  Losses<double> sums{};
  for (int64_t i = 0; i < n_part; ++i) sums.balance += partial[i].balance, sums.z += partial[i].z;
  work.write(sums, total_load(work), loss);
}

void gate_loss_grad(Cpu, const GateLoss& work, Floats loss_grad, void* logits_grad) {
  visit_float(work.logits.type, [&](auto logit) {
    cpu::parallel_for(work.n_token, work.n_expert * kLogitBytes, [&](int64_t first, int64_t end) {
      write_rows(work, first, end, loss_grad, static_cast<decltype(logit)*>(logits_grad));
    });
  });
}

void step_bias(Cpu, const BiasStep& work) {
  const uint64_t total = std::accumulate(work.load, work.load + work.n_expert, uint64_t{0});
  for (int expert = 0; expert < work.n_expert; ++expert) work.write(expert, total);
}

}  // namespace pco::moe
