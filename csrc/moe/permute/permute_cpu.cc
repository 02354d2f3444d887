#include <algorithm>

#include "cpu/threads.h"
#include "moe/permute/permute.h"

namespace pco::moe {
namespace {

// Columns whose sums stay in the first-level cache.
constexpr int kColumns = 1024;
// Partial sums of a dot product: a fixed number, so that it vectorizes to the same bits anywhere.
constexpr int kLanes = 16;

template <typename T>
PCO_CPU_CLONES void unpermute_tokens(const Unpermute& work, int64_t first, int64_t end) {
  using Sum = Accumulator<T>;
  Sum sums[kColumns];
  for (int64_t token = first; token < end; ++token) {
    for (int64_t column = 0; column < work.hidden; column += kColumns) {
      const int n = std::min<int64_t>(kColumns, work.hidden - column);
      std::fill_n(sums, n, 0);
      for (int64_t choice = token * work.k; choice < (token + 1) * work.k; ++choice) {
        if (work.row(choice) < 0) continue;
        const T* from =
            static_cast<const T*>(work.by_row) + work.row(choice) * work.hidden + column;
        const Sum weight = work.weight<Sum>(choice);
        for (int i = 0; i < n; ++i) sums[i] += weight * static_cast<Sum>(from[i]);
      }
      T* to = static_cast<T*>(work.tokens) + token * work.hidden + column;
      for (int i = 0; i < n; ++i) to[i] = static_cast<T>(sums[i]);
    }
  }
}

template <typename T>
PCO_HOST_DEVICE Accumulator<T> dot(const T* a, const T* b, int64_t n) {
  using Sum = Accumulator<T>;
  Sum lanes[kLanes] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      lanes[lane] += static_cast<Sum>(a[i + lane]) * static_cast<Sum>(b[i + lane]);
    }
  }
  for (; i < n; ++i) sum += static_cast<Sum>(a[i]) * static_cast<Sum>(b[i]);
  for (const Sum lane : lanes) sum += lane;
  return sum;
}

template <typename T>
PCO_CPU_CLONES void permute_tokens(const Permute& work, int64_t first, int64_t end) {
  using Sum = Accumulator<T>;
  const int64_t hidden = work.hidden;
  for (int64_t choice = first * work.k; choice < end * work.k; ++choice) {
    const int64_t row = work.row(choice);
    if (row < 0) {
      if (work.weights.data) work.dots.set(choice, Sum{0});
      continue;
    }
    const T* from = static_cast<const T*>(work.tokens) + choice / work.k * hidden;
    T* to = static_cast<T*>(work.by_row) + row * hidden;
    if (!work.weights.data) {
      std::copy_n(from, hidden, to);
      continue;
    }
    const Sum weight = work.weight<Sum>(choice);
    for (int64_t i = 0; i < hidden; ++i) to[i] = static_cast<T>(weight * static_cast<Sum>(from[i]));
    work.dots.set(choice,
                  dot(from, static_cast<const T*>(work.expert_outputs) + row * hidden, hidden));
  }
}

}  // namespace

void unpermute(Cpu, const Unpermute& work) {
  visit_float(work.type, [&](auto element) {
    using T = decltype(element);
    cpu::parallel_for(work.n_token, (work.k + 1) * work.hidden * sizeof(T),
                      [&](int64_t first, int64_t end) { unpermute_tokens<T>(work, first, end); });
  });
}

void permute(Cpu, const Permute& work) {
  visit_float(work.type, [&](auto element) {
    using T = decltype(element);
    const int64_t row_bytes = work.hidden * sizeof(T);
    cpu::parallel_for(work.n_token, (work.k + 1) * row_bytes,
                      [&](int64_t first, int64_t end) { permute_tokens<T>(work, first, end); });
    cpu::parallel_for(work.n_row, row_bytes, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        if (work.is_used(row)) continue;
        std::fill_n(static_cast<T*>(work.by_row) + row * work.hidden, work.hidden, T{});
      }
    });
  });
}

}  // namespace pco::moe
