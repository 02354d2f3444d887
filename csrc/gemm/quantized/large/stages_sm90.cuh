// What the warps of wgmma_sm90.cu share: the tile's sizes, and the ring of stages.
#pragma once

#include "gemm/quantized/decoders_gpu.cuh"
#include "gemm/sm90/tile_queue_sm90.cuh"

namespace pco::gemm::quantized::large {

using gpu::kWarp;

constexpr int kTileN = kConsumers * kBox, kTileK = kBox, kStages = 5, kProducers = 2;
constexpr int kWarps = kWarpgroup / kWarp;
constexpr int kRanks = 16;  // Of a step of the low-rank product.

// A step's weights, as they are stored: each of their rows is a column of the tile, or in
// Form::kTransposed an element of K. Each producer warp loads a quarter of the rows.
template <Form kForm>
struct Slab {
  static constexpr int kRows = kForm == Form::kPlain ? kTileN : kTileK;
  static constexpr int kCodes = kTileN * kTileK / kRows, kScales = kCodes / kScaledColumns;
};

// Rows of `kVectors` vectors, with TMA's swizzle: vector v of the i-th 128 bytes lies at v ^ i.
template <int kVectors, typename Vector>
__device__ inline Vector& swizzled(Vector* rows, uint32_t row, uint32_t v) {
  return rows[row * kVectors + (v ^ row * kVectors / 8 % kVectors)];
}

template <int kBits, Form kForm>
struct alignas(1024) Stage {
  static constexpr int kVectors = Slab<kForm>::kCodes * kBits / 128;  // In a row of codes.

  uint4 a[kTallRows][8];  // After a tile's steps, the consumers get stages for their results.
  uint4 weights[Slab<kForm>::kRows * kVectors];  // Codes, or a part of the low-rank `b`.
  uint32_t factors[Slab<kForm>::kScales][Slab<kForm>::kRows];
  ColumnTerms terms[kTileN];  // In the last step that has codes.
};

template <int kBits, Form kForm>
struct Shared {
  Stage<kBits, kForm> stages[kStages];
  Tile tiles[kStages];  // In a tile's first step. One without rows ends the work.
  Ring<kStages> ring;
  TileQueue::Shared queue;
};

// How a result leaves the block.
enum class Exit {
  kCopied,     // By TMA, as it is.
  kActivated,  // The same after SwiGLU, which is done in registers. Both consumers' fit one stage.
  kByEpilogue,
};

struct Parameters {
  Tiled work;         // Its tiles are the consumers' halves.
  Epilogue epilogue;  // Without the biases, which are added with the outer scales.
  TileQueue queue;
  Exit exit;
  int scales_pitch;  // The bytes from a row's scales to the next one's, within kScaledRows.
  int part_steps, n_step, low_rank_steps;  // `n_step` is for all the parts that are summed.
  CUtensorMap a, out, codes[kMaxParts], low_rank_a, low_rank_b[2];

  template <Form kForm>
  __device__ bool gathers() const {
    return kForm == Form::kPlain && work.sources;
  }

  __device__ int result_stages() const { return exit == Exit::kActivated ? 1 : kConsumers; }
};

__device__ inline Tile half_of(const Tile& tile, int consumer) {
  return {tile.expert, tile.rows, kConsumers * tile.column + consumer};
}

}  // namespace pco::gemm::quantized::large
