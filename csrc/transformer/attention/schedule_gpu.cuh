// Shares the parts of split sequences among about as many blocks as run at once. Only the device
// knows the lengths, so each block works out its own task: a sequence gets blocks in proportion to
// its keys, and each of those takes adjacent parts. Who computes a part does not change its bits.
#pragma once

#include "gpu/warp.cuh"
#include "transformer/attention/attention.h"

namespace pco::transformer {

// The length of a sequence, or 0 past the last. It bypasses the L1 cache, so that a second call
// sees what the previous kernel has written since the first.
__device__ inline int latest_length(const Attention& work, int batch) {
  const Integers given = work.lengths.given;
  if (batch >= work.n_batch) return 0;
  if (!given.data) return work.lengths.capacity;
  const int64_t length = given.wide ? static_cast<const volatile int64_t*>(given.data)[batch]
                                    : static_cast<const volatile int32_t*>(given.data)[batch];
  return clamp<int64_t>(length, 0, work.lengths.capacity);
}

struct Schedule {
  int n_tile;      // In each sequence.
  float per_tile;  // The blocks that run at once, divided by `n_tile`.

  // Rounding adds at most one block to each tile. The others find no task.
  int64_t max_blocks(const Attention& work) const {
    return (static_cast<int64_t>(ceilf(per_tile)) + work.n_batch) * n_tile;
  }

  // Lane i looks at sequences i, i + 32 and so on, and `length` is that of the first of them.
  __device__ Task own_task(const Attention& work, const Splits& splits, int tile_rows, int length,
                           int& part_size) const {
    const int lane = gpu::lane();
    Parts own(work, splits, length);
    int n_step = own.n_step;
    for (int batch = lane + gpu::kWarp; batch < work.n_batch; batch += gpu::kWarp) {
      n_step += Parts(work, splits, latest_length(work, batch)).n_step;
    }
    const float per_step = __fdividef(per_tile, max(gpu::warp_sum(n_step), 1));
    int index = blockIdx.x / n_tile;
    for (int base = 0; base < work.n_batch; base += gpu::kWarp) {
      if (base > 0) own = Parts(work, splits, latest_length(work, base + lane));
      const int share =
          base + lane < work.n_batch ? clamp(int(own.n_step * per_step + 0.5f), 1, own.count) : 0;
      const int end = gpu::warp_inclusive_sum(share);
      const uint32_t later = gpu::ballot(index < end);
      if (later == 0) {
        index -= gpu::shuffle(end, gpu::kWarp - 1);
        continue;
      }
      const int from = __ffs(later) - 1;
      const uint32_t rank = max(index - (end - share), 0), divisor = max(share, 1);
      const int part = rank * own.count / divisor;
      const Keys keys = own.keys(part, (rank + 1) * own.count / divisor);
      Task task = Task::of_tile(work, tile_rows, base + from, blockIdx.x % n_tile);
      task.length = gpu::shuffle(own.all.end, from);
      task.part = gpu::shuffle(part, from), task.n_part = gpu::shuffle(own.count, from);
      task.keys = {gpu::shuffle(keys.first, from), gpu::shuffle(keys.end, from)};
      part_size = gpu::shuffle(own.size, from);
      return task;
    }
    return {};
  }
};

}  // namespace pco::transformer
