// Attention with mma.sync, for Ampere and later. All threads copy blocks of keys and values through
// a ring of stages with cp.async, and each warp keeps 16 rows of queries in its registers.
//
// In a prompt, each warp has rows of its own. In decoding there are few rows, and memory is the
// limit. All warps then have the same rows, take a quarter of each block's keys, and merge their
// sums at the end of a part.
#include "transformer/attention/kernels.h"

#ifdef PCO_NVIDIA

#include "gemm/dense/fragments_gpu.cuh"
#include "transformer/attention/schedule_gpu.cuh"
#include "transformer/attention/softmax_gpu.cuh"
#include "transformer/runs_gpu.cuh"

namespace pco::transformer {
namespace {

using gemm::dense::Fragment;
using gemm::dense::multiply_add;
using gpu::kWarp;
constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr int kOtherSharedBytes = 2048 + gpu::kReservedSharedBytes;  // Besides the stages.

// On a multiprocessor. Small heads need more blocks to keep as many bytes in flight.
PCO_HOST_DEVICE constexpr int resident_blocks(int size, bool is_split) {
  return size == 64 && is_split ? 3 : 2;
}

template <typename T, int kSize, bool kIsSplit>
struct Block {
  // At most 96 KiB, which every such GPU has.
  static constexpr int kKeys = kSize > 128 ? 32 : 64, kStages = 3;
  // The warps that have the same rows. Large heads leave too few keys in a block to share.
  static constexpr int kSharing = kIsSplit && kKeys == 16 * kWarps ? kWarps : 1;
  static constexpr int kRows = kWarps / kSharing * 16, kOwnKeys = kKeys / kSharing;
  static constexpr int kChannels = kSize / kSharing;  // Those that a warp stores.

  using Queries = Fragment[kSize / 16];

  struct Stage {
    gemm::dense::SharedTile<T, kKeys, kSize, true, kThreads> k;
    gemm::dense::SharedTile<T, kSize, kKeys, false, kThreads> v;
  };

  static constexpr int kSharedBytes = kStages * sizeof(Stage);

  // Nothing past the task's last key is read: the tile gets zeros.
  template <typename Tile>
  __device__ static void copy(Tile& tile, const Heads& cache, const Task& task, int first) {
    const T* from =
        cache.at<T>(cache.offset(task.batch, first + Tile::row(0), task.kv_head)) + Tile::column();
    const int n_row = Tile::column() < cache.size ? task.keys.end - first - Tile::row(0) : 0;
    const int step = kThreads * 8 / kSize;  // From one of a thread's rows to the next.
    tile.template copy<true>([&](int i) {
      const gpu::Span<T> span{from, i * step < n_row};
      from += step * cache.token_step;
      return span;
    });
  }

  __device__ static void load_queries(const Attention& work, const Task& task, int first_row,
                                      Queries& q) {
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
  __device__ static void add_mask(const Attention& work, const int64_t (&rows)[2], int first,
                                  int end, float (&scores)[kCount]) {
    const auto add = [&](bool is_bool, FloatType type) {
      Mask mask = work.mask;
      mask.is_bool = is_bool, mask.values.type = type;  // Constants, so the loop has no branch.
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float bias = mask.bias(rows[half_of(i)], min(first + column_of(i), end - 1));
        scores[i] = bias == kHidden ? kHidden : scores[i] * work.scale + bias;
      }
    };
    constexpr FloatType kOwn =
        std::is_same_v<T, Float16> ? FloatType::kFloat16 : FloatType::kBFloat16;
    if (work.mask.is_bool) return add(true, kOwn);
    work.mask.values.type == kOwn ? add(false, kOwn) : add(false, FloatType::kFloat32);
  }

  // Leaves each warp the merged softmax, and the merged sums of its channels in `own`. The same
  // thread of each warp has the same rows and columns. `stage` must be free once all warps are
  // here.
  __device__ static void merge_warps(RunningSoftmax& softmax, float scale,
                                     const float (&sums)[kSize / 2], float (&own)[kChannels / 2],
                                     Stage& stage) {
    __shared__ Pack<4> softmaxes[kWarps][kWarp];
    auto& all = reinterpret_cast<Pack<4>(&)[kWarps][kSize / 8][kWarp]>(stage);
    static_assert(sizeof(all) == sizeof(stage));
    const int warp = gpu::warp_in_block(), lane = gpu::lane();
    __syncthreads();
    softmaxes[warp][lane] = {softmax.tops[0], softmax.tops[1], softmax.totals[0],
                             softmax.totals[1]};
#pragma unroll
    for (int i = 0; i < kSize / 2; i += 4)
      all[warp][i / 4][lane] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    __syncthreads();
    Pack<4> others[kWarps];
    softmax = {};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      others[w] = softmaxes[w][lane];
      softmax.tops[0] = fmaxf(softmax.tops[0], others[w][0]);
      softmax.tops[1] = fmaxf(softmax.tops[1], others[w][1]);
    }
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      float weights[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        weights[half] = fast_exp2((others[w][half] - shift_for(softmax.tops[half])) * scale);
        softmax.totals[half] += weights[half] * others[w][2 + half];
      }
#pragma unroll
      for (int i = 0; i < kChannels / 2; i += 4) {
        const Pack<4> terms = all[w][(warp * kChannels / 2 + i) / 4][lane];
#pragma unroll
        for (int j = 0; j < 4; ++j) own[i + j] += weights[half_of(j)] * terms[j];
      }
    }
  }

  // Stores a warp's sums, as the result or as one part.
  __device__ static void finish(const Attention& work, const Splits& splits, const Task& task,
                                int first_row, int first_channel, RunningSoftmax softmax,
                                float scale, const float (&sums)[kChannels / 2]) {
    softmax.finish();
    const int size = work.v.size - first_channel;
    T* rows[2] = {};
    float factors[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + row_of(half);
      if (row >= task.n_row) continue;
      const Destination to(work, splits, task, row,
                           {softmax.tops[half] * scale, softmax.totals[half]},
                           first_channel + column_of(0) == 0);
      if (task.n_part == 1) {
        rows[half] = work.out.at<T>(to.offset + first_channel), factors[half] = to.factor;
        continue;
      }
      float* part = splits.sums + to.offset + first_channel;
#pragma unroll
      for (int i = 2 * half; i < kChannels / 2; i += 4) {
        if (column_of(i) < size)
          *reinterpret_cast<float2*>(part + column_of(i)) = {sums[i], sums[i + 1]};
      }
    }
    if (task.n_part == 1) store_rows(sums, rows, factors, size);
  }

  __device__ static void fetch(const Attention& work, const Task& task, int first, Stage& stage) {
    if (first < task.keys.end) {
      copy(stage.k, work.k, task, first);
      copy(stage.v, work.v, task, first);
    }
    cute::cp_async_fence();
  }

  __device__ static int first_row_of_warp() { return gpu::warp_in_block() / kSharing * 16; }

  __device__ static void start(const Attention& work, const Task& task, Queries& q, Stage* stages) {
    static_assert(kStages == 3);
    fetch(work, task, task.keys.first, stages[0]);
    load_queries(work, task, first_row_of_warp(), q);
    fetch(work, task, task.keys.first + kKeys, stages[1]);
  }

  // After `start`. The task's keys are one or more parts of `part_size`.
  __device__ static void run(const Attention& work, const Splits& splits, Task task, int part_size,
                             const Queries& q, Stage* stages) {
    const int warp = gpu::warp_in_block(), first_row = first_row_of_warp();
    const int own = warp % kSharing * kOwnKeys;
    const Keys seen[] = {task.seen_by(work, first_row + row_of(0)),
                         task.seen_by(work, first_row + row_of(1))};
    const Keys by_first = task.seen_by(work, first_row),
               by_last = task.seen_by(work, first_row + 15);
    const int64_t mask_rows[] = {task.mask_row(work, first_row + row_of(0)),
                                 task.mask_row(work, first_row + row_of(1))};
    const float scale = work.mask ? 1 : work.scale;

    int block = task.keys.first, at = 0;
    do {
      RunningSoftmax softmax;
      float sums[kSize / 2] = {};
      const int end = block + min(part_size, task.keys.end - block);
      for (; block < end; block += kKeys, at = next(at)) {
        cute::cp_async_wait<kStages - 2>();
        __syncthreads();
        fetch(work, task, block + (kStages - 1) * kKeys, stages[previous(at)]);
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
        if (work.mask) add_mask(work, mask_rows, first, end, scores);
        if (first < by_last.first || first + kOwnKeys > by_first.end)
          hide_unseen(scores, first, seen);
        softmax.weigh(scores, scale);
        softmax.decay(sums);
#pragma unroll
        for (int slice = 0; slice < kOwnKeys / 16; ++slice) {
          const auto weights = bit_cast<Fragment>(gpu::round_to<T>(block_of(scores, slice)));
#pragma unroll
          for (int i = 0; i < kSize / 16; ++i) {
            multiply_add<T>(weights,
                            stages[at].v.template fragment<false>(16 * i, own / 16 + slice),
                            block_of(sums, i));
          }
        }
      }
      if constexpr (kSharing > 1) {
        float merged[kChannels / 2] = {};
        merge_warps(softmax, scale, sums, merged, stages[previous(at)]);
        finish(work, splits, task, 0, warp * kChannels, softmax, scale, merged);
      } else {
        finish(work, splits, task, first_row, 0, softmax, scale, sums);
      }
      ++task.part;
    } while (kIsSplit && block < task.keys.end);
  }

  __device__ static int next(int stage) { return stage == kStages - 1 ? 0 : stage + 1; }
  __device__ static int previous(int stage) { return stage == 0 ? kStages - 1 : stage - 1; }
};

template <typename T, int kSize, bool kIsSplit>
__global__ void __launch_bounds__(kThreads, resident_blocks(kSize, kIsSplit))
    mma_kernel(Attention work, Splits splits, Schedule schedule) {
#if PCO_PTX >= 800
  using Own = Block<T, kSize, kIsSplit>;
  extern __shared__ __align__(128) char memory[];
  auto* stages = reinterpret_cast<typename Own::Stage*>(memory);
  typename Own::Queries q;
  Task task;
  int part_size = kMaxPositions;
  if constexpr (kIsSplit) {
    // Finding a task takes a microsecond, so do it while the previous kernel still runs. That one
    // rarely changes the lengths. If it has, start again.
    bool is_guess = PCO_PTX >= 900 && work.n_batch <= kWarp;
    if (!is_guess) gpu::wait_for_previous_kernel();
#pragma unroll 1
    for (int length = latest_length(work, gpu::lane());; is_guess = false) {
      task = schedule.own_task(work, splits, Own::kRows, length, part_size);
      const int guess = length;
      if (is_guess) {
        gpu::wait_for_previous_kernel();
        length = latest_length(work, gpu::lane());
      }
      if (task.n_part > 0) Own::start(work, task, q, stages);
      if (!__syncthreads_or(length != guess)) break;
      cute::cp_async_wait<0>();
    }
    if (task.n_part == 0) return;
  } else {
    gpu::wait_for_previous_kernel();
    task = Task::at(work, splits, Own::kRows, blockIdx.x);
    Own::start(work, task, q, stages);
  }
  Own::run(work, splits, task, part_size, q, stages);
#endif
}

template <typename T, int kSize, bool kIsSplit>
void launch(Gpu device, const Attention& work, const Splits& splits) {
  using Own = Block<T, kSize, kIsSplit>;
  const auto kernel = mma_kernel<T, kSize, kIsSplit>;
  int64_t blocks = Task::count(work, splits, Own::kRows);
  Schedule schedule{Task::tiles_in_sequence(work, Own::kRows)};
  if (kIsSplit) {
    const int room = gpu::attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    const int resident =
        min(room / (Own::kSharedBytes + kOtherSharedBytes), resident_blocks(kSize, kIsSplit));
    schedule.per_tile = float(resident * gpu::multiprocessors()) / schedule.n_tile;
    blocks = min(blocks, schedule.max_blocks(work));
  }
  gpu::allow_shared_memory(kernel, Own::kSharedBytes);
  gpu::launch(device, {blocks, kThreads, Own::kSharedBytes}, kernel, work, splits, schedule);
}

template <typename T, bool kIsSplit>
void launch_as(Gpu device, const Attention& work, const Splits& splits) {
  const int size = max(work.k.size, work.v.size);
  const auto run = size > 128  ? launch<T, 256, kIsSplit>
                   : size > 64 ? launch<T, 128, kIsSplit>
                               : launch<T, 64, kIsSplit>;
  run(device, work, splits);
}

}  // namespace

void attend_mma(Gpu device, const Attention& work, const Splits& splits) {
  const bool is_bfloat16 = work.q.values.type == FloatType::kBFloat16;
  visit_bool(Splits::applies_to(work), [&](auto is_split) {
    constexpr bool kIsSplit = decltype(is_split)::value;
    (is_bfloat16 ? launch_as<BFloat16, kIsSplit> : launch_as<Float16, kIsSplit>)(device, work,
                                                                                 splits);
  });
}

}  // namespace pco::transformer

#else

void pco::transformer::attend_mma(Gpu, const Attention&, const Splits&) {
  throw DeviceError("this build has no tensor-core kernels");
}

#endif
