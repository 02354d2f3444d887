#include "common/cpu.h"

#include <algorithm>

#include "capacity/kernels.h"
#include "common/key_rank_cpu.h"

namespace pco::capacity {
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

int64_t scratch_bytes(Cpu, const Limit&) { return 0; }

void limit(Cpu, const Limit& work, void*) {
  work.requests.visit([&](auto* requests) {
    const int64_t column_bytes = 2 * work.n_worker * sizeof(*requests);
    cpu::parallel_for(work.n_expert, column_bytes, [&](int64_t first, int64_t past) {
      for (; first < past; first += kColumns) {
        limit_columns(work, requests, first, std::min<int64_t>(kColumns, past - first));
      }
    });
  });
}

int64_t prune_scratch_bytes(Cpu device, const Keys& keys) { return scratch_bytes(device, keys); }

template <typename T>
void prune(Cpu device, const Keys& keys, const Prune<T>& work, void* scratch) {
  rank_keys(device, keys, work, scratch);
}

template void prune(Cpu, const Keys&, const Prune<int32_t>&, void*);
template void prune(Cpu, const Keys&, const Prune<int64_t>&, void*);

}  // namespace pco::capacity
