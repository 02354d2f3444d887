// A warp takes a token, with its logits in registers as ordered integers. Each of k rounds finds
// the largest and masks it out, and lane j keeps choice j. Instructions are the limit.
#include "gpu/warp.cuh"
#include "moe/routing/assign.h"

namespace pco::moe {
namespace {

using gpu::kWarp;
constexpr int kThreads = 128;

// A block of float64 has fewer warps, so that `key_by_score` fits in shared memory.
template <typename T>
constexpr int kWarps = kThreads / kWarp * sizeof(float) / sizeof(T);

template <typename Key>
struct TopTwo {
  Key first = 0, second = 0;

  __device__ void add(Key key) {
    second = max(second, min(first, key));
    first = max(first, key);
  }
};

// An expert's place in a warp's shared memory, which is padded against bank conflicts.
__device__ inline uint32_t staged_at(uint32_t expert) { return expert + expert / kWarp; }

// A few neighbouring lanes take each group, whatever its size. The groups are then ranked by
// comparing every pair.
template <typename T, int kPerLane>
__device__ void mask_lost_groups(const Selection& selection, const OrderKey<T>* staged,
                                 OrderKey<T> (&keys)[kPerLane]) {
  const int n_group = selection.n_group, size = selection.group_size;
  const int shift = __clz(n_group - 1) - __clz(kWarp - 1), lanes = 1 << shift;  // For each group.
  const int group = gpu::lane() >> shift, length = (size + lanes - 1) >> shift;
  const int begin = group * size + (gpu::lane() & (lanes - 1)) * length;
  const int end = min(begin + length, min(group + 1, n_group) * size);
  TopTwo<OrderKey<T>> top;
  for (int expert = begin; expert < end; ++expert) top.add(staged[staged_at(expert)]);
  for (int distance = 1; distance < lanes; distance *= 2) {
    const OrderKey<T> first = gpu::shuffle_xor(top.first, distance);
    const OrderKey<T> second = gpu::shuffle_xor(top.second, distance);
    top.add(first);
    top.add(second);
  }

  const OrderKey<T> key = selection.group_key<T>(top.first, top.second);
  int ahead = 0;  // A lower group also wins a tie.
  for (int other = 0; other < n_group; ++other) {
    ahead += gpu::shuffle(key, other << shift) > key - (other < group);
  }
  const uint32_t winners = gpu::ballot(ahead < selection.n_kept_group);
  const float inverse_size = 1.0f / size;  // Rounding errs by far less than half an expert.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int owner = static_cast<int>((i * kWarp + gpu::lane() + 0.5f) * inverse_size);
    if (!(winners >> (min(owner, n_group - 1) << shift) & 1)) keys[i] = 0;
  }
}

// Replaces the keys with those of score plus bias. They go through shared memory, where the groups
// can be read, and so the long code of a score need not be unrolled for every register.
template <typename Logit, typename T, int kPerLane>
__device__ void key_by_score(const TopK& work, const Logit* logits, T best, T all_terms,
                             OrderKey<T> (&keys)[kPerLane]) {
  __shared__ OrderKey<T> shared[kWarps<T>][kPerLane * (kWarp + 1)];
  OrderKey<T>* staged = shared[gpu::warp_in_block()];
  const float* bias = work.selection.bias;
#pragma unroll 4
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarp + gpu::lane(), valid = min(expert, work.n_expert - 1);
    const T logit = make_finite(static_cast<T>(logits[valid])), own_bias = bias ? bias[valid] : 0;
    const T biased = score_of_logit(work.softmax, logit, best, all_terms) + own_bias;
    staged[staged_at(expert)] = expert < work.n_expert ? order_key(make_finite(biased)) : 0;
  }
  gpu::sync_warp();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) keys[i] = staged[staged_at(i * kWarp + gpu::lane())];
  if (work.selection.limits_groups()) mask_lost_groups<T>(work.selection, staged, keys);
}

// Returns the expert of this lane's choice, or kNoKey.
template <typename Logit, int kPerLane, bool kByScore>
__device__ inline int choose(const TopK& work, int64_t token) {
  using T = Accumulator<Logit>;
  // Padding is computed like any token. Returning here would take a quarter more registers.
  const bool is_padding = work.is_padding(token);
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
  TermSum<T> sum;
  if (work.softmax && (kByScore || !work.normalize || work.scores)) {  // Normalizing cancels it.
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      sum.add(keys[i] ? exp_of_negative(from_order_key<T>(keys[i]) - best) : 0);
    }
    sum = {gpu::warp_sum(sum.high), gpu::warp_sum(sum.low)};
  }

  if constexpr (kByScore) {
    key_by_score(work, logits, best, sum.value(), keys);
    largest = largest_key();
  }

  // Experts are inverted, so that a maximum picks the lowest of a tie. The key of a 16-bit logit
  // has room for its expert, which halves the work of a round.
  constexpr bool kPacks = sizeof(Logit) == 2 && !kByScore;
  constexpr uint32_t kExpertBits = kMaxGateExperts - 1;
  if constexpr (kPacks) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i]) keys[i] = (keys[i] | kExpertBits) ^ (i * kWarp + gpu::lane());
    }
    largest = largest_key();
  }
  int own_expert = 0;
  for (int j = 0;; largest = largest_key()) {
    uint32_t flipped = 0;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0 && !kPacks; --i) {
      if (keys[i] == largest) flipped = ~(i * kWarp + gpu::lane());
    }
    const int expert = kPacks ? ~largest & kExpertBits : ~gpu::warp_max(flipped);
    if (gpu::lane() == j) own_expert = expert, own_key = largest;
    if (++j == work.k) break;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (kPacks ? keys[i] == largest : expert - gpu::lane() == i * kWarp) keys[i] = 0;
    }
  }

  if (kByScore || kPacks) own_key = order_key(make_finite(static_cast<T>(logits[own_expert])));
  T best_chosen = best;
  if constexpr (kByScore) {
    best_chosen = from_order_key<T>(gpu::warp_max<OrderKey<T>>(gpu::lane() < work.k ? own_key : 0));
  }
  const T own_logit = from_order_key<T>(own_key), term = work.term(own_logit, best_chosen);
  T chosen_terms = 0;
  for (int j = 0; j < work.k; ++j) chosen_terms += gpu::shuffle(term, j);
  if (gpu::lane() >= work.k) return kNoKey;
  const int64_t choice = token * work.k + gpu::lane();
  if (is_padding) return work.write_padding<T>(choice), kNoKey;
  const T score = kByScore ? score_of_logit(work.softmax, own_logit, best, sum.value())
                           : work.score_of_term(term, best, sum.value());
  work.write(choice, own_expert, score, term, chosen_terms);
  return own_expert;
}

// For a grid of one block. Each thread ranks its choice by looking at all the others.
__device__ inline void assign_in_block(const TopK& gate, const Assign& work, int expert) {
  __shared__ int experts[kThreads];
  const int n_choice = gate.n_token * gate.k, own = gpu::warp_in_block() * gate.k + gpu::lane();
  const bool has_choice = gpu::lane() < gate.k && own < n_choice;
  if (has_choice) experts[own] = expert, work.sources[own] = -1;
  __syncthreads();
  // The thread also counts for one expert in each round.
  for (int key = threadIdx.x; key == threadIdx.x || key < gate.n_expert; key += blockDim.x) {
    int rank = 0, start = 0, count = 0;
#pragma unroll 4
    for (int i = 0; i < n_choice; ++i) {
      const int other = experts[i];
      rank += i < own && other == expert;
      start += static_cast<uint32_t>(other) < static_cast<uint32_t>(expert);
      count += other == key;
    }
    if (key < gate.n_expert) work.total(key, count);
    if (key == threadIdx.x && has_choice) work.seat(own, {expert, rank, start});
  }
}

// `assign` may be empty.
template <typename Logit, int kPerLane, bool kByScore>
__global__ void __launch_bounds__(kThreads) top_k_kernel(TopK work, Assign assign) {
  gpu::wait_for_previous_kernel();
  const int64_t token = gpu::warp_in_grid();
  const int expert = token < work.n_token ? choose<Logit, kPerLane, kByScore>(work, token) : kNoKey;
  if (assign.rows) assign_in_block(work, assign, expert);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) replay_kernel(Replay work) {
  gpu::wait_for_previous_kernel();
  const int64_t token = gpu::warp_in_grid();
  if (token >= work.n_token) return;
  const auto logit = [&](int expert) { return make_finite(work.logit<T>(token, expert)); };
  const auto largest = [](T own) { return from_order_key<T>(gpu::warp_max(order_key(own))); };
  const T lowest = make_finite<T>(-INFINITY);
  T best = lowest;
  TermSum<T> sum;
  if (work.needs_all()) {
    for (int e = gpu::lane(); e < work.n_expert; e += kWarp) best = max(best, logit(e));
    best = largest(best);
    for (int e = gpu::lane(); e < work.n_expert; e += kWarp)
      sum.add(exp_of_negative(logit(e) - best));
    sum = {gpu::warp_sum(sum.high), gpu::warp_sum(sum.low)};
  }
  const int expert = gpu::lane() < work.k ? work.expert(token, gpu::lane()) : -1;
  const T own = expert < 0 ? lowest : logit(expert), best_chosen = largest(own);
  const T term = expert < 0 ? 0 : work.term(own, best_chosen);
  T chosen_terms = 0;
  for (int j = 0; j < work.k; ++j) chosen_terms += gpu::shuffle(term, j);
  const bool has_score = expert >= 0 && (work.needs_all() || !work.softmax);
  const T score = has_score ? score_of_logit(work.softmax, own, best, sum.value()) : 0;
  if (gpu::lane() < work.k)
    work.write(token * work.k + gpu::lane(), expert, score, term, chosen_terms);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) top_k_grad_kernel(TopKGrad work) {
  gpu::wait_for_previous_kernel();
  const int64_t token = gpu::warp_in_grid();
  if (token >= work.n_token) return;
  const TokenGrad<T> grad(work, token);
  for (int expert = gpu::lane(); expert < work.n_expert; expert += kWarp) {
    const T own = grad.reaches_all() ? grad.of_unchosen(work.logit<T>(token, expert)) : 0;
    work.logits_grad.set(token * work.n_expert + expert, own);
  }
  gpu::sync_warp();
  if (gpu::lane() < work.k) grad.write_chosen(gpu::lane());
}

template <typename T>
gpu::Grid grid_for(const Gate& gate) {
  return {ceil_div(gate.n_token, kWarps<T>), kWarps<T> * kWarp};
}

// The kernel with the fewest registers that hold the experts. float64 always takes the largest.
template <typename Logit, int kPerLane = std::is_same_v<Logit, double> ? 64 : 2>
auto kernel_for(int n_expert, bool by_score) {
  if constexpr (kPerLane * kWarp < kMaxGateExperts) {
    if (kPerLane * kWarp < n_expert) return kernel_for<Logit, 2 * kPerLane>(n_expert, by_score);
  }
  return by_score ? &top_k_kernel<Logit, kPerLane, true> : &top_k_kernel<Logit, kPerLane, false>;
}

void launch(Gpu device, const TopK& work, const Assign& assign) {
  visit_float(work.logits.type, [&](auto logit) {
    using Logit = decltype(logit);
    gpu::launch(device, grid_for<Accumulator<Logit>>(work),
                kernel_for<Logit>(work.n_expert, work.selection.is_by_score()), work, assign);
  });
}

}  // namespace

void top_k(Gpu device, const TopK& work) { launch(device, work, {}); }

bool route_few(Gpu device, const TopK& work, const Assign& assign) {
  const int most = work.logits.type == FloatType::kFloat64 ? kWarps<double> : kWarps<float>;
  if (work.n_token > most || assign.capacity != kNoCapacity) return false;
  return launch(device, work, assign), true;
}

void replay(Gpu device, const Replay& work) {
  visit_precision(work, [&](auto number) {
    using T = decltype(number);
    gpu::launch(device, grid_for<T>(work), replay_kernel<T>, work);
  });
}

void top_k_grad(Gpu device, const TopKGrad& work) {
  visit_precision(work, [&](auto number) {
    using T = decltype(number);
    gpu::launch(device, grid_for<T>(work), top_k_grad_kernel<T>, work);
  });
}

}  // namespace pco::moe
