// Integer codes. Instructions are the limit, for the exact division of each element.
#include "quantization/integers.h"
#include "quantization/quantize_tiles_gpu.cuh"

namespace pco::quantization {
namespace {

template <typename T>
__device__ inline float element_of(const Fragments<T>& own, int i) {
  return static_cast<float>(own.vectors[i / own.kWidth].get(i % own.kWidth));
}

// As signed integers, the bits of the largest positive number compare highest. As unsigned ones,
// those of the negative number with the largest magnitude do.
template <typename T>
__device__ inline Extent tile_extent(const Fragments<T>& own, const Tiling& tiling) {
  int32_t above = 0;
  uint32_t below = kSignBit;
#pragma unroll
  for (int i = 0; i < kFragments * kFragmentSize; ++i) {
    const uint32_t bits = bit_cast<uint32_t>(element_of(own, i));
    above = max(above, static_cast<int32_t>(bits)), below = max(below, bits);
  }
  uint32_t both[] = {static_cast<uint32_t>(above), below - kSignBit};
  tile_max(both, tiling);
  return {both[0], both[1]};
}

// Where the first pass leaves it. Spare threads past the last group get the first.
template <typename T>
__device__ inline Extent* shared_extent(const Fragments<T>& own, const Tiling& tiling) {
  return reinterpret_cast<Extent*>(tiling.amaxes) + (own.index < tiling.n_group ? own.index : 0);
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) extent_kernel(Quantize work, Tiling tiling) {
  gpu::wait_for_previous_kernel();
  const Fragments<T> own(work, tiling);
  const Extent extent = tile_extent(own, tiling);
  if (own.starts[0] != 0) return;
  atomicMax(&shared_extent(own, tiling)->above, extent.above);
  atomicMax(&shared_extent(own, tiling)->below, extent.below);
}

template <typename T, int kBits, bool kStochastic>
__global__ void __launch_bounds__(kMaxThreads) integers_kernel(Quantize work, Tiling tiling) {
  gpu::wait_for_previous_kernel();
  const Fragments<T> own(work, tiling);
  const Extent extent = tiling.amaxes ? *shared_extent(own, tiling) : tile_extent(own, tiling);
  const IntegerGrid<T> grid(extent, kBits, work.layout.zeros);
  const auto codes_of = [&](int f) {
    Codes<kBits, kFragmentSize> codes = {};
    if (!grid.is_finite) return codes;
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      const float value = element_of(own, f * kFragmentSize + i);
      const uint32_t random = work.random(own.group.first, own.tile_start + own.starts[f], i);
      codes.put(i, kStochastic ? grid.encode(value, noise_of(random)) : grid.encode(value));
    }
    if (own.size - own.starts[f] < kFragmentSize) codes.keep_first(own.size - own.starts[f]);
    return codes;
  };
  write_tile<kBits>(own, tiling, codes_of, [&] { grid.store(work, own.index, own.group); });
}

template <typename T, int kBits>
void launch(Gpu device, const Quantize& work, void* scratch) {
  launch_tiles<kBits>(
      device, work, scratch, extent_kernel<T>,
      work.stochastic ? integers_kernel<T, kBits, true> : integers_kernel<T, kBits, false>);
}

}  // namespace

void quantize_integers(Gpu device, const Quantize& work, void* scratch) {
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    (work.codec.encoding.bits() == 4 ? launch<T, 4> : launch<T, 8>)(device, work, scratch);
  });
}

}  // namespace pco::quantization
