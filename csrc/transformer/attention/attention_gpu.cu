// Chooses a kernel, and merges the parts of split sequences.
#include "gemm/kernels.h"
#include "gpu/for_each.cuh"
#include "gpu/warp.cuh"
#include "transformer/attention/kernels.h"

#ifndef PCO_AREA
#define PCO_AREA 32
#endif
#ifndef PCO_STAGES
#define PCO_STAGES 3
#endif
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

// A block takes a query, and a thread one channel of it. Latency is the limit, so a warp loads 32
// parts at once.
__global__ void __launch_bounds__(kMaxAttentionHeadSize)
    merge_kernel(Attention work, Splits splits) {
  gpu::wait_for_previous_kernel();
  const Task task(work, splits, 1, blockIdx.x);
  if (task.n_part == 1) return;
  const int channel = min<int>(threadIdx.x, work.v.size - 1);
  float top = kHidden, total = 0, sum = 0;
  for (int first = 0; first < task.n_part; first += kWarp) {
    const int64_t slot = task.slot(work, splits, 0) + first;
    const int count = task.n_part - first;
    Splits::Softmax own{kHidden, 0};
    if (gpu::lane() < count) own = splits.softmaxes[slot + gpu::lane()];
    const float* parts = splits.sums + slot * work.v.size + channel;
    float sums[kWarp];
#pragma unroll
    for (int i = 0; i < kWarp; ++i) sums[i] = i < count ? parts[i * work.v.size] : 0;
    const float before = top;
    top = max(top, gpu::warp_max(own.top));
    const float decay = exp2f(before - shift_for(top)), weight = exp2f(own.top - shift_for(top));
    total = total * decay + gpu::warp_sum(weight * own.total);
    sum *= decay;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) sum += gpu::shuffle(weight, i) * sums[i];
  }
  if (threadIdx.x != channel) return;
  work.out.values.set(task.offset(work, work.out, 0) + channel,
                      sum * work.normalizer(top, total, task.head(work, 0)));
}

}  // namespace

// The portable kernel hides the memory's latency only by running many blocks.
Splits plan_splits(Gpu device, const Attention& work, Arena& arena) {
  return Splits::plan(work, fits_tensor_cores(device, work) ? PCO_AREA : 2, arena);
}

void attend(Gpu device, const Attention& work, const Splits& splits) {
  if (!fits_tensor_cores(device, work)) {
    attend_fma(device, work, splits);
#ifdef PCO_WITH_SM90
  } else if (work.n_token > Splits::kMaxTokens && work.lengths.capacity > 0 && !work.mask &&
             max(work.k.size, work.v.size) <= 128 && gemm::allowed_arch(device) == Arch::kHopper) {
    attend_wgmma(device, work);
#endif
  } else {
    attend_mma(device, work, splits);
  }
  if (splits.most == 1) return;
  const int64_t n_query = int64_t{work.n_batch} * work.n_kv_head * work.n_row();
  const int threads = ceil_div(work.v.size, kWarp) * kWarp;
  gpu::launch(device, {n_query, threads}, merge_kernel, work, splits);
}

}  // namespace pco::transformer

template void pco::for_each(Gpu, int64_t, const transformer::CheckLengths&);
