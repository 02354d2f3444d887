// A thread decodes several 16-byte vectors of the output, with the loads of all their codes and
// scales in flight at once. Memory bandwidth is the limit. Rows and groups that are not made of
// full, aligned vectors are decoded element by element, and so is a tensor too large for 32-bit
// indices of vectors.
#include "formats/reordered.h"
#include "formats/vectors_gpu.cuh"
#include "gpu/for_each.cuh"

namespace pco::formats {
namespace {

// Tuned on an H100.
constexpr int kThreads = 256;
constexpr int kVectors = 2;

// A row is divided into tiles. A tile has a warp, or fewer threads if the row is short.
struct Tiling {
  int64_t row_vectors;
  int log_threads;
  Divisor row_tiles;
  int64_t n_thread;
  Strides strides;

  Tiling(const Dequantize& work, int vector_size)
      : row_vectors(work.layout.width / vector_size),
        log_threads(bit_width(min<int64_t>(ceil_div(row_vectors, kVectors), gpu::kWarp) - 1)),
        row_tiles(ceil_div(row_vectors, kVectors << log_threads)),
        n_thread(work.n_out_row() * row_tiles.value() << log_threads),
        strides(work.layout, vector_size) {}
};

template <typename T, typename S>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(Dequantize work, Tiling tiling) {
  gpu::wait_for_previous_kernel();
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
  const OuterScale outer = S::kHasOuterScale ? layout.outer_scale(row) : OuterScale{1, 1};
  StoredVector<T, S> stored[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    // Past the row's end it loads the first vector, since a branch would serialize the loads.
    stored[v].load(layout, tiling.strides, row, vector_of(v) < row_vectors ? vector_of(v) : 0);
  }
  const auto write = [&](const OuterScale& with) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) store(v, stored[v].values(layout, work.codec, with));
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
  if (StoredVector<T, S>::fits(layout)) {
    if (const Tiling tiling(work, gpu::Vector<T>::kSize); tiling.n_thread < kMaxIndex) {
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
    visit_all_traits(work.codec, work.layout.scale_type, [&](auto traits) {
      dequantize_as<decltype(element), decltype(traits)>(device, with_merged_rows(work));
    });
  });
}

}  // namespace pco::formats

template void pco::for_each(Gpu, int64_t, const formats::SelectElement&);
template void pco::for_each(Gpu, int64_t, const formats::DecodeScale&);
template void pco::for_each(Gpu, int64_t, const formats::CheckIndex&);
template void pco::for_each(Gpu, int64_t, const formats::GatherColumn&);
template void pco::for_each(Gpu, int64_t, const formats::PlaceElement&);
