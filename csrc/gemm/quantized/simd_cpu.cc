// Chooses the instruction set, prepares `x`, and shares the weight's rows among threads.
#include "gemm/quantized/simd_cpu.h"

#include "cpu/threads.h"
#include "formats/layout.h"
#include "gemm/quantized/kernel_cpu.h"

namespace pco::gemm::quantized {
namespace {

using formats::code_at;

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

  template <int kBits>
  static float integers(const uint8_t* run, int lane) {
    return code_at(run, column_of(lane, kBits), kBits) >> (32 - kBits);
  }

  template <int kBits, int kTop>
  static Shorts unpack(const uint8_t* run, int lane) {
    return static_cast<int32_t>(code_at(run, lane, kBits)) >> (16 + kTop);
  }

  static float widen(Shorts half, int) { return static_cast<float>(bit_cast<Float16>(half)); }
};

constexpr IsaKernel kPortableKernel = {pack_in_tiles<Portable::kXRows>, multiply_rows<Portable>};

const IsaKernel& choose_kernel(const Product& product, int n_row) {
#ifdef __x86_64__
  const Isa isa = allowed_isa();
  if (isa == Isa::kAvx512) return kAvx512Kernel;
  if (isa == Isa::kAvx2) {
    const Operand& b = product.b[0];
    if (n_row > kIndependentRows) return kAvx2PanelsKernel;
    const bool has_nibbles = b.element == Element::kE2M1 && b.scale_type != ScaleType::kFloat32;
    const bool fits = product.k % kNibbleStep == 0 && product.k <= kMaxNibbleDepth;
    const bool fills_steps = b.group_size == kNibbleStep / 2 || b.group_size % kNibbleStep == 0;
    if (b.element == Element::kUInt4 && fits && fills_steps) return kAvx2IntegerNibblesKernel;
    return has_nibbles && fits ? kAvx2NibblesKernel : kAvx2Kernel;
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
  return size_of(type) > 1 ? nullptr : type == ScaleType::kE8M0 ? &e8m0 : &e4m3;
}

template <typename T, int kBits>
PCO_CPU_CLONES void pack_row(const T* row, int k, int tile_rows, float* __restrict packed) {
  for (int column = 0; column < k; column += kRun, packed += tile_rows * kRun) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kRun; ++lane) {
      packed[lane] = static_cast<float>(row[column + column_of(lane, kBits)]);
    }
  }
}

void apply_outer_scales(const PackedProduct& product, int first, int end) {
  const Operand& b = product.b;
  while (first < end) {
    const float scale = b.outer_scale(product.expert, first);
    const int count = min(b.outer_rows - first % b.outer_rows, end - first);
    for (int64_t row = 0; row < product.n_row; ++row) {
      float* sums = product.result + row * product.n + first;
      for (int i = 0; i < count; ++i) sums[i] *= scale;
    }
    first += count;
  }
}

constexpr int kAlignment = 64;  // Of the widest vector.

PackedProduct describe(const Operand& b, int n, int k, const CpuTask& task, const float* x) {
  PackedProduct packed{b, n, k, task.expert, Divisor(b.block_rows), x, task.rows.count};
  if (const ByteScales* scales = byte_scales(b.scale_type)) {
    packed.byte_scales = scales->values, packed.fp4_tables = scales->fp4_tables;
  }
  packed.result = static_cast<float*>(task.sums);
  return packed;
}

// An outer scale belongs to rows of the weight, so here it goes into the columns of `x`.
template <typename T>
PCO_CPU_CLONES void scale_row(const T* row, int width, const Operand& b, int expert, float* to) {
  const int step = b.stored.contains(formats::kOuterScales) ? b.outer_rows : width;
  for (int first = 0; first < width; first += step) {
    const float scale = b.outer_scale(expert, first);
    for (int i = first; i < first + step; ++i) to[i] = static_cast<float>(row[i]) * scale;
  }
}

}  // namespace

void pack_tiles(const Product& product, Rows rows, int x_rows, float* packed) {
  const int64_t k = product.k;
  visit_up_to_float32(product.type, [&](auto element) {
    using T = decltype(element);
    const bool has_nibbles = formats::encoding_of(product.b[0].element).bits() == 4;
    const auto pack_one = has_nibbles ? pack_row<T, 4> : pack_row<T, 8>;
    cpu::parallel_for(rows.count, k * sizeof(float), [&](int first, int end) {
      for (int row = first; row < end; ++row) {
        const int top = row - row % x_rows;
        pack_one(product.a_data<T>() + (rows.first + row) * k, k, min(x_rows, rows.count - top),
                 packed + top * k + (row - top) * kRun);
      }
    });
  });
}

bool beats_blas(int64_t n_row) {
  if (is_forced("portable")) return true;
  if (is_forced("blas")) return false;
#ifdef __x86_64__
  // Paddle's BLAS is MKL, which runs at full speed only on Intel's CPUs. There it repays
  // dequantizing for this many rows.
  const Isa isa = allowed_isa();
  return isa == Isa::kAvx2 || (isa == Isa::kAvx512 && (n_row <= 128 || !__builtin_cpu_is("intel")));
#else
  return n_row <= kIndependentRows;
#endif
}

// A kernel may pack up to 8 more rows.
int64_t scratch_bytes(const Product& product, int64_t n_row) {
  return (n_row + 8) * product.k * sizeof(float) + kAlignment;
}

void multiply_simd(Cpu, const Product& product, const CpuTask& task) {
  const Operand& b = product.b[task.part];
  const IsaKernel& kernel = choose_kernel(product, task.rows.count);
  const intptr_t scratch = reinterpret_cast<intptr_t>(task.scratch);
  auto* x = reinterpret_cast<float*>(ceil_div(scratch, kAlignment) * kAlignment);
  kernel.pack(product, task.rows, x);
  const PackedProduct packed = describe(b, product.n, product.k, task, x);
  const int64_t bytes = kRowsTogether * row_bytes(product) * task.rows.count;
  cpu::parallel_for(ceil_div(product.n, kRowsTogether), bytes, [&](int first, int end) {
    first *= kRowsTogether, end = min(end * kRowsTogether, product.n);
    kernel.multiply(packed, first, end);
    if (b.stored.contains(formats::kOuterScales)) apply_outer_scales(packed, first, end);
  });
}

void multiply_transposed(Cpu, const Product& product, const CpuTask& task) {
#ifdef __x86_64__
  const Operand& b = product.b[task.part];
  const int64_t width = product.k, top = task.rows.first + int64_t{task.part} * product.m;
  float* const x = static_cast<float*>(task.scratch);
  visit_up_to_float32(product.type, [&](auto element) {
    const auto* rows = product.a_data<decltype(element)>() + top * width;
    cpu::parallel_for(task.rows.count, width * sizeof(float), [&](int first, int end) {
      for (int row = first; row < end; ++row)
        scale_row(rows + row * width, width, b, task.expert, x + row * width);
    });
  });
  const PackedProduct packed = describe(b, product.k, product.n, task, x);
  const RangeKernel kernel = allowed_isa() == Isa::kAvx512 ? kAvx512Gradient : kAvx2Gradient;
  constexpr int kColumns = 4 * kRun;  // The widest tile.
  const int64_t bytes = kColumns * width * task.rows.count;
  cpu::parallel_for(ceil_div(product.n, kColumns), bytes, [&](int first, int end) {
    kernel(packed, first * kColumns, min(end * kColumns, product.n));
  });
#endif
}

}  // namespace pco::gemm::quantized
