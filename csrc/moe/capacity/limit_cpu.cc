#include <algorithm>

#include "cpu/threads.h"
#include "moe/capacity/limit.h"

namespace pco::moe {
namespace {

// Experts whose remaining capacities a thread keeps on its stack at a time.
constexpr int kColumns = 512;

template <typename T>
PCO_CPU_CLONES void limit_columns(const Limit& work, const T* requests, int64_t first, int n) {
  int64_t left[kColumns];
  for (int e = 0; e < n; ++e) left[e] = std::max<int64_t>(work.capacity[first + e], 0);
  T* granted = static_cast<T*>(work.granted);
  const int64_t stride = work.n_expert, end = work.n_worker * stride;
  for (int64_t row = first; row < end; row += stride) {
    for (int e = 0; e < n; ++e) {
      const int64_t grant = clamp<int64_t>(requests[row + e], 0, left[e]);
      left[e] -= grant;
      granted[row + e] = grant;
    }
  }
}

}  // namespace

void limit(Cpu, const Limit& work) {
  work.requests.visit([&](auto* requests) {
    const int64_t column_bytes = 2 * work.n_worker * sizeof(*requests);
    cpu::parallel_for(work.n_expert, column_bytes, [&](int64_t first, int64_t end) {
      for (; first < end; first += kColumns) {
        limit_columns(work, requests, first, std::min<int64_t>(kColumns, end - first));
      }
    });
  });
}

}  // namespace pco::moe
