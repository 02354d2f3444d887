// Float codes with float32 scales. With hardware fp8, memory bandwidth is the limit. The software
// encoder comes close to the limit on instructions.
#include "gpu/for_each.cuh"
#include "quantization/quantize_tiles_gpu.cuh"

namespace pco::quantization {
namespace {

template <typename T>
__device__ inline uint32_t tile_amax(const Fragments<T>& own, const Tiling& tiling) {
  uint32_t amax[] = {own.amax()};
  tile_max(amax, tiling);
  return amax[0];
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) amax_kernel(Quantize work, Tiling tiling) {
  gpu::wait_for_previous_kernel();
  const Fragments<T> own(work, tiling);
  const uint32_t amax = tile_amax(own, tiling);
  if (own.starts[0] == 0) atomicMax(own.shared_amax(work.layout, tiling), amax);
}

template <typename T, int kBits, bool kStochastic>
__global__ void __launch_bounds__(kMaxThreads) quantize_kernel(Quantize work, Tiling tiling) {
  gpu::wait_for_previous_kernel();
  const Fragments<T> own(work, tiling);
  const Layout::Group& group = own.group;
  const uint32_t amax =
      tiling.amaxes ? *own.shared_amax(work.layout, tiling) : tile_amax(own, tiling);
  const Scaling<ScaleType::kFloat32> scaling(amax, work.codec.largest);
  const auto codes_of = [&](int f) {
    return encode<kBits, kStochastic>(work, scaling, own.vectors + f * kFragmentVectors<T>,
                                      group.first, own.tile_start + own.starts[f]);
  };
  write_tile<kBits>(own, tiling, codes_of, [&] {
    scaling.store(group.scale);  // All groups of a 2-D block write the same scale.
    if (!scaling.is_finite) work.invalid.report(group.first);
  });
}

}  // namespace

int64_t scratch_bytes(Gpu, const Quantize& work) {
  if (!has_first_pass(work.layout) || fits_block_kernel(work)) return 0;
  return work.layout.n_block() * sizeof(uint32_t) * (1 + is_integer(work.codec.encoding.element));
}

void quantize(Gpu device, const Quantize& work, void* scratch) {
  if (work.layout.scale_type != ScaleType::kFloat32) return quantize_small_groups(device, work);
  if (fits_block_kernel(work)) return quantize_blocks(device, work);
  visit_up_to_float32(work.type, [&](auto element) {
    visit_bits(work.codec.encoding, [&](auto bits) {
      using T = decltype(element);
      constexpr int kBits = decltype(bits)::value;
      launch_tiles<kBits>(
          device, work, scratch, amax_kernel<T>,
          work.stochastic ? quantize_kernel<T, kBits, true> : quantize_kernel<T, kBits, false>);
    });
  });
}

}  // namespace pco::quantization

template void pco::for_each(Gpu, int64_t, const quantization::ResetOuterScale&);
