// Two kernels. The first summarizes the chunks with the whole GPU, and memory is its limit. In the
// second, a block draws a row's token, and latency is the limit.
#include "core/broadcast.h"
#include "gpu/warp.cuh"
#include "sampling/draw.h"

namespace pco::sampling {
namespace {

using gpu::kWarp;
static_assert(kLanes == kWarp);

constexpr int kSummaryThreads = 256, kWarpChunks = 4, kMaxDrawThreads = 1024;

// A warp holds a chunk. Its loads are by elements, so a row may start at any address.
template <typename T>
class Logits {
 public:
  Logits() = default;

  __device__ Logits(const Sampling& work, int64_t row, int chunk)
      : first_(chunk * kChunk + gpu::lane()) {
    const T* from = static_cast<const T*>(work.logits.data) + row * work.vocabulary + first_;
    const int count = work.vocabulary - first_;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values_[i] = i * kWarp < count ? from[i * kWarp] : T(-INFINITY);
  }

  __device__ static bool is_first_thread() { return gpu::lane() == 0; }

  __device__ int32_t top() const {
    int32_t top = INT32_MIN;
    each([&](int, float logit) { top = max(top, key_of(logit)); });
    return gpu::warp_max(top);
  }

  template <typename Function>
  __device__ void each(Function function) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) function(first_ + i * kWarp, static_cast<float>(values_[i]));
  }

  template <typename Term>
  __device__ float sum(Term term) const {
    float sum = 0;
    each([&](int id, float logit) { sum += term(id, logit); });
    return gpu::warp_sum(sum);
  }

 private:
  static constexpr int kCount = kChunk / kWarp;
  int first_;
  T values_[kCount];
};

// Each method ends with a barrier, so the next one sees what it wrote.
class Block {
 public:
  template <typename Function>
  __device__ void each(int n, Function function) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) function(i);
    __syncthreads();
  }

  // The warps take the chunks in turn, and each looks at 32 of its own at once. A chunk is loaded
  // while the one before it is worked on.
  template <typename Wanted, typename Load, typename Function>
  __device__ void each_chunk(int n, Wanted wanted, Load load, Function function) {
    for (int first = gpu::warp_in_block(); first < n; first += blockDim.x) {
      const int own = first + gpu::lane() * n_warp();
      uint32_t left = gpu::ballot(own < n && wanted(own));
      const auto front = [&] { return first + (__ffs(left) - 1) * n_warp(); };
      if (left == 0) continue;
      auto next = load(front());
      while (left != 0) {
        const int index = front();
        const auto loaded = next;
        left &= left - 1;
        if (left != 0) next = load(front());
        function(index, loaded);
      }
    }
    __syncthreads();
  }

  template <typename Value>
  __device__ int64_t max(int n, Value value) {
    int64_t own = INT64_MIN;
    for (int i = threadIdx.x; i < n; i += blockDim.x) own = pco::max(own, value(i));
    own = gpu::warp_max(own);
    if (gpu::lane() == 0) of_warps_[gpu::warp_in_block()] = own;
    __syncthreads();
    own = gpu::warp_max<int64_t>(of_warps_[pco::min(gpu::lane(), n_warp() - 1)]);
    __syncthreads();
    return own;
  }

  template <typename Weight, typename Target>
  __device__ Found find(int n, Weight weight, Target target) {
    const int share = (n + blockDim.x - 1) / blockDim.x, begin = threadIdx.x * share;
    uint64_t own = 0;
#pragma unroll 1
    for (int i = begin; i < pco::min(begin + share, n); ++i) own += weight(i);
    const uint64_t in_warp = gpu::warp_inclusive_sum(own);
    if (gpu::lane() == kWarp - 1) of_warps_[gpu::warp_in_block()] = in_warp;
    __syncthreads();
    const uint64_t of_warp = gpu::lane() < n_warp() ? of_warps_[gpu::lane()] : 0;
    const uint64_t in_block = gpu::warp_inclusive_sum(of_warp);
    const uint64_t total = gpu::shuffle(in_block, kWarp - 1);
    const uint64_t before = gpu::shuffle(in_block - of_warp, gpu::warp_in_block()) + in_warp - own;
    if (uint64_t rest = target(total) - before; rest < own) {  // True for one thread.
      int i = begin;
      while (share > 1 && (own = weight(i)) <= rest) rest -= own, ++i;
      found_ = {i, own, rest, 0};
    }
    __syncthreads();
    return {found_.index, found_.weight, found_.rest, total};
  }

  __device__ uint32_t* bins() { return bins_; }
  __device__ void count(int bin) { atomicAdd(&bins_[bin], 1); }

 private:
  __device__ static int n_warp() { return blockDim.x / kWarp; }

  uint32_t bins_[kBins];
  uint64_t of_warps_[kWarp];
  Found found_;
};

template <typename T>
__global__ void __launch_bounds__(kSummaryThreads)
    summarize_kernel(const Sampling work, const Divisor row_warps) {
  gpu::wait_for_previous_kernel();
  const int64_t row = row_warps.divide(gpu::warp_in_grid());
  if (row >= work.n_row) return;
  const int first = (gpu::warp_in_grid() - row * row_warps.value()) * kWarpChunks;
  Logits<T> logits[kWarpChunks];
#pragma unroll
  for (int i = 0; i < kWarpChunks; ++i) logits[i] = Logits<T>(work, row, first + i);
  const Options options(work, row);
#pragma unroll
  for (int i = 0; i < kWarpChunks; ++i) {
    const Chunk chunk = summarize(work, options, logits[i]);
    if (gpu::lane() == 0 && first + i < work.n_chunk()) {
      work.chunks[row * work.n_chunk() + first + i] = chunk;
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kMaxDrawThreads)
    draw_kernel(const PCO_GRID_CONSTANT Sampling work, const Ranks ranks) {
  __shared__ Block block;
  gpu::wait_for_previous_kernel();
  Draw<Block, Logits<T>>(work, ranks, blockIdx.x, block).run();
}

}  // namespace

void sample(Gpu device, const Sampling& work) {
  visit_up_to_float32(work.logits.type, [&](auto element) {
    using T = decltype(element);
    const int64_t row_warps = ceil_div(work.n_chunk(), kWarpChunks);
    const int64_t n_block = ceil_div(work.n_row * row_warps, kSummaryThreads / kWarp);
    gpu::launch(device, {n_block, kSummaryThreads}, summarize_kernel<T>, work, Divisor(row_warps));
    // Top-k reads few chunks again, so its time is in the barriers and scans.
    const int most = work.top_k.number > 0 ? kMaxDrawThreads / 2 : kMaxDrawThreads;
    const int threads = min(work.n_chunk() * kWarp, most);
    gpu::launch(device, {work.n_row, threads}, draw_kernel<T>, work, Ranks(work));
  });
}

}  // namespace pco::sampling
