// Groups of 16 or 32 are one fragment, or those of two neighbouring lanes, so they need no shared
// memory and no barrier. Memory bandwidth is the limit. Outer scales take an earlier pass over the
// input. Rows that are not made of full, aligned groups are read and written element by element.
#include "quantization/quantize_gpu.cuh"

namespace pco::quantization {
namespace {

constexpr int kThreads = 256;
constexpr int kFragments = 2;    // For each thread of the kernel that encodes,
constexpr int kAmaxVectors = 8;  // and of the one that finds the outer scales.

// A thread block takes a tile of one part. A part is the rows that share an outer scale, or all.
struct Tiling {
  int64_t n_part;
  int64_t part_size;  // In the kernel's unit: fragments or elements.
  Divisor part_tiles;

  Tiling(const Layout& layout, int64_t row_size, int tile_size)
      : n_part(layout.outer_scales ? layout.n_row / layout.outer_rows.value() : 1),
        part_size(layout.n_row / n_part * row_size),
        part_tiles(ceil_div(part_size, tile_size)) {}

  gpu::Grid grid() const { return {n_part * part_tiles.value(), kThreads}; }

  struct Tile {
    uint32_t part, in_part;
  };

  __device__ Tile tile(uint32_t index) const {
    const uint32_t part = part_tiles.divide_small(index);
    return {part, index - part * static_cast<uint32_t>(part_tiles.value())};
  }
};

// It runs from the end, so that the next kernel starts with what is still in the L2 cache.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) outer_scale_kernel(Quantize work, Tiling tiling) {
  gpu::wait_for_previous_kernel();
  constexpr int kWidth = gpu::Vector<T>::kSize, kTileSize = kThreads * kAmaxVectors * kWidth;
  const Tiling::Tile tile = tiling.tile(gridDim.x - 1 - blockIdx.x);
  const int64_t start = int64_t{tile.in_part} * kTileSize;
  const T* x = static_cast<const T*>(work.x) + tile.part * tiling.part_size + start;
  const int size = min<int64_t>(tiling.part_size - start, kTileSize);
  gpu::Vector<T> vectors[kAmaxVectors];
  gpu::load<kAligned>(vectors, x, size,
                      [](int v) { return static_cast<int>(v * kThreads + threadIdx.x) * kWidth; });
  uint32_t amax = block_max(amax_of<kAmaxVectors>(vectors));
  const bool is_finite = amax < kExponentBits;
  if (!is_finite) {
    amax = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < size; i += kThreads)
      amax = max(amax, finite_magnitude_bits(x[i]));
    amax = gpu::warp_max(amax);
  }
  if ((is_finite ? threadIdx.x : gpu::lane()) != 0) return;
  // Positive floats compare as their bits do.
  atomicMax(reinterpret_cast<uint32_t*>(&work.layout.outer_scales[tile.part].multiplier),
            bit_cast<uint32_t>(outer_scale_for(amax, work.codec.largest)));
}

// Where a fragment lies. Fragments are numbered as if each row were padded to whole groups.
template <int kBits, bool kAligned>
struct Place {
  int64_t first;  // The flat index of its first element,
  int64_t byte;   // and of its first byte of codes.
  int size = kFragmentSize;

  __device__ Place(const Layout& layout, const Divisor& row_fragments, int64_t fragment)
      : first(fragment * kFragmentSize), byte(fragment * (kFragmentSize * kBits / 8)) {
    if (kAligned) return;
    const int64_t row = row_fragments.divide(fragment);
    const int64_t column = (fragment - row * row_fragments.value()) * kFragmentSize;
    first = row * layout.width + column;
    byte = row * layout.row_stride + column / 8 * kBits;
    size = clamp<int64_t>(layout.width - column, 0, kFragmentSize);
  }
};

template <typename T, typename S, bool kStochastic, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    small_groups_kernel(Quantize work, Tiling tiling, Divisor row_fragments) {
  gpu::wait_for_previous_kernel();
  constexpr int kLanes = S::kGroupSize / kFragmentSize, kTileSize = kThreads * kFragments;
  constexpr int kWidth = gpu::Vector<T>::kSize, kVectors = kFragmentVectors<T>;
  static_assert(kLanes == 1 || kLanes == 2);
  const Layout& layout = work.layout;
  const Tiling::Tile tile =
      S::kHasOuterScale ? tiling.tile(blockIdx.x) : Tiling::Tile{0, blockIdx.x};
  const int64_t start = int64_t{tile.in_part} * kTileSize;
  const int n_fragment = min<int64_t>(tiling.part_size - start, kTileSize);
  const int64_t own = tile.part * tiling.part_size + start + threadIdx.x;
  const auto is_inside = [&](int f) {
    return static_cast<int>(threadIdx.x) + f * kThreads < n_fragment;
  };
  const auto place_of = [&](int f) {
    return Place<S::kBits, kAligned>(layout, row_fragments, own + f * kThreads);
  };

  gpu::Vector<T> vectors[kFragments * kVectors];
  gpu::load<kAligned>(vectors, [&](int v) {
    const int f = v / kVectors, skipped = v % kVectors * kWidth;
    return gpu::Span<T>{static_cast<const T*>(work.x) + place_of(f).first + skipped,
                        is_inside(f) ? place_of(f).size - skipped : 0};
  });
  const float outer = S::kHasOuterScale ? layout.outer_scales[tile.part].multiplier : 1;
  const int in_group = threadIdx.x % kLanes * kFragmentSize;
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    uint32_t amax = amax_of<kVectors>(vectors + f * kVectors);
    if (kLanes == 2) amax = max(amax, gpu::shuffle_xor(amax, 1));
    const auto place = place_of(f);
    const Scaling<S::kScaleType> scaling(amax, work.codec.largest, outer);
    const auto codes = encode<S::kBits, kStochastic>(work, scaling, vectors + f * kVectors,
                                                     place.first - in_group, in_group);
    if (is_inside(f) && kAligned) codes.store_aligned(layout.codes + place.byte);
    if (is_inside(f) && !kAligned) {
      codes.store_bytes(layout.codes + place.byte, ceil_div(place.size * S::kBits, 8));
    }
    if (is_inside(f) && in_group == 0) {
      scaling.store(layout.scales + static_cast<uint64_t>(own) / kLanes + f * kThreads / kLanes);
      if (!scaling.is_finite) work.invalid.report(place.first);
    }
  }
}

template <typename T, typename S, bool kAligned>
void launch(Gpu device, const Quantize& work) {
  const Layout& layout = work.layout;
  if constexpr (S::kHasOuterScale) {
    const Tiling tiling(layout, layout.width, kThreads * kAmaxVectors * gpu::Vector<T>::kSize);
    gpu::launch(device, tiling.grid(), outer_scale_kernel<T, kAligned>, work, tiling);
  }
  const Divisor row_fragments(layout.row_groups.value() * (S::kGroupSize / kFragmentSize));
  const Tiling tiling(layout, row_fragments.value(), kThreads * kFragments);
  gpu::launch(device, tiling.grid(),
              work.stochastic ? small_groups_kernel<T, S, true, kAligned>
                              : small_groups_kernel<T, S, false, kAligned>,
              work, tiling, row_fragments);
}

}  // namespace

void quantize_small_groups(Gpu device, const Quantize& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    visit_traits(work.codec, work.layout.scale_type, [&](auto traits) {
      using T = decltype(element);
      using S = decltype(traits);
      if constexpr (S::kGroupSize > 0) {
        const bool aligned =
            gpu::misalignment(work.x) == 0 && work.layout.width % S::kGroupSize == 0;
        aligned ? launch<T, S, true>(device, work) : launch<T, S, false>(device, work);
      }
    });
  });
}

}  // namespace pco::quantization
