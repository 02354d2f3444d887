// For long rows whose width or groups are no whole vectors. A row's aligned vectors of output start
// anywhere in its codes, so a thread loads the words around them and shifts, and a vector may lie
// in two groups. The few elements at a row's ends go one at a time. Instructions are the limit, and
// so all positions within a row have 32 bits.
#include "quantization/gpu_dequantize.cuh"

namespace pco::quantization {
namespace {

// The fastest on an H100.
constexpr int kThreads = 128;
constexpr int kVectors = 4;
constexpr int kLeastWidth = 64;  // In shorter rows, the ends take more time than shifting saves.
constexpr int kMostWidth = 1 << 27;  // So that a row's bits can be counted.
// A row with so many threads is cut into whole blocks, which each write one stretch of it.
constexpr int kLongRowThreads = 16 * kThreads;
// The words around a vector's codes end fewer than so many codes after them.
constexpr int kOverhang = 16;

template <typename T, int kBits>
__global__ void __launch_bounds__(kThreads)
    dequantize_shifted_kernel(Dequantize work, Divisor group_size, Divisor row_threads) {
  gpu::begin_kernel();
  constexpr int kWidth = gpu::Vector<T>::kSize;
  const Layout& layout = work.layout;
  const int64_t out_row = row_threads.divide(gpu::thread_in_grid());
  if (out_row >= work.n_out_row()) return;
  const int width = layout.width, n_thread = row_threads.value();
  const int own = gpu::thread_in_grid() - out_row * n_thread;
  const int64_t row = work.source_row(out_row), read_row = greater<int64_t>(row, 0);
  const float* scales =
      reinterpret_cast<const float*>(layout.scales) + read_row * layout.row_groups.value();
  const int64_t first_byte = read_row * layout.row_stride;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(layout.codes) + (first_byte >> 2);
  T* out = static_cast<T*>(work.out) + out_row * width;
  const int head = (-gpu::misalignment(out) & (gpu::kVectorBytes - 1)) / sizeof(T);
  const int body = (width - head - (read_row == layout.n_row - 1 ? kOverhang : 0)) & -kWidth;
  const bool is_long = n_thread >= kLongRowThreads;
  const int lead = is_long ? own + (own & -kThreads) * (kVectors - 1) : own;
  const auto start = [&](int v) { return (lead + v * (is_long ? kThreads : n_thread)) * kWidth; };

  const int group_width = layout.group_size, group_bytes = layout.group_bytes;
  const int gap = kBits == 8 ? 0 : -group_width * kBits & 7;  // A group's spare bits.

  Codes<kBits, kWidth> codes[kVectors];
  uint32_t rests[kVectors];
  float own_scales[kVectors][2];
  int splits[kVectors];  // Where a vector's second group begins.
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    // Past the body it loads the first vector, since a branch would keep the loads apart.
    const uint32_t column = head + (start(v) < body ? start(v) : 0);
    const uint32_t group = group_size.divide_small(column);
    splits[v] = (group + 1) * group_width - column;
    rests[v] = codes[v].load_shifted(words, (first_byte & 3) * 8 + column * kBits + group * gap);
    own_scales[v][0] = scales[group], own_scales[v][1] = scales[group + (splits[v] < kWidth)];
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (gap) codes[v].close_gap(splits[v], gap, rests[v]);
    const float first = own_scales[v][0], second = own_scales[v][1];
    const auto vector = decode<T>(work.codec, codes[v], fmaxf(fabsf(first), fabsf(second)),
                                  [&](int i) { return i < splits[v] ? first : second; });
    if (start(v) < body)
      gpu::store_aligned(out + head + start(v), row < 0 ? gpu::Vector<T>{} : vector);
  }
#pragma unroll 1
  for (int i = own; i < width - body; i += n_thread) {
    const int column = i < head ? i : i + body;
    const int group = group_size.divide_small(column);
    const uint32_t top = code_at(layout.codes + first_byte + group * group_bytes,
                                 column - group * group_width, kBits);
    const float value = work.codec.decode<kBits>(top) * scales[group];
    out[column] = static_cast<T>(row < 0 ? 0 : saturate<T>(value));
  }
}

}  // namespace

bool suits_shifting(const Dequantize& work) {
  const Layout& layout = work.layout;
  const auto addresses =
      reinterpret_cast<uintptr_t>(layout.codes) | reinterpret_cast<uintptr_t>(layout.scales);
  return layout.width >= kLeastWidth && layout.width <= kMostWidth &&
         layout.group_size >= gpu::Vector<Float16>::kSize &&
         layout.group_stride == layout.group_bytes && addresses % 4 == 0;
}

void dequantize_shifted(Gpu device, const Dequantize& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    const int64_t least = ceil_div(work.layout.width / gpu::Vector<T>::kSize, kVectors);
    const Divisor row_threads(least < kLongRowThreads ? least
                                                      : ceil_div(least, kThreads) * kThreads);
    visit_bits(work.codec.format, [&](auto bits) {
      gpu::launch(device, {ceil_div(work.n_out_row() * row_threads.value(), kThreads), kThreads},
                  dequantize_shifted_kernel<T, decltype(bits)::value>, work,
                  Divisor(work.layout.group_size), row_threads);
    });
  });
}

}  // namespace pco::quantization
