// A thread block keeps a 2-D block in registers while it finds the largest magnitude, so the input
// is read once, and memory bandwidth is the limit.
#include "quantization/quantize_gpu.cuh"

namespace pco::quantization {
namespace {

constexpr int kMaxBlockSize = 128 * 128;
constexpr int kMinBlockSize = 32 * 32;  // A smaller one would leave most of a warp idle.
constexpr int kVectors = 8;             // For each thread.

template <typename T>
constexpr int kThreadSize = kVectors * gpu::Vector<T>::kSize;

template <typename T, int kBits>
__global__ void __launch_bounds__(kMaxBlockSize / kThreadSize<T>)
    block_kernel(Quantize work, Divisor row_fragments) {
  gpu::wait_for_previous_kernel();
  constexpr int kPerFragment = kFragmentVectors<T>, kFragments = kVectors / kPerFragment;
  const Layout& layout = work.layout;
  const Layout::Block block = layout.block<uint32_t>(blockIdx.x);
  const int n_row = block.n_row, n_column = block.top.size;

  gpu::Vector<T> vectors[kVectors] = {};
  int offsets[kFragments];  // From the block's first element, in fragments, or -1 outside it.
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    const int fragment = f * blockDim.x + threadIdx.x, row = row_fragments.divide_small(fragment);
    const int in_row = fragment - row * static_cast<int>(row_fragments.value());
    const bool is_inside = row < n_row && in_row * kFragmentSize < n_column;
    offsets[f] = is_inside ? row * static_cast<int>(layout.width / kFragmentSize) + in_row : -1;
    const T* x =
        static_cast<const T*>(work.x) + block.top.first + int64_t{offsets[f]} * kFragmentSize;
#pragma unroll
    for (int v = 0; v < kPerFragment; ++v) {
      if (is_inside)
        vectors[f * kPerFragment + v] = gpu::load_aligned(x + v * gpu::Vector<T>::kSize);
    }
  }
  const Scaling<ScaleType::kFloat32> scaling(block_max(amax_of<kVectors>(vectors)),
                                             work.codec.largest);
  if (threadIdx.x == 0) {
    scaling.store(block.top.scale);
    if (!scaling.is_finite) work.invalid.report(block.top.first);
  }
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    if (offsets[f] < 0) continue;
    const auto codes = encode<kBits, false>(work, scaling, vectors + f * kPerFragment, 0, 0);
    codes.store_aligned(block.top.codes + int64_t{offsets[f]} * codes.kBytes);
  }
}

}  // namespace

bool fits_block_kernel(const Quantize& work) {
  const Layout& layout = work.layout;
  const int64_t size = layout.block_rows.value() * layout.group_size;
  return layout.has_blocks() && !work.stochastic && has_aligned_fragments(work) &&
         size >= kMinBlockSize && size <= kMaxBlockSize &&
         max(layout.n_row, layout.block_rows.value() * layout.width) <= INT32_MAX;
}

void quantize_blocks(Gpu device, const Quantize& work) {
  const Layout& layout = work.layout;
  visit_up_to_float32(work.type, [&](auto element) {
    visit_bits(work.codec.encoding, [&](auto bits) {
      using T = decltype(element);
      const int warps =
          ceil_div(layout.block_rows.value() * layout.group_size, gpu::kWarp * kThreadSize<T>);
      gpu::launch(device, {layout.n_block(), warps * gpu::kWarp},
                  block_kernel<T, decltype(bits)::value>, work,
                  Divisor(layout.group_size / kFragmentSize));
    });
  });
}

}  // namespace pco::quantization
