// A thread decodes several 16-byte vectors of the output, and has the codes and scales of them all
// in flight at once. A team of threads takes a piece of one row. Memory bandwidth is the limit.
// Most rows and groups that are no whole vectors go to gpu_dequantize_shifted.cu.
#include "common/for_each.cuh"
#include "quantization/gpu_dequantize.cuh"

namespace pco::quantization {
namespace {

// The fastest on an H100.
constexpr int kThreads = 256;
constexpr int kVectors = 2;

struct Teams {
  Divisor group_vectors;
  int64_t row_vectors;
  int shift;       // A team has 2^shift threads.
  Divisor pieces;  // Teams for a row.

  Teams(const Layout& layout, int vector_size)
      : group_vectors(ceil_div(layout.group_size, vector_size)),
        row_vectors(group_vectors.value() * layout.row_groups.value()),
        shift(bit_width(lesser<int64_t>(ceil_div(row_vectors, kVectors), gpu::kWarp) - 1)),
        pieces(ceil_div(row_vectors, kVectors << shift)) {}
};

// With a `kAlignment`, every vector is whole and aligned, the scales are aligned, and the codes of
// a vector are aligned to that many bytes, or as far as their length allows. With 0, nothing is.
template <typename T, int kBits, int kAlignment>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(Dequantize work, Teams teams) {
  gpu::begin_kernel();
  constexpr int kWidth = gpu::Vector<T>::kSize;
  using Run = Codes<kBits, kWidth>;
  const Layout& layout = work.layout;
  const int64_t team = gpu::thread_in_grid() >> teams.shift, own_row = teams.pieces.divide(team);
  // The stores of a kernel without alignment need every lane, also those past the last row.
  if (kAlignment > 0 && own_row >= work.n_out_row()) return;
  const int64_t out_row = lesser(own_row, work.n_out_row() - 1);
  const int64_t row = work.source_row(out_row), piece = team - out_row * teams.pieces.value();
  const int64_t first = (piece * kVectors << teams.shift) + (threadIdx.x & low_bits(teams.shift));
  const Layout::Group row_start = layout.group(greater<int64_t>(row, 0), 0);

  Run codes[kVectors];
  float scales[kVectors];
  int64_t columns[kVectors];
  int sizes[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const int64_t own = first + (v << teams.shift);
    // Past the row's end it loads the first vector, since a branch would keep the loads apart.
    const int64_t vector = kAlignment && own * kWidth >= layout.width ? 0 : own;
    const int64_t group = teams.group_vectors.divide(vector);
    const int64_t in_group = vector - group * teams.group_vectors.value();
    const uint8_t* from = row_start.codes + group * layout.group_stride + in_group * Run::kBytes;
    const uint8_t* scale = row_start.scale + group * layout.scale_stride;
    if constexpr (kAlignment > 0) {
      columns[v] = own * kWidth;
      sizes[v] = columns[v] < layout.width ? kWidth : 0;
      codes[v].template load<kAlignment>(from);
      scales[v] = *reinterpret_cast<const float*>(scale);
    } else {
      columns[v] = group * layout.group_size + in_group * kWidth;
      const int64_t left = lesser(layout.width - columns[v], layout.group_size - in_group * kWidth);
      sizes[v] = clamp<int64_t>(left, 0, kWidth);
      codes[v].load_part(from, ceil_div(sizes[v] * kBits, 8));
      scales[v] = sizes[v] > 0 ? load_scale(scale) : 0;
    }
  }
  T* out = static_cast<T*>(work.out) + out_row * layout.width;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (row < 0) codes[v] = {}, scales[v] = 0;
    const auto vector = decode<T>(work.codec, codes[v], scales[v], [&](int) { return scales[v]; });
    gpu::store<(kAlignment > 0)>(out + columns[v], vector, sizes[v]);
  }
}

template <typename T, int kBits>
void dequantize_as(Gpu device, const Dequantize& work) {
  const Layout& layout = work.layout;
  constexpr int kWidth = gpu::Vector<T>::kSize;
  const auto scales = reinterpret_cast<uintptr_t>(layout.scales) | layout.scale_stride;
  const auto codes =
      reinterpret_cast<uintptr_t>(layout.codes) | layout.row_stride | layout.group_stride;
  constexpr int kWidest = Codes<kBits, kWidth>::kWidest, kWord = lesser(kWidest, 4);
  const bool aligned =
      (layout.width | layout.group_size) % kWidth == 0 && scales % 4 == 0 && codes % kWord == 0;
  if (!aligned && suits_shifting(work)) return dequantize_shifted(device, work);

  const auto kernel = !aligned          ? dequantize_kernel<T, kBits, 0>
                      : codes % kWidest ? dequantize_kernel<T, kBits, kWord>
                                        : dequantize_kernel<T, kBits, kWidest>;
  const Teams teams(layout, kWidth);
  const int64_t threads = work.n_out_row() * teams.pieces.value() << teams.shift;
  gpu::launch(device, {ceil_div(threads, kThreads), kThreads}, kernel, work, teams);
}

}  // namespace

void dequantize(Gpu device, const Dequantize& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    visit_bits(work.codec.format, [&](auto bits) {
      dequantize_as<decltype(element), decltype(bits)::value>(device, work);
    });
  });
}

}  // namespace pco::quantization

template void pco::for_each(Gpu, int64_t, const quantization::DequantizeElement&);
template void pco::for_each(Gpu, int64_t, const quantization::ExtractScale&);
template void pco::for_each(Gpu, int64_t, const quantization::CheckIndex&);
