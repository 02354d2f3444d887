// A block decodes a square tile along its rows, and writes it down its columns from shared memory.
#include "formats/reordered.h"
#include "gpu/launch.cuh"

namespace pco::formats {
namespace {

constexpr int kTile = 64, kCount = 16, kThreads = kTile * kTile / kCount;

struct Tiling {
  Divisor across, down, group_size;
};

template <typename T, int kBits>
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(Layout layout, Codec codec, Tiling tiling, T* out) {
  gpu::wait_for_previous_kernel();
  __shared__ T tile[kTile][kTile + 4 / sizeof(T)];  // Padded against bank conflicts.
  const int height = layout.matrix_rows.value(), width = layout.width;
  const int band = tiling.across.divide_small(blockIdx.x), matrix = tiling.down.divide_small(band);
  const int left = (blockIdx.x - band * tiling.across.value()) * kTile;
  const int top = (band - matrix * tiling.down.value()) * kTile;

  // A thread decodes kCount neighbours. As a rule they lie in one group.
  const int own_row = threadIdx.x / (kTile / kCount),
            first = threadIdx.x % (kTile / kCount) * kCount;
  const int64_t row = int64_t{matrix} * height + min(top + own_row, height - 1);
  const auto decode = [&](int start, auto count) {
    const int group = tiling.group_size.divide_small(left + start);
    const int64_t index = left + start - group * layout.group_size;
    const GroupDecoder decoder(layout, codec, row, group);
    const uint8_t* codes = decoder.group.codes + (count > 1 ? index * kBits / 8 : 0);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float value = decoder.value<kBits>(code_at(codes, count > 1 ? i : index, kBits));
      tile[own_row][start + i] = static_cast<T>(saturate<T>(value));
    }
  };
  if (layout.group_size % kCount == 0 && left + first + kCount <= width) {
    decode(first, std::integral_constant<int, kCount>{});
  } else {
    for (int i = first; i < min(first + kCount, width - left); ++i)
      decode(i, std::integral_constant<int, 1>{});
  }
  __syncthreads();

  const int out_column = threadIdx.x % kTile;
  if (top + out_column >= height) return;
  out += (int64_t{matrix} * width + left) * height + top + out_column;
#pragma unroll 4
  for (int i = threadIdx.x / kTile; i < min(int{kTile}, width - left); i += kThreads / kTile) {
    out[int64_t{i} * height] = tile[out_column][i];
  }
}

}  // namespace

void dequantize_transposed(Gpu device, const Layout& layout, const Codec& codec, FloatType type,
                           void* out) {
  if (layout.order) {
    const Slices all{{}, 1, 1, {}};
    return dequantize_reordered(device, {layout, codec, type, all, Divisor(layout.n_row), out},
                                true);
  }
  const int64_t height = layout.matrix_rows.value();
  const Tiling tiling{Divisor(ceil_div(layout.width, kTile)), Divisor(ceil_div(height, kTile)),
                      Divisor(layout.group_size)};
  const int64_t blocks = layout.n_row / height * tiling.down.value() * tiling.across.value();
  visit_up_to_float32(type, [&](auto element) {
    visit_bits(codec.encoding, [&](auto bits) {
      using T = decltype(element);
      gpu::launch(device, {blocks, kThreads}, transpose_kernel<T, decltype(bits)::value>, layout,
                  codec, tiling, static_cast<T*>(out));
    });
  });
}

}  // namespace pco::formats
