// Groups of any size. Each gets as many threads as it needs, from one to a block. They keep it in
// registers while they find its largest magnitude (amax), so the input is read once.
//
// A group too long for a block is divided into tiles, and an earlier launch finds its amax. Any
// other group is one tile. That launch also serves the 2-D blocks that have no kernel of their own.
// Scratch: 4 or 8 bytes for each scale, in those two cases.
#pragma once

#include "core/memory.h"
#include "quantization/quantize_gpu.cuh"
#include "quantization/quantize_staging_gpu.cuh"

namespace pco::quantization {

constexpr int kFragments = 2;
// A block holds as many tiles as fit in this many threads, and at least one.
constexpr int kTargetThreads = 128;
constexpr int kMaxThreads = 512;
constexpr int kMaxTileSize = kMaxThreads * kFragments * kFragmentSize;

inline bool has_first_pass(const Layout& layout) {
  return layout.group_size > kMaxTileSize || layout.has_blocks();
}

struct Tiling {
  Divisor tile_threads;
  int block_tiles;
  Divisor group_tiles;
  bool aligned;  // Whether every fragment of the input is full and aligned.
  bool uniform;  // Whether all groups are one tile of the same size, which saves index arithmetic.
  bool staged;   // Whether the codes go through shared memory, because some are not aligned.
  int64_t n_group, n_thread;
  uint32_t* amaxes;  // For each scale, if it serves several tiles. Integers have two.

  explicit Tiling(const Quantize& work, void* scratch = nullptr)
      : amaxes(static_cast<uint32_t*>(scratch)) {
    const Layout& layout = work.layout;
    const int64_t threads = ceil_div(layout.group_size, kFragmentSize * kFragments);
    tile_threads = Divisor(min<int64_t>(threads, kMaxThreads));
    block_tiles = max<int>(kTargetThreads / tile_threads.value(), 1);
    group_tiles = Divisor(ceil_div(threads, kMaxThreads));
    uniform = !has_first_pass(layout) && layout.width % layout.group_size == 0;
    // Codes can be stored by words, but fp8 has instructions to spare, and staging is faster there.
    const int alignment = work.codec.encoding.bits() == 8 ? gpu::kVectorBytes : 4;
    staged = (layout.row_stride | layout.group_stride) % alignment != 0;
    n_group = layout.n_group();
    n_thread = n_group * group_tiles.value() * tile_threads.value();
    aligned = has_aligned_fragments(work);
  }

  __device__ int tile_in_block() const { return tile_threads.divide_small(threadIdx.x); }
};

// A thread's fragments. Past the end of the group, they hold zeros.
template <typename T>
struct Fragments {
  static constexpr int kWidth = gpu::Vector<T>::kSize, kVectors = kFragmentVectors<T>;
  int64_t index;           // Of the group.
  Layout::Group group;     // Its `codes` are those of the tile.
  int64_t tile_start = 0;  // In the group.
  int size, n_byte;        // The tile's elements, and the bytes of their codes.
  int starts[kFragments];  // In the tile.
  gpu::Vector<T> vectors[kFragments * kVectors];

  __device__ Fragments(const Quantize& work, const Tiling& tiling) {
    const Layout& layout = work.layout;
    const int own_tile = tiling.tile_in_block(), threads = tiling.tile_threads.value();
    index = int64_t{blockIdx.x} * tiling.block_tiles + own_tile;
    if (tiling.amaxes) {
      const int64_t tile = index;
      index = tiling.group_tiles.divide(tile);
      tile_start = (tile - index * tiling.group_tiles.value()) * kMaxTileSize;
    }
    if (tiling.uniform) {
      group = {index * layout.group_size, layout.group_size, layout.group_bytes,
               layout.codes + index * layout.group_stride,
               layout.scales + index * layout.scale_stride};
      size = layout.group_size, n_byte = layout.group_bytes;
    } else {
      group = layout.group(index);
      const int bits = work.codec.encoding.bits();
      const int64_t skipped_bytes = tile_start / 8 * bits;
      size = clamp<int64_t>(group.size - tile_start, 0, kMaxTileSize);
      n_byte = clamp<int64_t>(group.n_byte - skipped_bytes, 0, kMaxTileSize / 8 * bits);
      group.codes += skipped_bytes;
    }
    if (index >= tiling.n_group) size = n_byte = 0;
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
      starts[f] = ((f - own_tile) * threads + threadIdx.x) * kFragmentSize;
    const T* x = static_cast<const T*>(work.x) + group.first + tile_start;
    const auto span = [&](int v, int skipped) {
      return gpu::Span<T>{x + starts[v / kVectors] + v % kVectors * kWidth,
                          size - starts[v / kVectors] - skipped};
    };
    if (tiling.aligned) {
      gpu::load<true>(vectors, [&](int v) { return span(v, 0); });
    } else {
      gpu::load<false>(vectors, [&](int v) { return span(v, v % kVectors * kWidth); });
    }
  }

  __device__ uint32_t amax() const { return amax_of<kFragments * kVectors>(vectors); }

  // Where the first pass leaves the group's amax. Spare threads past the last group get the first.
  __device__ uint32_t* shared_amax(const Layout& layout, const Tiling& tiling) const {
    if (index >= tiling.n_group) return tiling.amaxes;
    return tiling.amaxes + (layout.has_blocks() ? (group.scale - layout.scales) / 4 : index);
  }
};

// Replaces each value by its maximum over a tile's threads. All threads of the block call it. A
// tile has any number of threads and may straddle warps, so they meet in shared memory.
template <int kCount>
__device__ inline void tile_max(uint32_t (&values)[kCount], const Tiling& tiling) {
  __shared__ uint32_t maxima[kCount][kTargetThreads];
  for (int i = 0; i < kCount && threadIdx.x < tiling.block_tiles; ++i) maxima[i][threadIdx.x] = 0;
  __syncthreads();
  for (int i = 0; i < kCount; ++i) atomicMax(&maxima[i][tiling.tile_in_block()], values[i]);
  __syncthreads();
  for (int i = 0; i < kCount; ++i) values[i] = maxima[i][tiling.tile_in_block()];
}

// In the packed layout, a thread that has a group to itself also leaves a gap for the scale.
template <int kBits>
using CodeStaging = Staging<kFragments * Codes<kBits, kFragmentSize>::kBytes + sizeof(float)>;

// Writes `encode(f)` for each fragment. The first thread of a group calls `write_scale`.
template <int kBits, typename T, typename Encode, typename WriteScale>
__device__ inline void write_tile(const Fragments<T>& own, const Tiling& tiling, Encode encode,
                                  WriteScale write_scale) {
  const bool is_first = own.starts[0] == 0 && own.tile_start == 0 && own.size > 0;
  constexpr int kBytes = Codes<kBits, kFragmentSize>::kBytes;
  __shared__ CodeStaging<kBits> staging;
  if (tiling.staged) {
    const int64_t after = tiling.n_thread - 1 - gpu::thread_in_grid();
    staging.open(own.group.codes, own.n_byte,
                 after == 0 || (after > 0 && threadIdx.x == blockDim.x - 1));
  } else if (is_first) {
    write_scale();
  }
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    const int first_byte = static_cast<uint32_t>(own.starts[f]) / kFragmentSize * kBytes;
    if (first_byte >= own.n_byte) break;
    const Codes<kBits, kFragmentSize> codes = encode(f);
    if (tiling.staged) {
      staging.put(own.group.codes + first_byte, codes);
    } else {
      codes.store(own.group.codes + first_byte, own.n_byte - first_byte);
    }
  }
  if (!tiling.staged) return;
  staging.write();
  if (is_first) write_scale();
}

// Launches a kernel that ends in `write_tile`, after `first_pass` if the groups need that.
template <int kBits, typename Kernel>
void launch_tiles(Gpu device, const Quantize& work, void* scratch, Kernel first_pass,
                  Kernel kernel) {
  const Tiling tiling(work, scratch);
  const int threads = tiling.block_tiles * tiling.tile_threads.value();
  const int64_t blocks = ceil_div(tiling.n_thread, threads);
  if (tiling.amaxes) {
    fill_zero(device, tiling.amaxes, scratch_bytes(device, work));
    gpu::launch(device, {blocks, threads}, first_pass, work, tiling);
  }
  const int stage_bytes = tiling.staged ? CodeStaging<kBits>::shared_bytes(threads) : 0;
  gpu::launch(device, {blocks, threads, stage_bytes}, kernel, work, tiling);
}

}  // namespace pco::quantization
