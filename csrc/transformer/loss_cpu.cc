#include "transformer/loss.h"

#include <cfloat>

#include "core/exp.h"
#include "cpu/for_each.h"

namespace pco::transformer {
namespace {

// Partial results: a fixed number, so that a loop vectorizes to the same bits anywhere.
constexpr int kLanes = 16;

template <typename T, typename Step>
__attribute__((always_inline)) inline void for_each_logit(const CrossEntropy& work, int64_t row,
                                                          Step step) {
  for (int first = 0; first < work.n_word; first += work.block_words) {
    T* const logits = work.row_from<T>(first, row);
    const int size = work.words_from(first), whole = size - size % kLanes;
    for (int i = 0; i < whole; i += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) step(logits[i + lane], lane);
    }
    for (int i = whole; i < size; ++i) step(logits[i], 0);
  }
}

template <typename T>
PCO_CPU_CLONES void cross_entropy_row(const CrossEntropy& work, int64_t row) {
  float largests[kLanes], largest = -FLT_MAX;
  int flaws[kLanes] = {};  // `exp_of_negative` would hide a NaN.
  for (float& own : largests) own = largest;
  for_each_logit<T>(work, row, [&](T logit, int lane) {
    const float value = static_cast<float>(logit);
    largests[lane] = max(largests[lane], value);
    flaws[lane] |= !(value <= FLT_MAX);
  });
  for (const float own : largests) largest = max(largest, own);
  const auto term = [=](T logit) { return exp_of_negative(static_cast<float>(logit) - largest); };
  double sums[kLanes] = {}, sum = 0;
  for_each_logit<T>(work, row, [&](T logit, int lane) { sums[lane] += term(logit); });
  for (int lane = 0; lane < kLanes; ++lane) sum += flaws[lane] ? NAN : sums[lane];

  const int token = work.chunk.tokens[row];
  T& at_label = work.logit<T>(row, work.labels[token]);
  work.losses[token] = std::log(sum) + (largest - static_cast<float>(at_label));
  if (!work.differentiates) return;
  const float factor = work.factors[token], share = factor / sum;
  const T of_label(factor * static_cast<float>(term(at_label) / sum - 1));
  for_each_logit<T>(work, row, [&](T& logit, int) { logit = static_cast<T>(term(logit) * share); });
  at_label = of_label;
}

template <typename T>
PCO_CPU_CLONES void scale_row(const T* from, int64_t width, float factor, T* to) {
  for (int64_t i = 0; i < width; ++i) to[i] = static_cast<T>(static_cast<float>(from[i]) * factor);
}

}  // namespace

void select_tokens(Cpu, const SelectTokens& work) {
  int64_t total = 0;
  for (int64_t token = 0; token < work.n_token; ++token) {
    if (work.counts_token(token)) work.tokens[total++] = token;
  }
  work.counts[0] = total;
  for (int64_t chunk = 0; chunk < work.n_chunk(); ++chunk) work.write_count(chunk, total);
}

void cross_entropy(Cpu, const CrossEntropy& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    cpu::parallel_for(*work.chunk.count, work.n_word * sizeof(float),
                      [&](int64_t first, int64_t end) {
                        for (int64_t row = first; row < end; ++row)
                          cross_entropy_row<decltype(element)>(work, row);
                      });
  });
}

void sum_losses(Cpu, const SumLosses& work) {
  double sum = 0;
  for (int64_t token = 0; token < work.n_token; ++token) sum += work.losses[token];
  work.write(sum);
}

void scale_rows(Cpu, const ScaleRows& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    cpu::parallel_for(work.n_row, 2 * work.width * sizeof(T), [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        scale_row(static_cast<const T*>(work.from) + row * work.width, work.width,
                  work.factors[row], static_cast<T*>(work.to) + row * work.width);
      }
    });
  });
}

}  // namespace pco::transformer

template void pco::for_each(Cpu, int64_t, const transformer::MoveRows<uint16_t>&);
template void pco::for_each(Cpu, int64_t, const transformer::MoveRows<Bytes16>&);
