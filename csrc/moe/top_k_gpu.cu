// A warp takes a token, with its logits in registers as ordered integers. Each of k rounds finds
// the largest and masks it out, and lane j keeps choice j. Instructions are the limit.
#include "gpu/warp.cuh"
#include "moe/top_k.h"

namespace pco::moe {
namespace {

using gpu::kWarp;
constexpr int kThreads = 128;

template <typename Logit, int kPerLane>
__global__ void __launch_bounds__(kThreads) top_k_kernel(TopK work) {
  gpu::wait_for_previous_kernel();
  using T = Accumulator<Logit>;
  const int64_t token = gpu::warp_in_grid();
  if (token >= work.n_token) return;
  const Logit* logits = static_cast<const Logit*>(work.logits.data) + token * work.n_expert;
  OrderKey<T> keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarp + gpu::lane();
    const T logit = static_cast<T>(logits[min(expert, work.n_expert - 1)]);
    keys[i] = expert < work.n_expert ? order_key(make_finite(logit)) : 0;
  }
  const auto largest_key = [&] {
    OrderKey<T> largest = keys[0];
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) largest = max(largest, keys[i]);
    return gpu::warp_max(largest);
  };

  OrderKey<T> largest = largest_key(), own_key = largest;
  const T best = from_order_key<T>(largest);
  TermSum<T> all_terms;
  if (work.softmax) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      all_terms.add(keys[i] ? exp_of_negative(from_order_key<T>(keys[i]) - best) : 0);
    }
    all_terms = {gpu::warp_sum(all_terms.high), gpu::warp_sum(all_terms.low)};
  }

  int own_expert = 0;
  for (int j = 0;; largest = largest_key()) {
    uint32_t flipped = 0;  // Inverted, so that the maximum picks the lowest expert of a tie.
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) {
      if (keys[i] == largest) flipped = ~(i * kWarp + gpu::lane());
    }
    const int expert = ~gpu::warp_max(flipped);
    if (gpu::lane() == j) own_expert = expert, own_key = largest;
    if (++j == work.k) break;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (expert - gpu::lane() == i * kWarp) keys[i] = 0;
    }
  }

  const T term = work.term(from_order_key<T>(own_key), best);
  T chosen_terms = 0;
  for (int j = 0; j < work.k; ++j) chosen_terms += gpu::shuffle(term, j);
  if (gpu::lane() < work.k) {
    work.write(token * work.k + gpu::lane(), own_expert, best, term, all_terms.value(),
               chosen_terms);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) top_k_grad_kernel(TopKGrad work) {
  gpu::wait_for_previous_kernel();
  if (gpu::warp_in_grid() >= work.n_token) return;
  const TokenGrad<T> grad(work, gpu::warp_in_grid());
  for (int expert = gpu::lane(); expert < work.n_expert; expert += kWarp) grad.write_base(expert);
  gpu::sync_warp();
  if (gpu::lane() < work.k) grad.write_chosen(gpu::lane());
}

gpu::Grid grid_for(const Gate& gate) {
  return {ceil_div(gate.n_token * kWarp, kThreads), kThreads};
}

// The kernel with the fewest registers that hold the experts. float64 always takes the largest.
template <typename Logit, int kPerLane = std::is_same_v<Logit, double> ? 64 : 2>
auto kernel_for(int n_expert) {
  if constexpr (kPerLane * kWarp < kMaxGateExperts) {
    if (kPerLane * kWarp < n_expert) return kernel_for<Logit, 2 * kPerLane>(n_expert);
  }
  return &top_k_kernel<Logit, kPerLane>;
}

}  // namespace

void top_k(Gpu device, const TopK& work) {
  visit_float(work.logits.type, [&](auto logit) {
    gpu::launch(device, grid_for(work), kernel_for<decltype(logit)>(work.n_expert), work);
  });
}

void top_k_grad(Gpu device, const TopKGrad& work) {
  visit_precision(work, [&](auto number) {
    gpu::launch(device, grid_for(work), top_k_grad_kernel<decltype(number)>, work);
  });
}

}  // namespace pco::moe
