// Each group gets as many threads as it needs, from one to a block. They keep it in registers while
// they find its largest magnitude (amax), so the input is read once. With hardware fp8, memory
// bandwidth is the limit. The software encoder comes close to the limit on instructions.
//
// A group too long for a block is divided into tiles, and an earlier launch finds its amax. Any
// other group is one tile. Scratch: 4 bytes for each group of several tiles.
#include "core/memory.h"
#include "quantization/quantize.h"
#include "quantization/quantize_staging_gpu.cuh"

namespace pco::quantization {
namespace {

// A thread takes fragments of consecutive elements. In every format, a fragment's codes are a whole
// number of 32-bit words.
constexpr int kFragmentSize = 16;
constexpr int kFragments = 2;
// A block holds as many tiles as fit in this many threads, and at least one.
constexpr int kTargetThreads = 128;
constexpr int kMaxThreads = 512;
constexpr int kMaxTileSize = kMaxThreads * kFragments * kFragmentSize;

struct Tiling {
  Divisor tile_threads;
  int block_tiles;
  Divisor group_tiles;
  bool aligned;  // Whether every fragment of the input is full and aligned.
  bool uniform;  // Whether all groups are one tile of the same size, which saves index arithmetic.
  bool staged;   // Whether the codes go through shared memory, because some are not aligned.
  int64_t n_group, n_thread;
  uint32_t* amaxes;  // For each group, if it has several tiles.

  explicit Tiling(const Quantize& work, void* scratch = nullptr)
      : amaxes(static_cast<uint32_t*>(scratch)) {
    const Layout& layout = work.layout;
    const int64_t threads = ceil_div(layout.group_size, kFragmentSize * kFragments);
    tile_threads = Divisor(min<int64_t>(threads, kMaxThreads));
    block_tiles = max<int>(kTargetThreads / tile_threads.value(), 1);
    group_tiles = Divisor(ceil_div(threads, kMaxThreads));
    uniform = group_tiles.value() == 1 && layout.width % layout.group_size == 0;
    // Codes can be stored by words, but fp8 has instructions to spare, and staging is faster there.
    const int alignment = work.codec.format.bits() == 8 ? gpu::kVectorBytes : 4;
    staged = (layout.row_stride | layout.group_stride) % alignment != 0;
    n_group = layout.n_group();
    n_thread = n_group * group_tiles.value() * tile_threads.value();
    aligned =
        gpu::misalignment(work.x) == 0 && (layout.width | layout.group_size) % kFragmentSize == 0;
  }

  __device__ int tile_in_block() const { return tile_threads.divide_small(threadIdx.x); }
};

// A thread's fragments. Past the end of the group, they hold zeros.
template <typename T>
struct Fragments {
  static constexpr int kWidth = gpu::Vector<T>::kSize, kVectors = kFragmentSize / kWidth;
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
      const int bits = work.codec.format.bits();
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

  __device__ float get(int f, int i) const {
    return static_cast<float>(vectors[f * kVectors + i / kWidth].get(i % kWidth));
  }

  // As float32 bits. Magnitudes compare as integers, and two 16-bit ones at a time.
  __device__ uint32_t amax() const {
    uint32_t high = 0, low = 0;
#pragma unroll
    for (int w = 0; w < kFragments * kVectors * 4; ++w) {
      const uint32_t word = vectors[w / 4].words[w % 4];
      high = max(high, word * 2);
      if (sizeof(T) == 2) low = max(low, word * (2 << 16));
    }
    const auto bits = static_cast<Unsigned<sizeof(T)>>(max(high, low) >> (33 - 8 * sizeof(T)));
    return bit_cast<uint32_t>(static_cast<float>(bit_cast<T>(bits))) & ~kSignBit;
  }
};

// The maximum over a tile's threads. All threads of the block call it. A tile has any number of
// threads and may straddle warps, so they meet in shared memory.
__device__ inline uint32_t tile_max(uint32_t value, const Tiling& tiling) {
  __shared__ uint32_t maxima[kTargetThreads];
  if (threadIdx.x < tiling.block_tiles) maxima[threadIdx.x] = 0;
  __syncthreads();
  atomicMax(&maxima[tiling.tile_in_block()], value);
  __syncthreads();
  return maxima[tiling.tile_in_block()];
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) amax_kernel(Quantize work, Tiling tiling) {
  gpu::wait_for_previous_kernel();
  const Fragments<T> own(work, tiling);
  const uint32_t amax = tile_max(own.amax(), tiling);
  if (threadIdx.x == 0) atomicMax(tiling.amaxes + own.index, amax);
}

// Ada and later convert to OCP's fp8 in hardware, to the same bits as the encoder. For Ada, ptxas
// takes the instruction only from CUDA 12.1 on.
template <int kBits>
__device__ inline bool encode_in_hardware(const Format& format,
                                          const float (&values)[kFragmentSize],
                                          Codes<kBits, kFragmentSize>& codes) {
#if PCO_PTX >= 900 || (PCO_PTX >= 890 && CUDART_VERSION >= 12010)
  if constexpr (kBits == 8) {
    if (format.reserved_codes == 0) return false;
    uint16_t pairs[kFragmentSize / 2];
    if (format.exponent_bits == 4) {
#pragma unroll
      for (int i = 0; i < kFragmentSize; i += 2) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
            : "=h"(pairs[i / 2])
            : "f"(values[i + 1]), "f"(values[i]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kFragmentSize; i += 2) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;"
            : "=h"(pairs[i / 2])
            : "f"(values[i + 1]), "f"(values[i]));
      }
    }
#pragma unroll
    for (int w = 0; w < kFragmentSize / 4; ++w)
      codes.words[w] = pairs[2 * w] | uint32_t{pairs[2 * w + 1]} << 16;
    return true;
  }
#endif
  return false;
}

// In the packed layout, a thread that has a group to itself also leaves a gap for the scale.
template <int kBits>
using CodeStaging = Staging<kFragments * Codes<kBits, kFragmentSize>::kBytes + sizeof(float)>;

template <typename T, int kBits, bool kStochastic>
__global__ void __launch_bounds__(kMaxThreads) quantize_kernel(Quantize work, Tiling tiling) {
  gpu::wait_for_previous_kernel();
  const Fragments<T> own(work, tiling);
  const Layout::Group& group = own.group;
  const uint32_t amax = tiling.amaxes ? tiling.amaxes[own.index] : tile_max(own.amax(), tiling);
  const Scaling scaling(amax, work.codec.largest);
  const auto write_scale = [&] {
    if (own.starts[0] != 0 || own.tile_start != 0 || own.size == 0) return;
    store_scale(group.scale, scaling.scale);
    if (!scaling.is_finite) work.invalid.report(own.index);
  };
  constexpr int kBytes = Codes<kBits, kFragmentSize>::kBytes;
  __shared__ CodeStaging<kBits> staging;
  if (tiling.staged) {
    const int64_t after = tiling.n_thread - 1 - gpu::thread_in_grid();
    staging.open(group.codes, own.n_byte,
                 after == 0 || (after > 0 && threadIdx.x == blockDim.x - 1));
  } else {
    write_scale();
  }
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    const int first_byte = static_cast<uint32_t>(own.starts[f]) / kFragmentSize * kBytes;
    if (first_byte >= own.n_byte) break;
    float values[kFragmentSize];
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) values[i] = own.get(f, i) * scaling.multiplier;
    if (scaling.boost != 1) {
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i)
        values[i] = own.get(f, i) * scaling.boost * scaling.multiplier;
    }
    Codes<kBits, kFragmentSize> codes = {};
    if (scaling.is_finite &&
        (kStochastic || !encode_in_hardware(work.codec.format, values, codes))) {
#pragma unroll
      for (int i = 0; i < kFragmentSize; ++i) {
        codes.put(i, kStochastic ? work.codec.encode<kBits>(
                                       values[i],
                                       work.random(group.first, own.tile_start + own.starts[f], i))
                                 : work.codec.encode<kBits>(values[i]));
      }
    }
    if (tiling.staged) {
      staging.put(group.codes + first_byte, codes);
    } else {
      codes.store(group.codes + first_byte, own.n_byte - first_byte);
    }
  }
  if (!tiling.staged) return;
  staging.write();
  write_scale();
}

}  // namespace

int64_t scratch_bytes(Gpu, const Quantize& work) {
  return Tiling(work).group_tiles.value() > 1 ? work.layout.n_group() * sizeof(uint32_t) : 0;
}

void quantize(Gpu device, const Quantize& work, void* scratch) {
  const Tiling tiling(work, scratch);
  const int threads = tiling.block_tiles * tiling.tile_threads.value();
  const gpu::Grid grid{ceil_div(tiling.n_thread, threads), threads};
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    if (tiling.amaxes) {
      fill_zero(device, tiling.amaxes, scratch_bytes(device, work));
      gpu::launch(device, grid, amax_kernel<T>, work, tiling);
    }
    visit_bits(work.codec.format, [&](auto bits) {
      constexpr int kBits = decltype(bits)::value;
      const int stage_bytes = tiling.staged ? CodeStaging<kBits>::shared_bytes(threads) : 0;
      gpu::launch(
          device, {grid.blocks, threads, stage_bytes},
          work.stochastic ? quantize_kernel<T, kBits, true> : quantize_kernel<T, kBits, false>,
          work, tiling);
    });
  });
}

}  // namespace pco::quantization
