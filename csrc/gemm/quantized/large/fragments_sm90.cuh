// Moves a consumer's weights from a stage into wgmma's first operand, and its sums to shared
// memory.
//
// A warp has 16 of the tile's columns, and a thread two of them. A fragment is 16 elements along K
// of each. Its four pairs are of the first and the second column, and then again 8 elements on.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "gemm/quantized/large/stages_sm90.cuh"

namespace pco::gemm::quantized::large {

using Fragment = uint32_t[4];

// Four matrices of 8 x 8 16-bit elements. Each lane names one row.
template <bool kTransposes>
__device__ inline void load_matrices(const uint4& row, Fragment& to) {
  using Load = std::conditional_t<kTransposes, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Load::copy(reinterpret_cast<const cute::uint128_t&>(row), to[0], to[1], to[2], to[3]);
}

// Both forms have these members:
//
//   load(stage, half)              a thread's codes and factors for a half of the stage
//   decode(loaded, i, to)          the first or the second of their fragments
//   load_low_rank(stage, to)       the fragment of a step of the low-rank product
//   round(sums)                    a thread's sums of 16 rows, as `store` takes them
//   store(rounded, first, to)      writes those from row `first` on
template <typename T, typename Decoder, Form kForm>
class Fragments;

template <typename T, typename Decoder>
class Fragments<T, Decoder, Form::kPlain> {
  using Own = Stage<Decoder::kBits, Form::kPlain>;

 public:
  __device__ explicit Fragments(uint32_t warp) : warp_(warp) {}

  // One from each half of the consumer's, which makes them a gate and its up.
  __device__ uint32_t column(int i) const {
    return warp_ / kWarps * kBox + kBox / 2 * i + warp_ % kWarps * 8 + gpu::lane() / 4;
  }

  // For each column, the words that hold the thread's four pairs.
  struct Loaded {
    gpu::Vector<T> codes[2];
    uint32_t factors[2];
  };

  __device__ Loaded load(const Own& stage, int half) const {
    Loaded own;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto vector = [&](int v) {  // The swizzle repeats after 8 rows.
        return &swizzled<Own::kVectors>(stage.weights, column(0), v) + kBox / 2 * Own::kVectors * i;
      };
      if constexpr (Decoder::kBits == 4) {
        own.codes[i] = bit_cast<gpu::Vector<T>>(*vector(half));
      } else {
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const auto* words = reinterpret_cast<const uint32_t*>(vector(2 * half + w / 2));
          own.codes[i].words[w] = words[w % 2 * 2 + gpu::lane() % 4 / 2];
        }
      }
      own.factors[i] = stage.factors[half][column(i)];
    }
    return own;
  }

  __device__ void decode(const Loaded& own, int run, Fragment& to) const {
    const uint32_t selector = Decoder::selector(gpu::lane() % (16 / Decoder::kBits));
#pragma unroll
    for (int n = 0; n < 4; ++n)
      to[n] = Decoder::decode(own.codes[n % 2].words[2 * run + n / 2], 0, selector,
                              own.factors[n % 2], run);
  }

  // Each box is 16 ranks by 32 columns.
  __device__ void load_low_rank(const Own& stage, Fragment& to) const {
    const uint32_t box = warp_ / kWarps * 2 + gpu::lane() / 8 % 2;
    const uint32_t row = box * kRanks + gpu::lane() / 16 * 8 + gpu::lane() % 8;
    load_matrices<true>(swizzled<4>(stage.weights, row, warp_ % kWarps), to);
  }

  __device__ static gpu::Vector<T> round(const float* s) {
    return gpu::round_to<T>({s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]});
  }

  __device__ void store(const gpu::Vector<T>& rounded, int first, uint4* to) const {
    const uint32_t row = gpu::lane() / 16 * 8 + gpu::lane() % 8;
    store_transposed(rounded,
                     swizzled<8>(to + 8 * first, row, gpu::lane() / 8 % 2 * 4 + warp_ % kWarps));
  }

  // Both steps at once for the SwiGLU of 32 rows, whose result has half the columns.
  __device__ void store_swiglu(const float* sums, int first, uint4* to) const {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const gpu::Vector<T> own = round(sums + i / 4 * 8);
      const auto get = [&](int j) {
        return static_cast<float>(own.get(i % 4 / 2 * 4 + i % 2 + j));
      };
      values[i] = activate<Activation::kSwiGlu>(get(0), get(2)).value;
    }
    store_transposed(gpu::round_to<T>(values),
                     swizzled<4>(to + 4 * first, gpu::lane(), warp_ % kWarps));
  }

 private:
  __device__ static void store_transposed(const gpu::Vector<T>& matrices, uint4& row) {
    const auto& [w0, w1, w2, w3] = matrices.words;
    cute::SM90_U16x8_STSM_T::copy(w0, w1, w2, w3, reinterpret_cast<cute::uint128_t&>(row));
  }

  uint32_t warp_;  // Among both consumers.
};

// A pair is now one code from each of two rows. A transposing ldmatrix gives a thread 16 bits of
// both, and so its two columns are neighbours. In 4 bits, two warps share those.
template <typename T, typename Decoder>
class Fragments<T, Decoder, Form::kTransposed> {
  static constexpr int kBits = Decoder::kBits;
  using Own = Stage<kBits, Form::kTransposed>;

 public:
  __device__ explicit Fragments(uint32_t warp) : warp_(warp) {}

  struct Loaded {
    Fragment codes;
    uint2 factors[4];
  };

  __device__ Loaded load(const Own& stage, int half) const {
    Loaded own;
    const uint4& first = swizzled<Own::kVectors>(stage.weights, gpu::lane(), warp_ * kBits / 8);
    load_matrices<true>((&first)[32 * Own::kVectors * half], own.codes);
    const auto* factors = reinterpret_cast<const uint2*>(&stage.factors[warp_ / 2][32 * half]);
#pragma unroll
    for (int i = 0; i < 4; ++i) own.factors[i] = factors[4 * i + gpu::lane() % 4];
    return own;
  }

  __device__ void decode(const Loaded& own, int which, Fragment& to) const {
    const uint32_t run = first_column(gpu::lane() / 4) / kRun % 2;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int rows = 2 * which + n / 2;
      to[n] = Decoder::decode_down(own.codes[rows], warp_ % 2, n % 2, own.factors[rows], run);
    }
  }

  // Each box is 32 columns by 16 ranks.
  __device__ void load_low_rank(const Own& stage, Fragment& to) const {
    const uint32_t column = first_column(gpu::lane() % 8) + gpu::lane() / 8 % 2;
    load_matrices<false>(swizzled<2>(stage.weights, column, gpu::lane() / 16), to);
  }

  __device__ static gpu::Vector<T> round(const float* s) {
    return gpu::round_to<T>({s[0], s[2], s[1], s[3], s[4], s[6], s[5], s[7]});
  }

  __device__ void store(const gpu::Vector<T>& rounded, int first, uint4* to) const {
    const uint32_t word = first_column(gpu::lane() / 4) % kBox / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t row = gpu::lane() % 4 * 2 + i % 2;
      uint4& own = swizzled<8>(to + 8 * (first + i / 2 * 8), row, word / 4);
      reinterpret_cast<uint32_t*>(&own)[word % 4] = rounded.words[i];
    }
  }

 private:
  __device__ uint32_t first_column(uint32_t quad) const {
    return kBits == 8 ? 16 * warp_ + 2 * quad : warp_ / 2 * 32 + 4 * quad + warp_ % 2 * 2;
  }

  uint32_t warp_;
};

}  // namespace pco::gemm::quantized::large
