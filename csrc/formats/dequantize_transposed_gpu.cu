// Memory bandwidth is the limit. For 16-bit results, a thread decodes 8 rows of one vector and
// turns them in its registers. In all other cases, a block decodes a square tile along its rows,
// and writes it down its columns from shared memory.
#include "formats/reordered.h"
#include "formats/vectors_gpu.cuh"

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

// A warp's lanes are 8 down by 4 across, so that it writes whole lines of the cache.
constexpr int kSide = 8, kLanesDown = 8, kWarpsDown = 2;
constexpr int kDown = kLanesDown * kWarpsDown, kAcross = kThreads / kDown;  // A block's threads.

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads)
    turn_kernel(Layout layout, Codec codec, Tiling tiling, Strides strides, T* out) {
  gpu::wait_for_previous_kernel();
  const uint32_t height = layout.matrix_rows.value(), width = layout.width;
  const uint32_t band = tiling.down.divide_small(blockIdx.x),
                 matrix = tiling.across.divide_small(band);
  const uint32_t warp = gpu::warp_in_block(), lane = gpu::lane();
  const uint32_t down = warp % kWarpsDown * kLanesDown + lane % kLanesDown;
  const uint32_t across = warp / kWarpsDown * (gpu::kWarp / kLanesDown) + lane / kLanesDown;
  const uint32_t top = ((blockIdx.x - band * tiling.down.value()) * kDown + down) * kSide;
  const uint32_t vector = (band - matrix * tiling.across.value()) * kAcross + across;
  if (top >= height || vector * kSide >= width) return;

  const uint32_t row = matrix * height + top;
  const OuterScale outer = S::kHasOuterScale ? layout.outer_scale(row) : OuterScale{1, 1};
  StoredVector<T, S> stored[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) stored[i].load(layout, strides, row + i, vector);
  gpu::Vector<T> rows[kSide];
  const auto decode_rows = [&](const OuterScale& with) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) rows[i] = stored[i].values(layout, codec, with);
  };
  outer.divisor == 1 ? decode_rows({outer.multiplier, 1}) : decode_rows(outer);
  out += (uint64_t{matrix} * width + vector * kSide) * height + top;
#pragma unroll
  for (int j = 0; j < kSide; ++j, out += height) {
    gpu::Vector<T> column;
#pragma unroll
    for (int w = 0; w < kSide / 2; ++w) {
      column.words[w] = __byte_perm(rows[2 * w].words[j / 2], rows[2 * w + 1].words[j / 2],
                                    j % 2 ? 0x7632 : 0x5410);
    }
    gpu::store_aligned(out, column);
  }
}

// Returns whether the kernel serves this layout.
template <typename T, typename S>
bool turn(Gpu device, const Layout& layout, const Codec& codec, T* out) {
  const int64_t height = layout.matrix_rows.value();
  const int64_t outer_rows = S::kHasOuterScale ? layout.outer_rows.value() : 0;
  if (!StoredVector<T, S>::fits(layout) || (height | outer_rows) % kSide || gpu::misalignment(out))
    return false;
  const Tiling tiling{Divisor(ceil_div(layout.width, kAcross * kSide)),
                      Divisor(ceil_div(height, kDown * kSide))};
  const int64_t blocks = layout.n_row / height * tiling.down.value() * tiling.across.value();
  gpu::launch(device, {blocks, kThreads}, turn_kernel<T, S>, layout, codec, tiling,
              Strides(layout, kSide), out);
  return true;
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
    using T = decltype(element);
    bool is_done = false;
    if constexpr (sizeof(T) == 2) {
      visit_all_traits(codec, layout.scale_type, [&](auto traits) {
        is_done = turn<T, decltype(traits)>(device, layout, codec, static_cast<T*>(out));
      });
    }
    if (is_done) return;
    visit_bits(codec.encoding, [&](auto bits) {
      gpu::launch(device, {blocks, kThreads}, transpose_kernel<T, decltype(bits)::value>, layout,
                  codec, tiling, static_cast<T*>(out));
    });
  });
}

}  // namespace pco::formats
