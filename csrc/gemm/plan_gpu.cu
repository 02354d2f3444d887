// Turns the experts' counts into a list of row tiles, on the device, so that nothing waits for
// them.
#include "gemm/plan.h"
#include "gpu/warp.cuh"

namespace pco::gemm {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    plan_kernel(Groups groups, Plan plan, FirstInvalid invalid) {
  gpu::wait_for_previous_kernel();
  int64_t n_used = 0, n_tile = 0;
  for (int first = 0; first < groups.n_expert; first += kThreads) {
    const int expert = first + threadIdx.x;
    const bool exists = expert < groups.n_expert;
    const int64_t count = exists ? groups.count(expert) : 0;
    const Rows rows = groups.rows(exists ? expert : 0, count,
                                  gpu::sum_before<kThreads>(groups.cut(count), n_used));
    if (rows.count != count) invalid.report(expert);
    if (exists) plan.rows[expert] = rows;
    const int n_tiled = expert >= plan.first_expert && expert < plan.end_expert ? rows.count : 0;
    int n_left = (n_tiled + plan.tile_m - 1) / plan.tile_m;
    RowTile* tile = plan.tiles + gpu::sum_before<kThreads>(n_left, n_tile);
    for (int done = 0, height = plan.tile_m; n_left > 0; --n_left, done += height) {
      if (plan.tile_m == kTallRows)
        height = ((n_tiled - done - 1) / (kRowStep * n_left) + 1) * kRowStep;
      *tile++ = {expert, {rows.first + done, min(height, n_tiled - done)}};
    }
  }
  if (threadIdx.x > 0) return;
  if (n_tile % 2) plan.tiles[n_tile++] = {plan.first_expert};  // Its weights may be read.
  *plan.n_tile = n_tile, *plan.n_drawn = 0;
  plan.rows[groups.n_expert] = groups.rest(n_used);
}

// There are usually no such rows, so the grid is small, and strides.
template <typename Unit>
__global__ void zero_rest_kernel(const Rows* rest, Unit* matrix, int64_t row_units) {
  gpu::wait_for_previous_kernel();
  const Rows rows = *rest;
  for (int64_t i = gpu::thread_in_grid(); i < rows.count * row_units; i += gridDim.x * kThreads) {
    matrix[rows.first * row_units + i] = {};
  }
}

}  // namespace

void plan(Gpu device, const Groups& groups, const Plan& plan, FirstInvalid invalid) {
  gpu::launch(device, {1, kThreads}, plan_kernel, groups, plan, invalid);
}

void zero_rest(Gpu device, const Plan& plan, void* matrix, int64_t n_row, int64_t row_bytes) {
  constexpr int64_t kMaxBlocks = 512;
  if (n_row == 0 || row_bytes == 0) return;
  const auto zero = [&](auto unit) {
    using Unit = decltype(unit);
    const int64_t row_units = row_bytes / sizeof(Unit);
    gpu::launch(device, {min(ceil_div(n_row * row_units, kThreads), kMaxBlocks), kThreads},
                zero_rest_kernel<Unit>, plan.rows + plan.groups.n_expert,
                static_cast<Unit*>(matrix), row_units);
  };
  row_bytes % sizeof(uint4) == 0 ? zero(uint4{}) : zero(uint16_t{});
}

}  // namespace pco::gemm
