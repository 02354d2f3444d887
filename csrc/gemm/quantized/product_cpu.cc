// Chooses the instruction set, prepares `x`, and shares the weight's rows among threads.
#include "gemm/quantized/product_cpu.h"

#include "cpu/threads.h"
#include "gemm/forced.h"
#include "formats/layout.h"
#include "gemm/quantized/kernel_cpu.h"

namespace pco::quantization {
namespace {

using gemm::is_forced;

// One lane at a time, for any CPU. On x86 it is slower than dequantizing: each `fma` is a call.
struct Portable {
  using Floats = float;
  using Shorts = int16_t;
  static constexpr int kLanes = 1, kXRows = 1;
  static constexpr int weight_rows(int) { return 1; }

  static float fma(float a, float b, float c) { return std::fma(a, b, c); }

  static float sum(float* lanes) {
    for (int half = kRun / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
    }
    return lanes[0];
  }

  static constexpr float kFp4Factor = 1;
  static float fp4_table(float scale) { return scale; }
  static float fp4_table(const Fp4Table& table) { return table.scale(); }

  static float fp4(const uint8_t* run, int lane, float scale) {
    return kFp4.values[code_at(run, column_of(lane, 4), 4) >> 28] * scale;
  }

  template <int kBits, int kTop>
  static Shorts unpack(const uint8_t* run, int lane) {
    return static_cast<int32_t>(code_at(run, lane, kBits)) >> (16 + kTop);
  }

  static float widen(Shorts half, int) { return static_cast<float>(bit_cast<Float16>(half)); }
};

constexpr CpuKernel kPortableKernel = {multiply_rows<Portable>, Portable::kXRows, 1};

const CpuKernel& choose_kernel() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && !is_forced("portable")) {
    return __builtin_cpu_supports("avx512bw") && !is_forced("avx2") ? kAvx512Kernel : kAvx2Kernel;
  }
#endif
  return kPortableKernel;
}

// What each value of a one-byte scale stands for.
struct ByteScales {
  float values[256];
  Fp4Table fp4_tables[256];

  explicit ByteScales(ScaleType type) {
    for (int byte = 0; byte < 256; ++byte) {
      values[byte] = decode_scale(type, byte);
      fp4_tables[byte] = kFp4;
      for (float& value : fp4_tables[byte].values) value *= values[byte];
    }
  }
};

const ByteScales* byte_scales(ScaleType type) {
  static const ByteScales e8m0(ScaleType::kE8M0), e4m3(ScaleType::kE4M3);
  return type == ScaleType::kFloat32 ? nullptr : type == ScaleType::kE8M0 ? &e8m0 : &e4m3;
}

template <typename T, int kBits>
PCO_CPU_CLONES void pack_row(const T* row, int depth, int tile_rows, float* __restrict packed) {
  for (int column = 0; column < depth; column += kRun, packed += tile_rows * kRun) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kRun; ++lane) {
      packed[lane] = static_cast<float>(row[column + column_of(lane, kBits)]);
    }
  }
}

// Writes `x` as PackedProduct describes it.
void pack(const CpuProduct& product, int x_rows, float* packed) {
  const int64_t depth = product.weights.depth;
  visit_up_to_float32(product.type, [&](auto element) {
    using T = decltype(element);
    const auto pack_one = product.weights.format.bits() == 4 ? pack_row<T, 4> : pack_row<T, 8>;
    cpu::parallel_for(product.n_row, depth * sizeof(float), [&](int first, int end) {
      for (int row = first; row < end; ++row) {
        const int top = row - row % x_rows;
        pack_one(static_cast<const T*>(product.x) + row * depth, depth,
                 min(x_rows, product.n_row - top), packed + top * depth + (row - top) * kRun);
      }
    });
  });
}

void apply_outer_scales(const CpuProduct& product, int first, int end) {
  const Weights& weights = product.weights;
  while (first < end) {
    const float scale = weights.outer_scale(product.expert, first);
    const int n = min(weights.outer_rows - first % weights.outer_rows, end - first);
    for (int64_t row = 0; row < product.n_row; ++row) {
      float* sums = product.result + row * weights.n_row + first;
      for (int i = 0; i < n; ++i) sums[i] *= scale;
    }
    first += n;
  }
}

constexpr int kAlignment = 64;  // Of the widest vector.

}  // namespace

bool is_worthwhile(Cpu, const Weights&, int64_t n_row) {
  if (is_forced("avx2") || is_forced("portable")) return true;
  if (is_forced("blas")) return false;
  const CpuKernel& kernel = choose_kernel();
#ifdef __x86_64__
  if (&kernel == &kPortableKernel) return false;
  // Paddle's BLAS is MKL, which runs at full speed only on Intel's CPUs. On others it never wins.
  if (!__builtin_cpu_is("intel")) return true;
#endif
  return n_row <= kernel.max_rows;
}

int64_t scratch_bytes(Cpu, const CpuProduct& product) {
  return int64_t{product.n_row} * product.weights.depth * sizeof(float) + kAlignment;
}

void multiply(Cpu, const CpuProduct& product, void* scratch) {
  const Weights& weights = product.weights;
  const CpuKernel& kernel = choose_kernel();
  auto* x = reinterpret_cast<float*>(ceil_div(reinterpret_cast<intptr_t>(scratch), kAlignment) *
                                     kAlignment);
  pack(product, kernel.x_rows, x);
  const ByteScales* scales = byte_scales(weights.scale_type);
  const PackedProduct packed = {weights,
                                product.expert,
                                Divisor(weights.block_rows),
                                x,
                                product.n_row,
                                scales ? scales->values : nullptr,
                                scales ? scales->fp4_tables : nullptr,
                                product.result};
  const int64_t bytes = kRowsTogether * weights.row_bytes() * product.n_row;
  cpu::parallel_for(ceil_div(weights.n_row, kRowsTogether), bytes, [&](int first, int end) {
    first *= kRowsTogether, end = min(end * kRowsTogether, weights.n_row);
    kernel.multiply(packed, first, end);
    if (weights.outer_scales.base) apply_outer_scales(product, first, end);
  });
}

}  // namespace pco::quantization
