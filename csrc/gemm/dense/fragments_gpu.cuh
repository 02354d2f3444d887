// The operands of mma.sync: their tiles in shared memory, and their fragments in registers.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "gpu/vector_access.cuh"

namespace pco::gemm::dense {

// A warp's 16 rows of `a`, or 16 columns of `b`, over a slice of 32 bytes of K.
struct Fragment {
  uint32_t words[4];
};

template <typename T>
constexpr int kFragmentK = 32 / sizeof(T);

// `kSpan` rows of `a`, or columns of `b`, over `kTileK` elements of K. They are laid out
// as in global memory, with K along the rows or down the columns.
template <typename T, int kSpan, int kTileK, bool kIsKMajor, int kThreads>
class alignas(128) SharedTile {
  static constexpr int kSize = gpu::Vector<T>::kSize;
  static constexpr int kRows = kIsKMajor ? kSpan : kTileK, kColumns = kIsKMajor ? kTileK : kSpan;
  static constexpr int kVectors = kColumns / kSize;

 public:
  // A thread copies this many vectors, all from the same column.
  static constexpr int kCopies = kRows * kVectors / kThreads;
  static_assert(kCopies > 0 && kThreads % kVectors == 0);

  __device__ static int row(int i) { return threadIdx.x / kVectors + i * (kThreads / kVectors); }
  __device__ static int column() { return threadIdx.x % kVectors * kSize; }

  // It calls `span_of` once for each i, in order.
  template <bool kAligned, typename SpanOf>
  __device__ void copy(SpanOf span_of) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const gpu::Span<T> span = span_of(i);
      T* to = &data_[row(i)][swizzled(row(i % kPatterns), column())];
      if constexpr (kAligned) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
            *reinterpret_cast<const uint4*>(span.data), *reinterpret_cast<uint4*>(to),
            span.count > 0);
      } else {
#pragma unroll 1
        for (int j = 0; j < kSize; ++j) to[j] = j < span.count ? span.data[j] : T{};
      }
    }
  }

  // Each word is a quarter: half of the 16 by half of the slice. mma.sync takes those of `a` and
  // `b` in different orders.
  template <bool kIsA>
  __device__ Fragment fragment(int first, int slice) const {
    const auto at = [&](int quarter, int along_span, int along_k) {
      const int i = first + (kIsA ? quarter % 2 : quarter / 2) * 8 + along_span;
      const int k = (2 * slice + (kIsA ? quarter / 2 : quarter % 2)) * kSize + along_k;
      return kIsKMajor ? &data_[i][swizzled(along_span, k)] : &data_[k][swizzled(along_k, i)];
    };
    const int lane = gpu::lane();
    Fragment loaded;
    auto& [w0, w1, w2, w3] = loaded.words;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int q = 0; q < 4; ++q) loaded.words[q] = bit_cast<uint32_t>(*at(q, lane / 4, lane % 4));
    } else {
      using Load = std::conditional_t<kIsKMajor, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
      const T* row = kIsKMajor ? at(lane / 8, lane % 8, 0) : at(lane / 8, 0, lane % 8);
      Load::copy(*reinterpret_cast<const cute::uint128_t*>(row), w0, w1, w2, w3);
    }
    return loaded;
  }

 private:
  // Swaps the vectors of a row, so that the rows of a fragment lie in different banks. The pattern
  // repeats after 8 rows, or after 4 for float32 with K down the columns. Padding the
  // rows instead makes cp.async a tenth slower.
  __device__ static int swizzled(uint32_t row, int column) {
    const uint32_t flips =
        !kIsKMajor && sizeof(T) == 4 ? row % 4 * 2 : row % 8 / max(8 / kVectors, 1);
    return column ^ flips * kSize;
  }
  static constexpr int kPeriod = !kIsKMajor && sizeof(T) == 4 ? 4 : 8;
  static constexpr int kPatterns = max(kPeriod / (kThreads / kVectors), 1);  // In a thread's rows.
  static_assert(kPatterns * kThreads / kVectors % kPeriod == 0);

  T data_[kRows][kColumns];
};

// Adds to the sums of 8 of the 16 columns of `b`.
template <typename Mma>
__device__ inline void mma(const Fragment& a, const Fragment& b, int half, float* sums) {
  Mma::fma(sums[0], sums[1], sums[2], sums[3], a.words[0], a.words[1], a.words[2], a.words[3],
           b.words[2 * half], b.words[2 * half + 1], sums[0], sums[1], sums[2], sums[3]);
}

// Splits float32 numbers into two parts that TF32 can hold.
__device__ inline void split(const Fragment& whole, Fragment& high, Fragment& low) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high.words[i]) : "r"(whole.words[i]));
    low.words[i] =
        __float_as_uint(__uint_as_float(whole.words[i]) - __uint_as_float(high.words[i]));
  }
}

// Three TF32 products give float32's precision. Tensor cores truncate their sums, so the running
// sum is kept outside them.
template <typename T>
__device__ inline void multiply_add(const Fragment& a, const Fragment& b, float (&sums)[8]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(a, b, half, sums + 4 * half);
    } else if constexpr (std::is_same_v<T, Float16>) {
      mma<cute::SM80_16x8x16_F32F16F16F32_TN>(a, b, half, sums + 4 * half);
    } else {
      using Mma = cute::SM80_16x8x8_F32TF32TF32F32_TN;
      Fragment a_high, a_low, b_high, b_low;
      split(a, a_high, a_low);
      split(b, b_high, b_low);
      float terms[4] = {};
      mma<Mma>(a_low, b_high, half, terms);
      mma<Mma>(a_high, b_low, half, terms);
      mma<Mma>(a_high, b_high, half, terms);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * half + i] += terms[i];
    }
  }
}

// Rounds a warp's 16 by 16 sums, and stores them.
template <typename T, int kPitch>
__device__ inline void store_sums(const float (&sums)[8], T (*matrix)[kPitch], int top, int left) {
  struct alignas(2 * sizeof(T)) Two {
    T first, second;
  };
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    T* to = &matrix[top + q % 2 * 8 + gpu::lane() / 4][left + q / 2 * 8 + gpu::lane() % 4 * 2];
    *reinterpret_cast<Two*>(to) = {static_cast<T>(sums[2 * q]), static_cast<T>(sums[2 * q + 1])};
  }
}

}  // namespace pco::gemm::dense
