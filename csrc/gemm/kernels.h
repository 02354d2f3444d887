// The kernels of a product. The tables in dispatch.cc say what each one serves.
#pragma once

#include <cstdlib>
#include <string_view>

#include "gemm/product.h"

namespace pco::gemm {

// For tests and benchmarks: PCO_PRODUCTS names the code of an older GPU or CPU to run on a newer
// one.
inline bool is_forced(std::string_view name) {
  const char* value = std::getenv("PCO_PRODUCTS");
  return value && name == value;
}

// The newest kernels that both this build and the current GPU have.
enum class Arch { kPortable, kAmpere, kHopper };
Arch current_arch(Gpu);

// The same, but no newer than PCO_PRODUCTS allows.
inline Arch allowed_arch(Gpu device) {
  if (is_forced("blas")) return Arch::kPortable;
  const bool as_ampere = is_forced("ampere") || is_forced("two_stages");
  return min(current_arch(device), as_ampere ? Arch::kAmpere : Arch::kHopper);
}

// The widest vector instructions that the CPU has, and that PCO_PRODUCTS allows.
enum class Isa { kBaseline, kAvx2, kAvx512 };
inline Isa allowed_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && !is_forced("portable")) {
    return __builtin_cpu_supports("avx512bw") && !is_forced("avx2") ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

// A GPU kernel computes a whole product, with its epilogue.
using GpuFunction = void(Gpu, const Product&, const Plan&);

// A CPU kernel computes one expert's sums for one part of `b`.
struct CpuTask {
  int expert;
  Rows rows;
  int part;
  void* sums;  // Of Accumulator<T>: [rows, N], or for kWeightGrad [lda, N].
  void* scratch;
};
using CpuFunction = void(Cpu, const Product&, const CpuTask&);

// Up to this many tokens, a row of a forward product has the same bits beside any other rows. On
// the CPU that holds for float32, and on a GPU wherever it has a kernel. Generation builds on that.
constexpr int kIndependentRows = 8;

inline bool has_few_tokens(const Product& product) {
  const int64_t n_token = product.n_expert ? product.n_token : product.m;
  return n_token > 0 && n_token <= kIndependentRows;
}

namespace dense {

constexpr int kManyRows = 128, kFewRows = 16;  // The values of `Plan::tile_m`.
constexpr int kFewColumns = 32;                // Of a tile of `multiply_few_columns`.

// Whether all rows of the operands start at multiples of 16 bytes.
bool has_aligned_rows(const Product&);

GpuFunction multiply_dots, multiply_few_columns, multiply_mma, multiply_wgmma;
CpuFunction multiply_few_rows, multiply_dots, multiply_float32;

// Whether `multiply_float32` is faster than Paddle's BLAS on this CPU.
bool beats_blas(const Product&, int64_t n_row);

}  // namespace dense

// These kernels decode `b` in registers, and so never write it out as floats.
namespace quantized {

// They take a row's codes in runs of this many, each of which has one scale.
constexpr int kRun = 16;
// On tensor cores, the scales of this many columns are fetched at once: one, or NVFP4's two.
constexpr int kScaledColumns = 2 * kRun;
// The most groups in a row of integers, whose scales the CPU's kernel holds on its stack.
constexpr int kMaxIntegerGroups = 2048;

inline int64_t row_bytes(const Product& product) {
  if (product.form == Form::kLinear) return int64_t{product.k} * size_of(product.type);
  return int64_t{product.k} * formats::encoding_of(product.b[0].element).bits() / 8;
}

GpuFunction multiply_fma, multiply_mma, multiply_wgmma;  // `multiply_mma` also takes Form::kLinear.
CpuFunction multiply_simd, multiply_transposed;          // The second needs AVX2.

// Whether those two are faster on this CPU than dequantizing for Paddle's BLAS.
bool beats_blas(int64_t n_row);
int64_t scratch_bytes(const Product&, int64_t n_row);

namespace large {

// It takes the scales of this many rows of `b` at a time. They must not cross the end of a matrix
// or of a block, and must share their outer scale.
constexpr int kScaledRows = 8;

GpuFunction multiply_wgmma;

}  // namespace large
}  // namespace quantized

// Here `a` is quantized too: it has e4m3 codes, and a float32 scale for each kGroup of a row.
namespace fp8 {

constexpr int kGroup = 128, kTileM = 128, kTileN = 2 * kGroup;

GpuFunction multiply_wgmma;

}  // namespace fp8
}  // namespace pco::gemm
