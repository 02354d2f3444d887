// Many rows times quantized weights, for AVX2, whose 16 registers cannot hold both a decoder and a
// full tile of sums. The multiplications are the limit.
//
// A block of weights is decoded into the L2 cache, in the order in which it is stored. Its elements
// are broadcast against a panel of `x`, which has its rows in the lanes and stays in the L1 cache.
#pragma once

#include "gemm/quantized/avx2_cpu.h"
#include "gemm/quantized/rows_cpu.h"

namespace pco::gemm::quantized {
namespace {

constexpr int kTileRows = 4, kBlockRows = 64, kBlockDepth = 256;
constexpr int kMostVectors = 48;  // Of rows of `x`, for each decoding of a block.

// The vectors of the next panel, if `left` remain. A panel of one would leave the CPU half idle.
constexpr int panel_vectors(int left) { return left == 4 ? 2 : min(left, 3); }

struct PanelBlock {
  alignas(32) float weights[kBlockRows][kBlockDepth];
  Avx2::Floats sums[kBlockRows][kMostVectors];
};

template <int kVectors>
void add_panel(PanelBlock& block, int n_row, int depth, const float* panel, int vector) {
  const auto* x = reinterpret_cast<const Avx2::Floats*>(panel);
  for (int top = 0; top < n_row; top += kTileRows) {
    const auto* weights = block.weights + top;
    Avx2::Floats sums[kTileRows * kVectors] = {};
#pragma GCC unroll 4
    for (int64_t i = 0; i < depth; ++i) {
#pragma GCC unroll 12
      for (int s = 0; s < kTileRows * kVectors; ++s) {
        sums[s] = Avx2::fma(_mm256_set1_ps(weights[s / kVectors][i]),
                            x[i * kVectors + s % kVectors], sums[s]);
      }
    }
#pragma GCC unroll 12
    for (int s = 0; s < kTileRows * kVectors; ++s) {
      block.sums[top + s / kVectors][vector + s % kVectors] += sums[s];
    }
  }
}

template <typename Decoder>
void multiply_blocks(const PackedProduct& product, int first, int end) {
  PanelBlock block;
  const int64_t k = product.k;
  const int all_vectors = ceil_div(product.n_row, 8);
  for (int start = 0; start < all_vectors; start += kMostVectors) {
    const int n_vector = min(all_vectors - start, kMostVectors);
    for (int top = first; top < end; top += kBlockRows) {
      const int n_row = min(kBlockRows, end - top);
      for (auto& sums : block.sums) std::memset(sums, 0, n_vector * sizeof(sums[0]));
      for (int left = 0; left < k; left += kBlockDepth) {
        const int depth = min<int64_t>(kBlockDepth, k - left);
        const Stretch<Avx2, Decoder> stretch(product, left, depth, kBlockRows);
        // The rows that fill up the last tile repeat the last one.
        for (int r = 0; r < ceil_div(n_row, kTileRows) * kTileRows; ++r) {
          auto* const out = reinterpret_cast<Avx2::Floats*>(block.weights[r]);
          stretch.decode(top + min(r, n_row - 1), out, stretch.kParts);
        }
        for (int v = 0, own; v < n_vector; v += own) {
          own = panel_vectors(n_vector - v);
          const auto add = own == 3 ? add_panel<3> : own == 2 ? add_panel<2> : add_panel<1>;
          add(block, n_row, depth, product.x + 8 * ((start + v) * k + int64_t{left} * own), v);
        }
      }
      for (int m = 0; m < min(8 * n_vector, product.n_row - 8 * start); ++m) {
        float* result = product.result + int64_t{8 * start + m} * product.n + top;
        for (int r = 0; r < n_row; ++r) {
          result[r] = reinterpret_cast<const float*>(block.sums[r])[m] * Decoder::kFactor;
        }
      }
    }
  }
}

void multiply_panels(const PackedProduct& product, int first, int end) {
  visit_decoder<Avx2>(product.b.element, [&](auto decoder) {
    multiply_blocks<decltype(decoder)>(product, first, end);
  });
}

// Each panel is [K, its rows], with the columns of a run in the order of `column_of`. The rows that
// fill up the last vector repeat the last one.
template <typename T, int kBits>
void pack_vector(const T* x, int n_row, int64_t k, int pitch, float* __restrict to) {
  const T* rows[8];
  for (int lane = 0; lane < 8; ++lane) rows[lane] = x + min(lane, n_row - 1) * k;
  for (int64_t left = 0; left < k; left += kRun) {
    Avx2::Floats squares[2][8];
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i)
      squares[i / 8][i % 8] = cpu::Avx2::load(rows[i % 8] + left + i / 8 * 8);
    Avx2::transpose(squares[0]), Avx2::transpose(squares[1]);
#pragma GCC unroll 16
    for (int i = 0; i < kRun; ++i) {
      const int column = column_of(i, kBits);
      _mm256_store_ps(to + (left + i) * pitch, squares[column / 8][column % 8]);
    }
  }
}

void pack_panels(const Product& product, Rows rows, float* packed) {
  const int64_t k = product.k;
  const int all_vectors = ceil_div(rows.count, 8);
  const bool has_nibbles = formats::encoding_of(product.b[0].element).bits() == 4;
  visit_up_to_float32(product.type, [&](auto element) {
    using T = decltype(element);
    cpu::parallel_for(all_vectors, 8 * k * sizeof(float), [&](int first, int end) {
      for (int vector = first; vector < end; ++vector) {
        const int start = vector - vector % kMostVectors;
        const int last = min(start + kMostVectors, all_vectors);
        int panel = start, own;
        while (panel + (own = panel_vectors(last - panel)) <= vector) panel += own;
        (has_nibbles ? pack_vector<T, 4>
                     : pack_vector<T, 8>)(product.a_data<T>() + (rows.first + 8 * vector) * k,
                                          rows.count - 8 * vector, k, 8 * own,
                                          packed + 8 * (panel * k + vector - panel));
      }
    });
  });
}

}  // namespace
}  // namespace pco::gemm::quantized
