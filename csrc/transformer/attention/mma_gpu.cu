// Attention with mma.sync, for Ampere and later. All threads copy blocks of keys and values through
// a ring of stages with cp.async, and each warp keeps 16 rows of queries in its registers.
//
// In a prompt, each warp has rows of its own. In decoding memory is the limit, and there are few
// rows: all warps then have the same ones, take a quarter of each block's keys, and merge at the end.
#include "transformer/attention/kernels.h"

#ifdef PCO_NVIDIA

#include "gemm/dense/fragments_gpu.cuh"
#include "transformer/attention/softmax_gpu.cuh"

#ifndef PCO_AREA
#define PCO_AREA 32
#endif
#ifndef PCO_STAGES
#define PCO_STAGES 3
#endif
namespace pco::transformer {
namespace {

using gemm::dense::Fragment;
using gemm::dense::multiply_add;
using gpu::kWarp;
constexpr int kWarps = 4, kThreads = kWarps * kWarp;

template <typename T, int kSize, bool kSharesRows>
struct Block {
  // At most 96 KiB, which every such GPU has.
  static constexpr int kKeys = kSize > 128 ? 32 : 64, kStages = PCO_STAGES;
  static constexpr int kRows = kSharesRows ? 16 : kWarps * 16;
  static constexpr int kOwnKeys = kSharesRows ? kKeys / kWarps : kKeys;

  struct Stage {
    gemm::dense::SharedTile<T, kKeys, kSize, true, kThreads> k;
    gemm::dense::SharedTile<T, kSize, kKeys, false, kThreads> v;
  };

  // What each warp has at the end. It takes the place of the stages.
  struct Results {
    float sums[kWarps][16][kSize + 8];
    Splits::Softmax softmaxes[kWarps][16];
  };

  static constexpr int kSharedBytes = max(kStages * sizeof(Stage), sizeof(Results));

  // Nothing past the task's last key is read: the tile gets zeros.
  template <typename Tile>
  __device__ static void copy(Tile& tile, const Heads& cache, const Task& task, int first) {
    const T* from = cache.at<T>(cache.offset(task.batch, first + Tile::row(0), task.kv_head)) + Tile::column();
    const int count = cache.size - Tile::column();
    tile.template copy<true>([&](int i) {
      return gpu::Span<T>{from + (Tile::row(i) - Tile::row(0)) * cache.token_step,
                          first + Tile::row(i) < task.keys.end ? count : 0};
    });
  }

  __device__ static void load_queries(const Attention& work, const Task& task, int first_row,
                                      Fragment (&q)[kSize / 16]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* row = work.q.at<uint16_t>(task.offset(work, work.q, first_row + row_of(half)));
#pragma unroll
      for (int i = 0; i < kSize / 8; ++i) {
        const auto* pair = reinterpret_cast<const uint32_t*>(row + column_of(4 * i));
        q[i / 2].words[i % 2 * 2 + half] = 8 * i < work.q.size ? *pair : 0;
      }
    }
  }

  // Scales the scores, and adds the mask's biases. Those past the last key are hidden later.
  template <int kCount>
  __device__ static void add_mask(const Attention& work, const int64_t (&rows)[2], int first, int end,
                                  float (&scores)[kCount]) {
    const auto add = [&](bool is_bool, FloatType type) {
      Mask mask = work.mask;
      mask.is_bool = is_bool, mask.values.type = type;  // Constants, so the loop has no branch.
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float bias = mask.bias(rows[half_of(i)], min(first + column_of(i), end - 1));
        scores[i] = bias == kHidden ? kHidden : scores[i] * work.scale + bias;
      }
    };
    constexpr FloatType kOwn = std::is_same_v<T, Float16> ? FloatType::kFloat16 : FloatType::kBFloat16;
    if (work.mask.is_bool) return add(true, kOwn);
    work.mask.values.type == kOwn ? add(false, kOwn) : add(false, FloatType::kFloat32);
  }

  __device__ static void finish(const Attention& work, const Splits& splits, const Task& task,
                                const Results& results) {
    constexpr int kParts = kSharesRows ? kWarps : 1, kLanes = 16;
    for (int row = threadIdx.x / kLanes; row < task.n_row; row += kThreads / kLanes) {
      const int warp = kSharesRows ? 0 : row / 16;
      Splits::Softmax all{kHidden, 0};
      float weights[kParts];
#pragma unroll
      for (int p = 0; p < kParts; ++p) all.top = fmaxf(all.top, results.softmaxes[warp + p][row % 16].top);
#pragma unroll
      for (int p = 0; p < kParts; ++p) {
        const Splits::Softmax own = results.softmaxes[warp + p][row % 16];
        weights[p] = fast_exp2(own.top - shift_for(all.top));
        all.total += weights[p] * own.total;
      }
      const Destination to(work, splits, task, row, all, threadIdx.x % kLanes == 0);
#pragma unroll 2
      for (int channel = threadIdx.x % kLanes * 4; channel < work.v.size; channel += 4 * kLanes) {
        float sums[8] = {};
#pragma unroll
        for (int i = 0; i < 4 * kParts; ++i) {
          sums[i % 4] += weights[i / 4] * to.factor * results.sums[warp + i / 4][row % 16][channel + i % 4];
        }
        if (task.n_part > 1) {
          *reinterpret_cast<float4*>(splits.sums + to.offset + channel) = {sums[0], sums[1], sums[2], sums[3]};
        } else {
          const gpu::Vector<T> rounded = gpu::round_to<T>(sums);
          *reinterpret_cast<uint2*>(work.out.at<T>(to.offset + channel)) = {rounded.words[0], rounded.words[1]};
        }
      }
    }
  }

  __device__ static void run(const Attention& work, const Splits& splits, void* memory) {
    const Task task(work, splits, kRows, blockIdx.x);
    if (task.part >= task.n_part) return;
    Stage* stages = static_cast<Stage*>(memory);
    const auto fetch = [&](int first, int stage) {
      if (first < task.keys.end) {
        copy(stages[stage].k, work.k, task, first);
        copy(stages[stage].v, work.v, task, first);
      }
      cute::cp_async_fence();
    };
    const int warp = gpu::warp_in_block();
    const int first_row = kSharesRows ? 0 : warp * 16, own = kSharesRows ? warp * kOwnKeys : 0;
    Fragment q[kSize / 16];
    load_queries(work, task, first_row, q);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(task.keys.first + stage * kKeys, stage);

    const auto clipped = [&](int row) {
      const Keys seen = task.seen_by(work, first_row + row);
      return Keys{seen.first, min(seen.end, task.keys.end)};
    };
    const Keys seen[] = {clipped(row_of(0)), clipped(row_of(1))};
    const Keys by_first = clipped(0), by_last = clipped(15);
    const int64_t mask_rows[] = {task.mask_row(work, first_row + row_of(0)),
                                 task.mask_row(work, first_row + row_of(1))};
    const float scale = work.mask ? 1 : work.scale;
    RunningSoftmax softmax;
    float sums[kSize / 2] = {};
    int at = 0;
    for (int block = task.keys.first; block < task.keys.end; block += kKeys, at = (at + 1) % kStages) {
      cute::cp_async_wait<kStages - 2>();
      __syncthreads();
      fetch(block + (kStages - 1) * kKeys, (at + kStages - 1) % kStages);
      const int first = block + own;
      if (first_row >= task.n_row || first >= by_last.end) continue;
      float scores[kOwnKeys / 2] = {};
#pragma unroll
      for (int slice = 0; slice < kSize / 16; ++slice) {
#pragma unroll
        for (int i = 0; i < kOwnKeys / 16; ++i) {
          multiply_add<T>(q[slice], stages[at].k.template fragment<false>(own + 16 * i, slice),
                          block_of(scores, i));
        }
      }
      if (work.mask) add_mask(work, mask_rows, first, task.keys.end, scores);
      if (first < by_last.first || first + kOwnKeys > by_first.end) hide_unseen(scores, first, seen);
      softmax.weigh(scores, scale);
      softmax.decay(sums);
#pragma unroll
      for (int slice = 0; slice < kOwnKeys / 16; ++slice) {
        const auto weights = bit_cast<Fragment>(gpu::round_to<T>(block_of(scores, slice)));
#pragma unroll
        for (int i = 0; i < kSize / 16; ++i) {
          multiply_add<T>(weights, stages[at].v.template fragment<false>(16 * i, own / 16 + slice),
                          block_of(sums, i));
        }
      }
    }

    softmax.finish();
    __syncthreads();
    Results& results = *static_cast<Results*>(memory);
#pragma unroll
    for (int i = 0; i < kSize / 2; i += 2) {
      *reinterpret_cast<float2*>(&results.sums[warp][row_of(half_of(i))][column_of(i)]) = {sums[i], sums[i + 1]};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (gpu::lane() % 4 > 0) break;
      results.softmaxes[warp][row_of(half)] = {softmax.tops[half] * scale, softmax.totals[half]};
    }
    __syncthreads();
    finish(work, splits, task, results);
  }
};

template <typename Own>
__global__ void __launch_bounds__(kThreads) mma_kernel(Attention work, Splits splits) {
#if PCO_PTX >= 800
  extern __shared__ __align__(128) char memory[];
  gpu::wait_for_previous_kernel();
  Own::run(work, splits, memory);
#endif
}

template <typename T, int kSize, bool kSharesRows>
void launch(Gpu device, const Attention& work, const Splits& splits) {
  using Own = Block<T, kSize, kSharesRows>;
  gpu::allow_shared_memory(mma_kernel<Own>, Own::kSharedBytes);
  gpu::launch(device, {Task::count(work, splits, Own::kRows), kThreads, Own::kSharedBytes},
              mma_kernel<Own>, work, splits);
}

template <typename T>
void launch_as(Gpu device, const Attention& work, const Splits& splits) {
  const int size = max(work.k.size, work.v.size);
  const bool is_few = work.n_row() <= 16;
  const auto run = size > 128  ? launch<T, 256, false>
                   : size > 64 ? (is_few ? launch<T, 128, true> : launch<T, 128, false>)
                               : (is_few ? launch<T, 64, true> : launch<T, 64, false>);
  run(device, work, splits);
}

}  // namespace

void attend_mma(Gpu device, const Attention& work, const Splits& splits) {
  const bool is_bfloat16 = work.q.values.type == FloatType::kBFloat16;
  (is_bfloat16 ? launch_as<BFloat16> : launch_as<Float16>)(device, work, splits);
}

}  // namespace pco::transformer

#else

void pco::transformer::attend_mma(Gpu, const Attention&, const Splits&) {
  throw DeviceError("this build has no tensor-core kernels");
}

#endif
