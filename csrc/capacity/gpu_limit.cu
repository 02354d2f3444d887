// limit_by_capacity is a scan down each expert's column of requests.
#include "capacity/kernels.h"
#include "common/column_scan.cuh"

namespace pco::capacity {
namespace {

template <typename T>
struct LoadRequest {
  const T* requests;
  int64_t n_expert;

  __device__ uint64_t operator()(int64_t worker, int64_t expert) const {
    return greater<T>(requests[worker * n_expert + expert], 0);
  }
};

template <typename T>
struct StoreGrant {
  T* granted;
  int64_t n_expert;
  Integers capacity;

  __device__ void operator()(int64_t worker, int64_t expert, int64_t before, int64_t asked) const {
    const int64_t left = greater<int64_t>(capacity[expert], 0) - before;
    granted[worker * n_expert + expert] = clamp<int64_t>(left, 0, asked);
  }
};

}  // namespace

int64_t scratch_bytes(Gpu, const Limit& work) {
  Arena arena;
  const gpu::ColumnScan scan(work.n_worker, work.n_expert, arena);
  return arena.used();
}

void limit(Gpu device, const Limit& work, void* scratch) {
  Arena arena(scratch);
  const gpu::ColumnScan scan(work.n_worker, work.n_expert, arena);
  work.requests.visit([&](auto* requests) {
    using T = std::decay_t<decltype(*requests)>;
    gpu::scan_columns(device, scan, LoadRequest<T>{requests, work.n_expert},
                      StoreGrant<T>{static_cast<T*>(work.granted), work.n_expert, work.capacity});
  });
}

}  // namespace pco::capacity
