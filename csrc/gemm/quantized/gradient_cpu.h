// The gradient of `x`: rows times a quantized weight that is summed over its rows. The
// multiplications are the limit, or with few rows the decoding.
#pragma once

#include "gemm/quantized/rows_cpu.h"

namespace pco::gemm::quantized {
namespace {

constexpr int kMaxStreamedRows = 4;

// Turns the lanes of the result's runs into columns, and applies the decoder's factor.
template <typename Decoder>
void put_in_order(const PackedProduct& product, int first, int end) {
  for (int64_t row = 0; row < product.n_row; ++row) {
    for (int left = first; left < end; left += kRun) {
      float lanes[kRun], *const run = product.result + row * product.k + left;
      std::memcpy(lanes, run, sizeof(lanes));
#pragma GCC unroll 16
      for (int lane = 0; lane < kRun; ++lane)
        run[column_of(lane, Decoder::kBits)] = lanes[lane] * Decoder::kFactor;
    }
  }
}

// For a few rows, as an expert often has. The result stays in the cache while the weight's rows
// pass, several at a time. Scales go into `x`, so a sum may overflow before the true one does.
// kGroupRuns is as in kernel_cpu.h.
template <typename Isa, typename Decoder, int kGroupRuns, int kRows = kMaxStreamedRows>
void stream_gradient(const PackedProduct& product, int first, int end) {
  if constexpr (kRows > 1) {
    if (product.n_row < kRows)
      return stream_gradient<Isa, Decoder, kGroupRuns, kRows - 1>(product, first, end);
  }
  using Floats = typename Isa::Floats;
  constexpr int kParts = kRun / Isa::kLanes, kDepth = 4;
  const int64_t n = product.n, k = product.k, first_run = first / kRun, end_run = end / kRun;
  const int64_t group_runs = kGroupRuns ? kGroupRuns : product.b.group_size / kRun;
  const int64_t row_bytes = k / kRun * Row<Decoder>::kRunBytes;
  const float* const byte_scales = product.byte_scales;
  const ScaleType scale_type = product.b.scale_type;
  if (kGroupRuns && !byte_scales) __builtin_unreachable();  // It spares the loop a branch.
  float* const result = product.result;
  for (int m = 0; m < kRows; ++m) std::fill(result + m * k + first, result + m * k + end, 0.0f);
  for (int64_t top = 0; top < n; top += kDepth) {
    Row<Decoder> rows[kDepth];
    Floats x[kDepth][kRows];
    for (int d = 0; d < kDepth; ++d) {  // Past its end, the last row meets zeros.
      rows[d] = Row<Decoder>(product, min(top + d, n - 1));
      for (int m = 0; m < kRows; ++m)
        x[d][m] = (top + d < n ? product.x[m * n + top + d] : 0) - Floats{};
    }
    for (int64_t group = first_run / group_runs, run = first_run; run < end_run; ++group) {
      typename Decoder::Scale unscaled[kDepth];
      Floats scaled_x[kDepth][kRows];
#pragma GCC unroll 4
      for (int d = 0; d < kDepth; ++d) {
        const auto [scale, zero] = rows[d].group(scale_type, byte_scales, group);
        unscaled[d] = rows[d].prepare({1, zero});
#pragma GCC unroll 4
        for (int m = 0; m < kRows; ++m) scaled_x[d][m] = x[d][m] * scale;
      }
      const int64_t n_run = kGroupRuns ? kGroupRuns : min((group + 1) * group_runs, end_run) - run;
      for (int64_t left = n_run; left > 0; --left, ++run) {
        const auto place = [&](int s) {
          return result + s / kParts * k + run * kRun + s % kParts * Isa::kLanes;
        };
        Floats sums[kRows * kParts];
#pragma GCC unroll 8
        for (int s = 0; s < kRows * kParts; ++s) std::memcpy(&sums[s], place(s), sizeof(Floats));
        // Each run prefetches for one of the next kDepth rows, in turn.
        rows[0].prefetch(run, (kDepth + (run & (kDepth - 1))) * row_bytes);
#pragma GCC unroll 8
        for (int i = 0; i < kDepth * kParts; ++i) {
          const int d = i / kParts, part = i % kParts;
          const Floats values = Decoder::decode(rows[d].codes(run), part, unscaled[d]);
#pragma GCC unroll 4
          for (int m = 0; m < kRows; ++m)
            sums[m * kParts + part] = Isa::fma(values, scaled_x[d][m], sums[m * kParts + part]);
        }
#pragma GCC unroll 8
        for (int s = 0; s < kRows * kParts; ++s) std::memcpy(place(s), &sums[s], sizeof(Floats));
      }
    }
  }
  put_in_order<Decoder>(product, first, end);
}

// A block of weights is decoded into the cache. A tile of the result stays in registers while it
// goes down the block, and each step broadcasts one element of each of its rows of `x`.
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
    put_in_order<Decoder>(product, first, end);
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
};

template <typename Isa>
void multiply_gradient(const PackedProduct& product, int first, int end) {
  const auto in_blocks = [&](int left, int right) {
    visit_decoder<Isa>(product.b.element, [&](auto decoder) {
      Gradient<Isa, decltype(decoder)>::multiply(product, left, right);
    });
  };
  if (product.n_row > kMaxStreamedRows) return in_blocks(first, end);
  visit_decoder<Isa, /*kIsExact=*/false>(product.b.element, [&](auto decoder) {
    using Decoder = decltype(decoder);
    if constexpr (Decoder::kBits == 4 && !Decoder::kIsInteger) {
      visit_fp4_group_runs(product, [&](auto runs) {
        stream_gradient<Isa, Decoder, decltype(runs)::value>(product, first, end);
      });
    } else {
      stream_gradient<Isa, Decoder, 0>(product, first, end);
    }
  });
  // Sums that may have overflowed early are done again in blocks. That goes run by run, so that the
  // bits do not depend on how threads share the columns.
  for (int left = first; left < end; left += kRun) {
    if (!are_finite(product, product.k, left, left + kRun)) in_blocks(left, left + kRun);
  }
}

}  // namespace
}  // namespace pco::gemm::quantized
