// Chooses a kernel, and merges the parts of split sequences.
#include "gemm/kernels.h"
#include "gpu/for_each.cuh"
#include "gpu/warp.cuh"
#include "transformer/attention/kernels.h"
#include "transformer/runs_gpu.cuh"

namespace pco::transformer {
namespace {

using gemm::Arch;
using gpu::kWarp;

bool fits_tensor_cores(Gpu device, const Attention& work) {
  for (const Heads& heads : {work.q, work.k, work.v}) {
    if (size_of(heads.values.type) != 2 || heads.size % 8 != 0) return false;
  }
  return gemm::allowed_arch(device) >= Arch::kAmpere;
}

bool fits_wgmma(Gpu device, const Attention& work) {
#ifdef PCO_WITH_SM90
  return !Splits::applies_to(work) && work.lengths.capacity > 0 && !work.mask &&
         max(work.k.size, work.v.size) <= 128 && fits_tensor_cores(device, work) &&
         gemm::allowed_arch(device) == Arch::kHopper;
#else
  return false;
#endif
}

// A warp takes 32 * kWidth channels of one query. Latency is the limit, so it loads many parts at
// once. It lets the next kernel start only after the first has ended: in a model that is a product,
// whose blocks would otherwise crowd onto the multiprocessors that attention leaves free.
template <int kWidth, int kAtOnce>
__global__ void PCO_LAUNCH_BOUNDS(kMaxAttentionHeadSize, 1)
    merge_kernel(Attention work, Splits splits) {
  // The previous kernel has waited for the lengths, and does not change them.
  const Task task = Task::at(work, splits, 1, blockIdx.x);
  const int channel = min<int>(threadIdx.x * kWidth, work.v.size - kWidth),
            head = task.head(work, 0);
  const int64_t slot = task.slot(work, splits, 0), out = task.offset(work, work.out, 0) + channel;
  gpu::wait_for_previous_kernel();
  if (task.n_part == 1) return;
  float top = kHidden, total = 0, sums[kWidth] = {};
  for (int first = 0; first < task.n_part; first += kAtOnce) {
    const int count = min(task.n_part - first, int{kAtOnce});
    const float* from = splits.sums + (slot + first) * work.v.size + channel;
    Pack<kWidth> parts[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i < count) parts[i] = Pack<kWidth>::at(from + i * work.v.size);
    }
    // The whole block is here. Without a barrier, the compiler delays the loads above until the
    // one below has arrived.
    __syncthreads();
    Splits::Softmax own{kHidden, 0};
    if (gpu::lane() < count) own = splits.softmaxes[slot + first + gpu::lane()];
    const float before = top;
    top = max(top, gpu::warp_max(own.top));
    const float decay = exp2f(before - shift_for(top)), weight = exp2f(own.top - shift_for(top));
    total = total * decay + gpu::warp_sum(weight * own.total);
#pragma unroll
    for (int c = 0; c < kWidth; ++c) sums[c] *= decay;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float its_weight = gpu::shuffle(weight, i);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) sums[c] += its_weight * parts[i][c];
    }
  }
  if (threadIdx.x * kWidth != channel) return;
  const float factor = work.normalizer(top, total, head);
#pragma unroll
  for (int c = 0; c < kWidth; ++c) work.out.values.set(out + c, sums[c] * factor);
}

template <int kWidth, int kAtOnce>
void merge(Gpu device, const Attention& work, const Splits& splits) {
  const int64_t n_query = int64_t{work.n_batch} * work.n_kv_head * work.n_row();
  const int threads = ceil_div(work.v.size, kWarp * kWidth) * kWarp;
  gpu::launch(device, {n_query, threads}, merge_kernel<kWidth, kAtOnce>, work, splits);
}

}  // namespace

// The ratios were measured on an H100. The portable kernel needs more parts, since only many blocks
// hide its latency.
Splits plan_splits(Gpu device, const Attention& work, Arena& arena) {
  Splits splits = Splits::plan(work, fits_tensor_cores(device, work) ? 1 : 0.125f, arena);
  if (fits_wgmma(device, work)) splits.scratch = arena.take<uint32_t>(1);  // Its counter.
  return splits;
}

void attend(Gpu device, const Attention& work, const Splits& splits) {
#ifdef PCO_WITH_SM90
  if (fits_wgmma(device, work)) return attend_wgmma(device, work, splits);
#endif
  (fits_tensor_cores(device, work) ? attend_mma : attend_fma)(device, work, splits);
  if (splits.most == 1) return;
  // Up to 8 parts take one round of either size, so the capacity does not change the bits.
  const auto run = work.v.size % 4 != 0 ? merge<1, 32>
                   : splits.most <= 8   ? merge<4, 8>
                                        : merge<4, 32>;
  run(device, work, splits);
}

}  // namespace pco::transformer

template void pco::for_each(Gpu, int64_t, const transformer::CheckLengths&);
