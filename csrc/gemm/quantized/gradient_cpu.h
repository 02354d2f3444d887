// The gradient of `x`: rows times a quantized weight that is summed over its rows. The
// multiplications are the limit, or with few rows the decoding.
//
// A block of weights is decoded into the cache. A tile of the result stays in registers while it
// goes down the block, and each step broadcasts one element of each of its rows of `x`.
#pragma once

#include "gemm/quantized/rows_cpu.h"

namespace pco::gemm::quantized {
namespace {

template <typename Isa, typename Decoder>
class Gradient {
 public:
  // The result's columns from `first` to `end`, which are whole runs.
  static void multiply(const PackedProduct& product, int first, int end) {
    Block block;
    // With few rows, the block stays in the L1 cache.
    const int most_depth = product.n_row <= 2 * kTileRows ? kMaxDepth / 8 : kMaxDepth;
    block.step = (most_depth + 1) * kParts;  // Padded, or its runs would share sets of the cache.
    for (int start = 0; start < product.n_row; start += kMostRows) {
      const int end_row = min(start + kMostRows, product.n_row);
      for (int top = 0; top < product.n; top += most_depth) {
        block.depth = min(most_depth, product.n - top), block.adds = top > 0;
        for (int left = first; left < end; left += kBlockRuns * kRun) {
          block.n_run = min((end - left) / kRun, kBlockRuns);
          const Stretch<Isa, Decoder> stretch(product, left, block.n_run * kRun, most_depth);
          for (int i = 0; i < block.depth; ++i)
            stretch.decode(top + i, block.weights + i * kParts, block.step);
          for (int64_t row = start; row < end_row; row += kTileRows) {
            add_rows<kTileRows>(product, block, end_row - row, product.x + row * product.n + top,
                                product.result + row * product.k + left);
          }
        }
      }
    }
    for (int64_t row = 0; row < product.n_row; ++row) {
      for (int left = first; left < end; left += kRun)
        put_in_order(product.result + row * product.k + left);
    }
  }

 private:
  using Floats = typename Isa::Floats;
  static constexpr int kParts = kRun / Isa::kLanes, kTileRows = 6;
  static constexpr int kMaxDepth = 128, kBlockRuns = 16;
  static constexpr int kMostRows = 128 * kTileRows;  // For each decoding of a block.

  struct Block {
    Floats weights[kBlockRuns * (kMaxDepth + 1) * kParts];  // [run, depth, part]
    int step, depth, n_run;
    bool adds;  // Whether the result holds the sums of earlier blocks.
  };

  template <int kRows, int kRuns>
  static void add_tile(const PackedProduct& product, const Block& block, int run, const float* x,
                       float* result) {
    constexpr int kVectors = kRuns * kParts;
    const Floats* weights = block.weights + run * block.step;
    const int64_t n = product.n, k = product.k, step = block.step;
    Floats sums[kRows * kVectors] = {};
#pragma GCC unroll 2
    for (int64_t i = 0; i < block.depth; ++i) {
#pragma GCC unroll 24
      for (int s = 0; s < kRows * kVectors; ++s) {
        const int v = s % kVectors;
        sums[s] = Isa::fma(x[s / kVectors * n + i] - Floats{},
                           weights[v / kParts * step + i * kParts + v % kParts], sums[s]);
      }
    }
    const bool adds = block.adds;
#pragma GCC unroll 24
    for (int s = 0; s < kRows * kVectors; ++s) {
      float* const out = result + s / kVectors * k + run * kRun + s % kVectors * Isa::kLanes;
      Floats sum = {};
      if (adds) std::memcpy(&sum, out, sizeof(sum));
      sum += sums[s];
      std::memcpy(out, &sum, sizeof(sum));
    }
  }

  // As many rows as are left, up to kRows. The sums take three quarters of the registers.
  template <int kRows>
  static void add_rows(const PackedProduct& product, const Block& block, int n_row, const float* x,
                       float* result) {
    if constexpr (kRows > 1) {
      if (n_row < kRows) return add_rows<kRows - 1>(product, block, n_row, x, result);
    }
    constexpr int kRuns = kParts == 1 || kRows == 1 ? 4 : kRows <= 3 ? 2 : 1;
    int run = 0;
    for (; run + kRuns <= block.n_run; run += kRuns)
      add_tile<kRows, kRuns>(product, block, run, x, result);
    for (; run < block.n_run; ++run) add_tile<kRows, 1>(product, block, run, x, result);
  }

  static void put_in_order(float* run) {
    float lanes[kRun];
    std::memcpy(lanes, run, sizeof(lanes));
#pragma GCC unroll 16
    for (int lane = 0; lane < kRun; ++lane)
      run[column_of(lane, Decoder::kBits)] = lanes[lane] * Decoder::kFactor;
  }
};

template <typename Isa>
void multiply_gradient(const PackedProduct& product, int first, int end) {
  visit_decoder<Isa>(product.b.element, [&](auto decoder) {
    Gradient<Isa, decltype(decoder)>::multiply(product, first, end);
  });
}

}  // namespace
}  // namespace pco::gemm::quantized
