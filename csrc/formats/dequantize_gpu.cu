// A thread decodes several 16-byte vectors of the output, with the loads of all their codes and
// scales in flight at once. Memory bandwidth is the limit. Rows and groups that are not made of
// full, aligned vectors are decoded element by element, and so is a tensor too large for 32-bit
// indices of vectors.
#include <algorithm>

#include "formats/codes_gpu.cuh"
#include "formats/reordered.h"
#include "gpu/for_each.cuh"

namespace pco::formats {
namespace {

// Tuned on an H100.
constexpr int kThreads = 256;
constexpr int kVectors = 2;

// A row is divided into tiles. A tile has a warp, or fewer threads if the row is short.
struct Tiling {
  int64_t row_vectors;
  Divisor group_vectors;
  int log_threads;
  Divisor row_tiles;
  int64_t n_thread;
  int64_t scale_row_stride;  // In bytes.

  Tiling(const Dequantize& work, int vector_size)
      : row_vectors(work.layout.width / vector_size),
        group_vectors(work.layout.group_size / vector_size),
        log_threads(bit_width(min<int64_t>(ceil_div(row_vectors, kVectors), gpu::kWarp) - 1)),
        row_tiles(ceil_div(row_vectors, kVectors << log_threads)),
        n_thread(work.n_out_row() * row_tiles.value() << log_threads),
        scale_row_stride(work.layout.row_groups.value() * work.layout.scale_stride) {}

  bool fits_32_bits(const Layout& layout) const {
    return std::max({n_thread, row_vectors, layout.first_row + layout.n_row, layout.group_stride,
                     layout.matrix_rows.value()}) < INT32_MAX - kThreads;
  }
};

// Reserved codes and values that overflow T are rare, so one test for the vector guards both.
template <typename T, int kBits, int kWidth>
__device__ inline gpu::Vector<T> decode(const Codec& codec, const Codes<kBits, kWidth>& codes,
                                        float scale) {
  // Adding the number of reserved codes to a reserved magnitude carries into the sign bit.
  uint32_t carries = 0;
#pragma unroll
  for (int w = 0; kBits == 8 && w < codes.kWords; ++w) {
    carries |= (codes.words[w] & 0x7f7f7f7f) + codec.encoding.reserved_codes * 0x01010101u;
  }
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = codec.decode<kBits, false>(codes.top(i)) * scale;
  if (carries & 0x80808080 || may_overflow<T>(scale, codec.largest)) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      // Decoding again here would keep 8 more registers alive, and cost a tenth of the speed.
      const bool is_reserved = (codes.top(i) >> 24 & 0x7f) + codec.encoding.reserved_codes > 0x7f;
      if (kBits == 8 && is_reserved) values[i] = bit_cast<float>(kQuietNaN) * scale;
      values[i] = saturate<T>(values[i]);
    }
  }
  return gpu::round_to<T>(values);
}

template <typename T, int kBits, int kWidth>
__device__ inline gpu::Vector<T> decode(const Codes<kBits, kWidth>& codes, uint32_t zero,
                                        float scale) {
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = codes.distance(i, zero) * scale;
  if (may_overflow<T>(scale, UINT8_MAX)) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = saturate<T>(values[i]);
  }
  return gpu::round_to<T>(values);
}

// A scale as it lies in memory, so that its load can be in flight with the others.
template <ScaleType kType>
struct StoredScale {
  Unsigned<size_of(kType)> bits;

  __device__ void load(const uint8_t* from) {
    bits = *reinterpret_cast<const decltype(bits)*>(from);
  }

  __device__ float value() const {
    if constexpr (kType == ScaleType::kFloat32) {
      return bit_cast<float>(bits);
    } else {
      return decode_scale(kType, bits);
    }
  }
};

// The same for integers, with the zero point. kFloat16 stands for both types of that size.
template <ScaleType kType>
struct StoredGrid {
  uint32_t scale, zero;

  __device__ void load(const Layout& layout, uint64_t group, int bits) {
    scale = reinterpret_cast<const Unsigned<size_of(kType)>*>(layout.scales)[group];
    zero = layout.zeros ? layout.zeros[group] : 1 << (bits - 1);
  }

  __device__ float value(ScaleType type) const {
    return kType == ScaleType::kFloat32 ? bit_cast<float>(scale) : half_scale(type, scale);
  }
};

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(Dequantize work, Tiling tiling) {
  gpu::wait_for_previous_kernel();
  constexpr int kWidth = gpu::Vector<T>::kSize;
  const Layout& layout = work.layout;
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x, tile = thread >> tiling.log_threads;
  if (thread >= tiling.n_thread) return;
  const uint32_t out_row = tiling.row_tiles.divide_small(tile), row_vectors = tiling.row_vectors;
  const uint32_t tile_in_row = tile - out_row * tiling.row_tiles.value();
  const uint32_t first =
      (tile_in_row * kVectors << tiling.log_threads) + (thread & low_bits(tiling.log_threads));
  const auto vector_of = [&](int v) { return first + (v << tiling.log_threads); };
  auto* out = static_cast<gpu::Vector<T>*>(work.out) + uint64_t{out_row} * row_vectors;
  const auto store = [&](int v, const gpu::Vector<T>& values) {
    if (vector_of(v) < row_vectors)
      gpu::store_aligned(reinterpret_cast<T*>(out + vector_of(v)), values);
  };
  const int64_t source = work.source_row(out_row);
  if (source < 0) {
    for (int v = 0; v < kVectors; ++v) store(v, {});
    return;
  }
  const uint32_t row = source;
  const uint8_t* row_codes = layout.codes + row * layout.row_stride;
  const uint64_t scale_row = S::kGroupSize > 0 ? row : layout.scale_row(row);
  const uint8_t* row_scales = layout.scales + scale_row * tiling.scale_row_stride;

  const OuterScale outer = S::kHasOuterScale ? layout.outer_scale(row) : OuterScale{1, 1};
  Codes<S::kBits, kWidth> codes[kVectors];
  std::conditional_t<S::kIsInteger, StoredGrid<S::kScaleType>, StoredScale<S::kScaleType>>
      scales[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    // Past the row's end it loads the first vector, since a branch would serialize the loads.
    const uint32_t vector = vector_of(v) < row_vectors ? vector_of(v) : 0;
    if constexpr (S::kIsInteger) {
      codes[v].load(row_codes + uint64_t{vector} * codes[v].kBytes);
      scales[v].load(layout,
                     row * layout.row_groups.value() + tiling.group_vectors.divide_small(vector),
                     S::kBits);
    } else if constexpr (S::kGroupSize > 0) {
      codes[v].load(row_codes + uint64_t{vector} * codes[v].kBytes);
      scales[v].load(row_scales + vector / (S::kGroupSize / kWidth));
    } else {
      const uint64_t group = tiling.group_vectors.divide_small(vector);
      const uint32_t in_group = vector - group * tiling.group_vectors.value();
      codes[v].load(row_codes + group * static_cast<uint32_t>(layout.group_stride) +
                    in_group * codes[v].kBytes);
      scales[v].load(row_scales + group * static_cast<uint32_t>(layout.scale_stride));
    }
  }
  const auto write = [&](const OuterScale& with) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (S::kIsInteger) {
        store(v, decode<T>(codes[v], scales[v].zero, scales[v].value(layout.scale_type)));
      } else {
        const float scale = S::kHasOuterScale ? with.apply(scales[v].value()) : scales[v].value();
        store(v, decode<T>(work.codec, codes[v], scale));
      }
    }
  };
  // The branch saves most tensors a division. It also keeps ptxas from moving a load behind that.
  outer.divisor == 1 ? write({outer.multiplier, 1}) : write(outer);
}

// For `for_each`: a few elements of one group. They are `group_threads` apart, so that a warp's
// accesses are coalesced.
struct DequantizeElements {
  static constexpr int kCount = 8;
  Dequantize work;
  Divisor group_threads;

  __device__ void operator()(int64_t thread) const {
    const Layout& layout = work.layout;
    const int64_t out_group = group_threads.divide(thread),
                  out_row = layout.row_groups.divide(out_group);
    const int64_t in_row = out_group - out_row * layout.row_groups.value(),
                  row = work.source_row(out_row);
    const GroupDecoder decoder(layout, work.codec, max<int64_t>(row, 0), in_row);
    const Layout::Group& group = decoder.group;
    const auto index = [&](int i) { return thread + (i - out_group) * group_threads.value(); };
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = decoder.element(min(index(i), group.size - 1), work.type);
    }
    const int64_t first = out_row * layout.width + in_row * layout.group_size;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (index(i) < group.size)
        Floats{work.out, work.type}.set(first + index(i), row < 0 ? 0 : values[i]);
    }
  }
};

template <typename T, typename S>
void dequantize_as(Gpu device, const Dequantize& work) {
  const Layout& layout = work.layout;
  constexpr int kWidth = gpu::Vector<T>::kSize;
  const auto scales = reinterpret_cast<uintptr_t>(layout.scales) | layout.scale_stride;
  const auto codes =
      reinterpret_cast<uintptr_t>(layout.codes) | layout.row_stride | layout.group_stride;
  if ((layout.width | layout.group_size) % kWidth == 0 && scales % size_of(S::kScaleType) == 0 &&
      codes % Codes<S::kBits, kWidth>::kLoadBytes == 0) {
    if (const Tiling tiling(work, kWidth); tiling.fits_32_bits(layout)) {
      return gpu::launch(device, {ceil_div(tiling.n_thread, kThreads), kThreads},
                         dequantize_kernel<T, S>, work, tiling);
    }
  }
  const Divisor group_threads(ceil_div(layout.group_size, DequantizeElements::kCount));
  for_each(device, work.n_out_row() * layout.row_groups.value() * group_threads.value(),
           DequantizeElements{work, group_threads});
}

}  // namespace

void dequantize(Gpu device, const Dequantize& work) {
  if (work.layout.order) return dequantize_reordered(device, work, false);
  visit_up_to_float32(work.type, [&](auto element) {
    const auto run = [&](auto traits) {
      dequantize_as<decltype(element), decltype(traits)>(device, with_merged_rows(work));
    };
    using S = ScaleType;
    const S type = work.layout.scale_type;
    if (!is_integer(work.codec.encoding.element)) return visit_traits(work.codec, type, run);
    if (work.codec.encoding.bits() == 4)
      return type == S::kFloat32 ? run(Traits<4, S::kFloat32, true>{})
                                 : run(Traits<4, S::kFloat16, true>{});
    type == S::kFloat32 ? run(Traits<8, S::kFloat32, true>{}) : run(Traits<8, S::kFloat16, true>{});
  });
}

}  // namespace pco::formats

template void pco::for_each(Gpu, int64_t, const formats::SelectElement&);
template void pco::for_each(Gpu, int64_t, const formats::DecodeScale&);
template void pco::for_each(Gpu, int64_t, const formats::CheckIndex&);
template void pco::for_each(Gpu, int64_t, const formats::GatherColumn&);
template void pco::for_each(Gpu, int64_t, const formats::PlaceElement&);
