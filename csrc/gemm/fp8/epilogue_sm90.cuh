// The epilogue of wgmma_sm90.cu, in registers. A warp has 16 whole rows of the tile, so a thread
// holds the gate and up of its columns, and four lanes hold a group of the activation.
#pragma once

#include "gemm/fp8/stages_sm90.cuh"

namespace pco::gemm::fp8 {

// Of each 8 columns, a thread has two neighbours in one row, and the same two 8 rows below.
using Sums = float[kTileN / 2];

template <typename T>
class WarpEpilogue {
 public:
  // `tile` has the warp's rows.
  __device__ WarpEpilogue(const Tiled& work, const Tile& tile, WarpRows& staged)
      : work_(work), own_(work.epilogue), tile_(tile), staged_(staged) {}

  __device__ void run(Sums& sums) const {
    if (own_.bias[0].base) add_bias(sums);
    T* const out = own_.out.of<T>(0);
    if (!own_.gated) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store(rounded(sums + half * kOwn), out, own_.n_out, (2 * tile_.column + half) * kGroup);
      return;
    }
    const int left = tile_.column * kGroup;
    if (T* const kept = static_cast<T*>(own_.projections)) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store(rounded(sums + half * kOwn), kept + half * own_.up_offset, own_.pitch, left);
    }
    Half activated;
    visit_activation(own_.activation, [&](auto kind) {
      float values[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i)
        values[i] = activate<decltype(kind)::value>(sums[i], sums[kOwn + i]).value;
      activated = rounded(values);
    });
    own_.out_scales ? quantize(activated, left) : store(activated, out, own_.n_out, left);
  }

 private:
  static constexpr int kOwn = kTileN / 4;  // A thread's sums in a half of the tile.

  struct Half {
    gpu::Vector<T> blocks[kOwn / 8];  // Each is of 16 columns.
  };

  __device__ static Half rounded(const float* values) {
    Half half;
#pragma unroll
    for (int i = 0; i < kOwn / 8; ++i) {
      const float* v = values + 8 * i;
      half.blocks[i] = gpu::round_to<T>({v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]});
    }
    return half;
  }

  __device__ void add_bias(Sums& sums) const {
#pragma unroll
    for (int box = 0; box < kTileN / kBox; ++box) {
      const Tiled::Source from = work_.source(tile_, box * kBox);
      const T* bias = own_.bias[from.part].of<T>(tile_.expert);
      const int first = from.row + gpu::lane() % 4 * 2, last = work_.width_of(from.part) - 1;
#pragma unroll
      for (int i = 0; i < kBox / 2; ++i)
        sums[box * kBox / 2 + i] += static_cast<float>(bias[min(first + i / 4 * 8 + i % 2, last)]);
    }
  }

  // Writes what is staged to the tile's rows of a matrix, from column `left` on.
  template <typename Unit>
  __device__ void flush(Unit* matrix, int pitch, int left) const {
    const int v = gpu::lane() % 8, column = left + v * (gpu::kVectorBytes / sizeof(Unit));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * i + gpu::lane() / 8;
      const uint4 vector = staged_[row][v ^ row % 8];
      if (row < tile_.rows.count && column < own_.n_out)
        *reinterpret_cast<uint4*>(matrix + int64_t{tile_.rows.first + row} * pitch + column) =
            vector;
    }
    __syncwarp();
  }

  __device__ void store(const Half& half, T* matrix, int pitch, int left) const {
#pragma unroll
    for (int i = 0; i < kOwn / 8; ++i) {
      const auto& [w0, w1, w2, w3] = half.blocks[i].words;
      uint4& to = staged_[gpu::lane() % 16][(i % 4 * 2 + gpu::lane() / 16) ^ gpu::lane() % 8];
      cute::SM90_U32x4_STSM_N::copy(w0, w1, w2, w3, reinterpret_cast<cute::uint128_t&>(to));
      if (i % 4 == 3) flush(matrix, pitch, left + i / 4 * kBox);
    }
  }

  // As `quantize` does with the rounded activation.
  __device__ void quantize(const Half& half, int left) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      uint32_t pair = 0;
#pragma unroll
      for (int i = 0; i < kOwn / 8; ++i) {
        const auto& words = half.blocks[i].words;
        if (left + 16 * i >= own_.n_out) continue;
        pair = __vmaxu2(pair, __vmaxu2(words[lower] & 0x7fff7fff, words[2 + lower] & 0x7fff7fff));
      }
      for (int distance = 1; distance < 4; distance *= 2)
        pair = __vmaxu2(pair, gpu::shuffle_xor(pair, distance));
      const T largest = bit_cast<T>(static_cast<uint16_t>(max(pair >> 16, pair & 0xffff)));
      const formats::Scaling<ScaleType::kFloat32> scaling(formats::magnitude_bits(largest),
                                                          formats::kE4M3Largest);
      const int row = gpu::lane() / 4 + 8 * lower;
      if (gpu::lane() % 4 == 0 && row < tile_.rows.count) {
        own_.out_scales[(tile_.rows.first + row) * work_.column_tiles.value() + tile_.column] =
            scaling.scale;
      }
#pragma unroll
      for (int i = 0; i < kOwn / 4; ++i) {
        const auto scaled = [&](int j) {
          const float value = static_cast<float>(half.blocks[i / 2].get(i % 2 * 4 + 2 * lower + j));
          return value * scaling.boost * scaling.multiplier;
        };
        auto* to = reinterpret_cast<uint16_t*>(&staged_[row][i / 2 ^ row % 8]);
        to[i % 2 * 4 + gpu::lane() % 4] = round_to_e4m3(scaled(0), scaled(1));
      }
    }
    flush(own_.out.of<uint8_t>(0), own_.n_out, left);
  }

  __device__ static uint16_t round_to_e4m3(float low, float high) {
    uint16_t codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
  }

  const Tiled& work_;
  const Epilogue& own_;
  const Tile& tile_;
  WarpRows& staged_;
};

}  // namespace pco::gemm::fp8
