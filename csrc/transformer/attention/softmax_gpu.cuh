// The running softmax of a warp's 16 rows, in the registers of tensor cores. mma.sync and wgmma lay
// out their sums alike: of each 16 columns a thread has 8 numbers, 4 in each of its two rows.
#pragma once

#include "gpu/vector.cuh"
#include "transformer/attention/attention.h"

namespace pco::transformer {

// Which of the thread's two rows its i-th number is in, and in which column.
__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ inline int column_of(int i) { return i / 4 * 8 + i % 2 + gpu::lane() % 4 * 2; }
__device__ inline int row_of(int half) { return half * 8 + gpu::lane() / 4; }

// One instruction. Unlike exp2f, it gives 0 in place of a subnormal.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Hides the scores, of the keys from `first_key` on, that are outside each row's range.
template <int kCount>
__device__ inline void hide_unseen(float (&scores)[kCount], int first_key, const Keys (&seen)[2]) {
  const int own = first_key + column_of(0);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int column = i / 4 * 8 + i % 2;
    const Keys keys = seen[half_of(i)];
    if (column < keys.first - own || column >= keys.end - own) scores[i] = kHidden;
  }
}

struct RunningSoftmax {
  float tops[2] = {kHidden, kHidden};
  float totals[2] = {};  // Of this thread's columns alone, until `finish`.
  float decays[2];

  // Turns each score into 2^((score - top) * scale). One instruction scales and subtracts, except
  // for large scores, where the rounding of `top * scale` would show, and at last overflow.
  static constexpr float kLargeScore = 256;
  template <int kCount>
  __device__ void weigh(float (&scores)[kCount], float scale) {
    float next[2] = {tops[0], tops[1]}, shifts[2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) next[half_of(i)] = fmaxf(next[half_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      next[half] = fmaxf(next[half], gpu::shuffle_xor(next[half], 1));
      next[half] = fmaxf(next[half], gpu::shuffle_xor(next[half], 2));
      shifts[half] = shift_for(next[half]);
      decays[half] = fast_exp2((tops[half] - shifts[half]) * scale);
      tops[half] = next[half], totals[half] *= decays[half];
    }
    if (fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) * scale > kLargeScore) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= shifts[half_of(i)];
      shifts[0] = shifts[1] = 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -shifts[half_of(i)] * scale));
      totals[half_of(i)] += scores[i];
    }
  }

  // Brings the sums from before the last `weigh` to its scale.
  template <int kCount>
  __device__ void decay(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= decays[half_of(i)];
  }

  __device__ void finish() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      totals[half] += gpu::shuffle_xor(totals[half], 1);
      totals[half] += gpu::shuffle_xor(totals[half], 2);
    }
  }
};

// The numbers of the i-th 16 columns.
template <int kCount>
__device__ inline auto block_of(float (&numbers)[kCount], int i) -> float (&)[8] {
  return reinterpret_cast<float (&)[8]>(numbers[8 * i]);
}

// Stores each of the thread's two rows that is not null, times its factor.
template <typename T, int kCount>
__device__ inline void store_rows(const float (&sums)[kCount], T* const (&rows)[2],
                                  const float (&factors)[2], int size) {
#pragma unroll
  for (int first = 0; first < kCount; first += 8) {
    float block[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) block[i] = sums[first + i] * factors[half_of(i)];
    const gpu::Vector<T> pairs = gpu::round_to<T>(block);
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int column = column_of(first + 2 * w);
      if (!rows[w % 2] || column >= size) continue;
      *reinterpret_cast<uint32_t*>(rows[w % 2] + column) = pairs.words[w];
    }
  }
}

}  // namespace pco::transformer
