// What simd_cpu.cc hands to the kernel, which is compiled once for each instruction set.
#pragma once

#include "core/broadcast.h"
#include "gemm/kernels.h"

namespace pco::gemm::quantized {

// The value of each e2m1 code, times a scale.
struct alignas(64) Fp4Table {
  float values[16];

  float scale() const { return values[2]; }
};

constexpr Fp4Table kFp4 = {{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6}};

struct PackedProduct {
  Operand b;
  int n, k;  // The rows and the columns of the weight.
  int expert;
  Divisor block_rows;
  const float* x;  // As the kernel's `pack` wrote it.
  int n_row;
  const float* byte_scales;    // The value of each byte, or null if the scales are wider.
  const Fp4Table* fp4_tables;  // kFp4 times each of `byte_scales`, which saves a multiplication.
  float* result;
};

// The column of a run that a lane holds. A run of 4-bit codes is two words, and repeating them
// across a vector gives the first to the even lanes and the second to the odd ones.
constexpr int column_of(int lane, int bits) { return bits == 4 ? lane / 2 + lane % 2 * 8 : lane; }

// Threads and blocks take weight rows in multiples of this: whole tiles, and a cache line of
// results.
constexpr int kRowsTogether = 16;

// The columns that the kernel for 4-bit codes takes at once, and the most whose scales it holds.
constexpr int kNibbleStep = 64, kMaxNibbleDepth = 1 << 15;

using RangeKernel = void (*)(const PackedProduct&, int first, int end);

struct IsaKernel {
  void (*pack)(const Product&, Rows, float* packed);  // Some rows of `a`.
  RangeKernel multiply;                               // For these rows of the weight.
};

extern const IsaKernel kAvx512Kernel, kAvx2Kernel, kAvx2NibblesKernel, kAvx2IntegerNibblesKernel,
    kAvx2PanelsKernel;
// For these columns of the weight. `x` is [rows, n], and the result [rows, k].
extern const RangeKernel kAvx512Gradient, kAvx2Gradient;

// For kernel_cpu.h: tiles of `x_rows` rows, of which the last may have fewer. Each tile is
// [K / kRun, its rows, kRun], and the columns of a run are in the order of `column_of`.
void pack_tiles(const Product&, Rows, int x_rows, float* packed);

}  // namespace pco::gemm::quantized
