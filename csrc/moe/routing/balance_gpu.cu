// A warp takes a token, and reads its row once from memory and then from the cache. A block sums
// its tokens' losses, and a second launch sums the blocks'. A single block, as in decoding, needs
// no second launch. Latency is the limit.
#include "gpu/warp.cuh"
#include "moe/routing/balance.h"

namespace pco::moe {
namespace {

using gpu::kWarp;
constexpr int kLossThreads = kLossTokens * kWarp;
constexpr int kGradThreads = 128;
static_assert(kLossTokens == kWarp, "one warp sums a block's tokens");

template <typename T>
__device__ T total_load(const GateLoss& work) {
  T total = 0;
#pragma unroll 4
  for (int e = gpu::lane(); e < work.n_expert; e += kWarp) total += work.load_of(e);
  return gpu::warp_sum(total);
}

template <typename Logit, typename T = Accumulator<Logit>>
__device__ RowSums<T> read_row(const GateLoss& work, const Logit* logits) {
  OrderKey<T> largest = 0;
#pragma unroll 4
  for (int e = gpu::lane(); e < work.n_expert; e += kWarp) {
    largest = max(largest, order_key(work.bounded(static_cast<T>(logits[e]))));
  }
  const T best = from_order_key<T>(gpu::warp_max(largest));
  const bool needs_exps = !work.softmax && work.has_z();
  T terms = 0, loaded = 0, exps = 0;
#pragma unroll 2
  for (int e = gpu::lane(); e < work.n_expert; e += kWarp) {
    const T logit = work.bounded(static_cast<T>(logits[e])), term = work.term(logit, best);
    terms += term;
    loaded += term * static_cast<T>(work.load_of(e));
    loaded += work.nan_or_zero(static_cast<T>(logits[e]));
    if (needs_exps) exps += exp_of_negative(logit - best);
  }
  terms = gpu::warp_sum(terms);
  return {best, terms, gpu::warp_sum(loaded), needs_exps ? gpu::warp_sum(exps) : terms};
}

__device__ Losses<double> sum_of_warp(Losses<double> own) {
  return {gpu::warp_sum(own.balance), gpu::warp_sum(own.z)};
}

// Adds up one value from each of the block's warps. Only the first warp gets the result.
__device__ Losses<double> sum_of_block(Losses<double> of_warp) {
  __shared__ Losses<double> shared[kLossTokens];
  if (gpu::lane() == 0) shared[gpu::warp_in_block()] = of_warp;
  __syncthreads();
  return gpu::warp_in_block() == 0 ? sum_of_warp(shared[gpu::lane()]) : of_warp;
}

// For one warp.
__device__ void write_loss(const GateLoss& work, Losses<double> sums, Floats loss) {
  const double total = total_load<double>(work);
  if (gpu::lane() == 0) work.write(sums, total, loss);
}

template <typename Logit>
__global__ void __launch_bounds__(kLossThreads)
    sum_tokens_kernel(GateLoss work, Losses<double>* partial, Floats loss) {
  gpu::wait_for_previous_kernel();
  const int64_t token = gpu::warp_in_grid();
  Losses<Accumulator<Logit>> own{};
  if (token < work.n_token && !work.is_padding(token)) {
    const Logit* logits = static_cast<const Logit*>(work.logits.data) + token * work.n_expert;
    own = work.of_token(read_row(work, logits));
  }
  const Losses<double> sums = sum_of_block({own.balance, own.z});
  if (gpu::warp_in_block() != 0) return;
  if (gridDim.x == 1) return write_loss(work, sums, loss);
  if (gpu::lane() == 0) partial[blockIdx.x] = sums;
}

__global__ void __launch_bounds__(kLossThreads)
    sum_blocks_kernel(GateLoss work, const Losses<double>* partial, int64_t n_part, Floats loss) {
  gpu::wait_for_previous_kernel();
  Losses<double> own{};
  for (int64_t i = threadIdx.x; i < n_part; i += kLossThreads) {
    own.balance += partial[i].balance;
    own.z += partial[i].z;
  }
  const Losses<double> sums = sum_of_block(sum_of_warp(own));
  if (gpu::warp_in_block() == 0) write_loss(work, sums, loss);
}

template <typename Logit>
__global__ void __launch_bounds__(kGradThreads)
    grad_kernel(GateLoss work, Floats loss_grad, Logit* logits_grad) {
  gpu::wait_for_previous_kernel();
  using T = Accumulator<Logit>;
  const int64_t token = gpu::warp_in_grid();
  if (token >= work.n_token) return;
  Logit* out = logits_grad + token * work.n_expert;
  if (work.is_padding(token)) {
    for (int e = gpu::lane(); e < work.n_expert; e += kWarp) out[e] = Logit(0.0f);
    return;
  }
  const Logit* logits = static_cast<const Logit*>(work.logits.data) + token * work.n_expert;
  const T total = total_load<T>(work);
  const RowGrad<T> grad(work, read_row(work, logits), total, loss_grad.get<T>(0));
#pragma unroll 2
  for (int e = gpu::lane(); e < work.n_expert; e += kWarp) {
    const T raw = static_cast<T>(logits[e]), logit = work.bounded(raw);
    const T term = work.term(logit, grad.best);
    const T term_slope = work.softmax ? term : term * sigmoid(-logit);
    const T exp = !work.softmax && work.has_z() ? exp_of_negative(logit - grad.best) : term;
    out[e] = Logit(grad(raw, static_cast<T>(work.load_of(e)), term_slope, exp));
  }
}

// Every warp sums the load for itself.
__global__ void step_bias_kernel(BiasStep work) {
  gpu::wait_for_previous_kernel();
  uint64_t total = 0;
  for (int e = gpu::lane(); e < work.n_expert; e += kWarp) total += work.load[e];
  total = gpu::warp_sum(total);
  if (gpu::thread_in_grid() < work.n_expert) work.write(gpu::thread_in_grid(), total);
}

}  // namespace

void gate_loss(Gpu device, const GateLoss& work, Losses<double>* partial, Floats loss) {
  const int64_t n_part = n_partial_sum(work);
  visit_float(work.logits.type, [&](auto logit) {
    gpu::launch(device, {max<int64_t>(n_part, 1), kLossThreads}, sum_tokens_kernel<decltype(logit)>,
                work, partial, loss);
  });
  if (n_part <= 1) return;
  gpu::launch(device, {1, kLossThreads}, sum_blocks_kernel, work, partial, n_part, loss);
}

void gate_loss_grad(Gpu device, const GateLoss& work, Floats loss_grad, void* logits_grad) {
  visit_float(work.logits.type, [&](auto logit) {
    gpu::launch(device, {ceil_div(work.n_token * kWarp, kGradThreads), kGradThreads},
                grad_kernel<decltype(logit)>, work, loss_grad, logits_grad);
  });
}

void step_bias(Gpu device, const BiasStep& work) {
  gpu::launch(device, {ceil_div(work.n_expert, kWarp), kWarp}, step_bias_kernel, work);
}

}  // namespace pco::moe
