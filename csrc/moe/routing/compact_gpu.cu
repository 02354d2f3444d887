// One launch: every block works out all the experts' first rows for itself, in shared memory, which
// takes less time than a second launch would. Latency is the limit.
#include "moe/ranking/rank_tiles_gpu.cuh"
#include "moe/routing/compact.h"

namespace pco::moe {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads) compact_kernel(Compact work) {
  gpu::wait_for_previous_kernel();
  extern __shared__ int64_t shared[];
  const int n = work.n_expert;
  int64_t *kept = shared, *starts = shared + n;
  int64_t total = 0;
  for (int expert = gpu::lane(); expert < n; expert += gpu::kWarp) total += work.count(expert);
  const int64_t capacity = work.capacity(gpu::warp_sum(total));
  for (int expert = threadIdx.x; expert < n; expert += kThreads) {
    kept[expert] = work.kept(expert, capacity);
    starts[expert] = work.rows_taken(kept[expert]);
  }
  if (threadIdx.x == 0) starts[n] = 0;
  __syncthreads();
  if (gpu::warp_in_block() == 0) scan_totals(starts, n + 1);
  __syncthreads();
  const int64_t i = gpu::thread_in_grid();
  if (i < n) work.write_expert(i, kept, starts);
  if (i < work.n_row()) work.write_index(i, kept, starts);
}

}  // namespace

void compact(Gpu device, const Compact& work) {
  const int64_t blocks = ceil_div(max<int64_t>(work.n_row(), work.n_expert), kThreads);
  const int shared_bytes = (2 * work.n_expert + 1) * sizeof(int64_t);
  gpu::launch(device, {blocks, kThreads, shared_bytes}, compact_kernel, work);
}

}  // namespace pco::moe
