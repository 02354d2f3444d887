// limit_by_capacity is a scan down each expert's column of requests.
#include "moe/capacity/limit.h"
#include "moe/ranking/column_scan_gpu.cuh"

namespace pco::moe {
namespace {

template <typename T>
struct StoreGrant {
  T* granted;
  int64_t n_expert;
  Integers capacity;

  __device__ void operator()(int64_t worker, int64_t expert, int64_t before, int64_t asked) const {
    const int64_t left = max<int64_t>(capacity[expert], 0) - before;
    granted[worker * n_expert + expert] = clamp<int64_t>(left, 0, asked);
  }
};

}  // namespace

void limit(Gpu device, const Limit& work) {
  work.requests.visit([&](auto* requests) {
    using T = std::decay_t<decltype(*requests)>;
    scan_columns(device, requests, work.n_worker, work.n_expert,
                 StoreGrant<T>{static_cast<T*>(work.granted), work.n_expert, work.capacity});
  });
}

}  // namespace pco::moe
