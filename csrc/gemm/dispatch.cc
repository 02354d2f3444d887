// A row for each kernel. The first that serves a product runs it.
#include "gemm/dispatch.h"

namespace pco::gemm {
namespace {

using E = Element;
using quantized::kRun;

constexpr EnumSet<Form> kPlain = {Form::kPlain}, kLinear = {Form::kLinear},
                        kAllForms = {Form::kPlain, Form::kTransposed, Form::kWeightGrad};
constexpr EnumSet<E> k16Bits = {E::kFloat16, E::kBFloat16},
                     kUpToFloat32 = {E::kFloat16, E::kBFloat16, E::kFloat32},
                     kFloats = {E::kFloat16, E::kBFloat16, E::kFloat32, E::kFloat64},
                     kSmallFloats = {E::kE4M3, E::kE5M2, E::kE4M3Full, E::kE5M2Full,
                                     E::kE4M7, E::kE3M2, E::kE2M3,     E::kE2M1};
constexpr EnumSet<E> kIntegers = {E::kUInt4, E::kUInt8};
constexpr EnumSet<E> kAllCodes = kSmallFloats.with(E::kUInt4).with(E::kUInt8);
constexpr int kVectorBytes = 16;

bool is_served(const Serves& serves, const Product& product, int64_t n_row) {
  return serves.forms.contains(product.form) && serves.a.contains(product.a.element) &&
         serves.b.contains(product.b[0].element) && n_row <= serves.max_rows &&
         (!serves.fits || serves.fits(product, n_row));
}

// Whether each tensor starts at a multiple of `bytes`. The slices of one tensor need not.
bool are_tensors_aligned(const Arrays& arrays, int bytes) {
  return (arrays.index ? arrays : Arrays{arrays.base}).are_aligned(bytes);
}

// Whether the rows of a quantized `b` are whole runs without gaps, with their scales beside them.
bool has_whole_runs(const Product& product, int64_t = 0) {
  for (int part = 0; part < product.n_part; ++part) {
    const Operand& b = product.b[part];
    const int scale_alignment = b.scale_type == ScaleType::kE4M3 ? 2 : size_of(b.scale_type);
    const int width = product.form == Form::kTransposed ? product.n : product.k;
    const bool fits = b.stored.contains(formats::kScales) &&
                      formats::kTunedFields.contains(b.stored) && b.outer_rows > 0 &&
                      (width | b.group_size) % kRun == 0 && b.elements().base &&
                      are_tensors_aligned(b.elements(), kVectorBytes) &&
                      are_tensors_aligned(b.scales(), scale_alignment);
    if (!fits) return false;
  }
  return true;
}

constexpr CpuKernel kCpuKernels[] = {
    {quantized::multiply_simd,
     {kPlain, kUpToFloat32, kSmallFloats, kMaxSize,
      [](const Product& product, int64_t n_row) {
        return has_whole_runs(product) && quantized::beats_blas(n_row);
      }},
     quantized::scratch_bytes},
    {quantized::multiply_simd,
     {kPlain, kUpToFloat32, kIntegers, kMaxSize,
      [](const Product& product, int64_t n_row) {
        return has_whole_runs(product) && product.b[0].row_groups <= quantized::kMaxIntegerGroups &&
               quantized::beats_blas(n_row);
      }},
     quantized::scratch_bytes},
    {quantized::multiply_transposed,
     {{Form::kTransposed},
      kUpToFloat32,
      kAllCodes,
      kMaxSize,
      [](const Product& product, int64_t n_row) {
        return allowed_isa() != Isa::kBaseline && has_whole_runs(product) &&
               quantized::beats_blas(n_row);
      }},
     quantized::scratch_bytes},
    {dense::multiply_few_rows, {kPlain, kFloats, kFloats, kIndependentRows}},
    {dense::multiply_dots, {{Form::kTransposed}, {E::kFloat32}, kUpToFloat32, kIndependentRows}},
    {dense::multiply_float32,
     {kAllForms, {E::kFloat32}, kUpToFloat32, kMaxSize, dense::beats_blas}},
};

#ifdef PCO_WITH_GPU
// The codes that decoders_gpu.cuh turns into the operands of tensor cores.
constexpr EnumSet<E> kPairCodes = {E::kE4M3, E::kE4M3Full, E::kE2M1, E::kUInt4, E::kUInt8};

// The dense kernels need groups. binding/products.cc runs a dequantized product as one group.
bool is_grouped(const Product& product, int64_t) { return product.n_expert > 0; }

bool has_few_columns(const Product& product, int64_t) {
  return product.n_expert > 0 && product.n <= 2 * dense::kFewColumns && !product.epilogue.gated &&
         !product.epilogue.accumulates;
}

// Whether rows of `b` of this width have their scales as the tensor cores' decoders take them.
bool has_scaled_columns(const Product& product, int width) {
  const Operand& b = product.b[0];
  return width % quantized::kScaledColumns == 0 &&
         (b.scale_type == ScaleType::kE4M3 || b.group_size % quantized::kScaledColumns == 0);
}

bool fits_quantized_mma(const Product& product, int64_t = 0) {
  return has_whole_runs(product) && has_scaled_columns(product, product.k);
}

bool has_whole_vectors(const Product& product, int64_t) {
  for (int part = 0; part < product.n_part; ++part) {
    if (!product.b[part].elements().are_aligned(kVectorBytes)) return false;
  }
  return quantized::row_bytes(product) % kVectorBytes == 0;
}

// The rows that a tile should hold. Experts' rows vary, and one that has more than a tile has its
// weights decoded again, so this is 1.5 times the mean.
int64_t busy_rows(const Product& product) {
  if (product.n_expert == 0) return product.m;
  return ceil_div(int64_t{3} * product.m, int64_t{2} * product.n_expert);
}

// The least power of two that holds those rows, within these bounds.
template <int kLeast, int kMost>
int tile_from(const Product& product) {
  const int64_t rows = max<int64_t>(busy_rows(product), 1);
  return clamp<int64_t>(int64_t{1} << bit_width(rows - 1), kLeast, kMost);
}

// Few tokens keep the tile of one token. So does a narrow layer, such as a router, to get more
// blocks.
template <int kMost>
int mma_tile(const Product& product) {
  constexpr int kNarrow = 512;
  const bool is_small = has_few_tokens(product) || (product.n_expert == 0 && product.n <= kNarrow);
  return is_small ? 8 : tile_from<8, kMost>(product);
}

int one_or_four(const Product& product) { return busy_rows(product) > 1 ? 4 : 1; }

#ifdef PCO_WITH_SM90
// Whether Hopper's copy engine can address the matrices of `b`.
bool fits_tensor_maps(const Product& product) {
  const auto fit = [](const Arrays& b) { return b.max_index < INT32_MAX && b.step >> 40 == 0; };
  return fit(product.b[0].elements()) && fit(product.b[1].elements());
}

// The tiles of a product without groups.
int64_t count_tiles(const Product& product, int tile_m, int tile_n) {
  return ceil_div(product.m, tile_m) *
         ceil_div(int64_t{product.n} * (1 + (product.n_part == 2)), tile_n);
}

// The most rows at which `quantized::multiply_mma` is the faster kernel.
int most_mma_rows(const Product& product) {
  if (product.n_expert > 0) return 16;
  // A small matrix has too few of the wgmma kernel's tiles.
  if (int64_t{product.n} * product.k * (1 + product.epilogue.gated) <= 1 << 24) return 32;
  // On a wide one in 4 bits, the time goes into reading `a` again for each tile.
  const bool is_wide = count_tiles(product, 128, 128) >= 100;
  return is_wide && formats::encoding_of(product.b[0].element).bits() == 4 ? kIndependentRows : 16;
}

bool fits_quantized_wgmma(const Product& product, int64_t) {
  return busy_rows(product) > most_mma_rows(product) && fits_quantized_mma(product) &&
         fits_tensor_maps(product);
}

// Whether all of the epilogue's rows are whole, aligned vectors.
bool has_aligned_results(const Product& product) {
  const Epilogue& epilogue = product.epilogue;
  return epilogue.n_out % 8 == 0 && epilogue.out.are_aligned(kVectorBytes) &&
         Arrays::at(epilogue.projections).are_aligned(kVectorBytes);
}

// What the two kernels on sm90/tile_queue_sm90.cuh need.
bool fits_tile_queue(const Product& product) {
  return product.m > 0 && product.m < kMaxSize / 2 && product.k > 0 && product.k < kMaxSize / 2 &&
         (!product.sources || product.n_token > 0) && has_aligned_results(product) &&
         has_whole_runs(product) && fits_tensor_maps(product);
}

// Otherwise `a` is rounded and widened again, for one of the kernels below.
bool fits_fp8_wgmma(const Product& product, int64_t) {
  constexpr int kMinTiles = 48;
  const Operand& b = product.b[0];
  const bool is_worth_it =
      !has_few_tokens(product) && busy_rows(product) > 16 &&
      (product.n_expert > 0 ||
       (product.m > 64 && count_tiles(product, fp8::kTileM, fp8::kTileN) >= kMinTiles));
  return is_worth_it && size_of(product.type) == 2 && fits_tile_queue(product) &&
         b.scale_type == ScaleType::kFloat32 &&
         (b.row_groups == 1 || b.group_size % fp8::kGroup == 0) &&
         !(product.epilogue.gated && product.epilogue.order == Order::kInterleaved);
}

bool fits_large_wgmma(const Product& product, int64_t) {
  using quantized::large::kScaledRows;
  const bool is_plain = product.form == Form::kPlain;
  const int height = is_plain ? product.n : product.k, width = is_plain ? product.k : product.n;
  for (int part = 0; part < product.n_part; ++part) {
    const Operand& b = product.b[part];
    if ((b.block_rows > 1 && b.block_rows % kScaledRows) ||
        (!is_plain && b.outer_rows % kScaledRows))
      return false;
  }
  // With fewer rows or tiles, `quantized::multiply_wgmma` is faster.
  constexpr int kMinRows = 64, kMinTiles = 132;
  const bool has_few = busy_rows(product) <= kMinRows ||
                       (product.n_expert == 0 && count_tiles(product, 128, 128) <= kMinTiles);
  return !(is_plain && has_few) && height % kScaledRows == 0 &&
         has_scaled_columns(product, width) && fits_tile_queue(product);
}

bool fits_dense_wgmma(const Product& product, int64_t) {
  const Epilogue& epilogue = product.epilogue;
  const int64_t n_row = product.form == Form::kWeightGrad ? product.k : product.m;
  const int64_t n_gathered = product.sources ? product.n_token * (product.k / 8) : 1;
  return product.n_expert > 0 && n_gathered > 0 && n_gathered <= UINT32_MAX && product.lda > 0 &&
         n_row > 0 && n_row < kMaxSize / 2 && dense::has_aligned_rows(product) &&
         fits_tensor_maps(product) && has_aligned_results(product) &&
         epilogue.bias[0].are_aligned(kVectorBytes) && epilogue.bias[1].are_aligned(kVectorBytes);
}
#endif

// The limits on the rows were measured on an H100. Past that of a quantized kernel, it is faster to
// dequantize first. Up to that of the first dense row, reading the weights is all that counts.
// clang-format off
constexpr GpuKernel kGpuKernels[] = {
#ifdef PCO_WITH_SM90
    {fp8::multiply_wgmma, Arch::kHopper,
     {kPlain, {E::kE4M3}, {E::kE4M3}, kMaxSize, fits_fp8_wgmma},
     /*gathers=*/true, [](const Product&) { return fp8::kTileM; }, /*finds_tiles=*/false,
     Adds::kLowRank},
    {quantized::large::multiply_wgmma, Arch::kHopper,
     {{Form::kPlain, Form::kTransposed}, k16Bits, kPairCodes, kMaxSize, fits_large_wgmma},
     /*gathers=*/true, [](const Product&) { return kTallRows; }, /*finds_tiles=*/false,
     Adds::kLowRank},
    {quantized::multiply_wgmma, Arch::kHopper,
     {kPlain, k16Bits, kPairCodes, 768, fits_quantized_wgmma},
     /*gathers=*/false, tile_from<32, 128>},
#endif
    {quantized::multiply_mma, Arch::kAmpere,
     {kPlain, k16Bits, kPairCodes, 64, fits_quantized_mma},
     /*gathers=*/true, mma_tile<16>, /*finds_tiles=*/true},
    {quantized::multiply_fma, Arch::kPortable,
     {kPlain, kUpToFloat32, kAllCodes, 12, has_whole_runs},
     /*gathers=*/true, one_or_four, /*finds_tiles=*/true},
    {quantized::multiply_mma, Arch::kAmpere,
     {kLinear, k16Bits, k16Bits, 32, has_whole_vectors},
     /*gathers=*/false, mma_tile<32>},
    {dense::multiply_dots, Arch::kPortable,
     {kLinear, kUpToFloat32, kUpToFloat32, kIndependentRows},
     /*gathers=*/false, one_or_four},
    {dense::multiply_mma, Arch::kAmpere,
     {kPlain, kUpToFloat32, kUpToFloat32, 8, is_grouped},
     /*gathers=*/true, [](const Product&) { return dense::kFewRows; }, /*finds_tiles=*/true,
     Adds::kAddends},
    {dense::multiply_few_columns, Arch::kAmpere,
     {kAllForms, k16Bits, k16Bits, kMaxSize, has_few_columns},
     /*gathers=*/true, [](const Product&) { return dense::kManyRows; }},
#ifdef PCO_WITH_SM90
    {dense::multiply_wgmma, Arch::kHopper,
     {kAllForms, k16Bits, k16Bits, kMaxSize, fits_dense_wgmma},
     /*gathers=*/true, [](const Product&) { return dense::kManyRows; }, /*finds_tiles=*/false,
     Adds::kLowRank},
#endif
    {dense::multiply_mma, Arch::kAmpere,
     {kAllForms, kUpToFloat32, kUpToFloat32, kMaxSize, is_grouped},
     /*gathers=*/true, [](const Product&) { return dense::kManyRows; }, /*finds_tiles=*/false,
     Adds::kAddends},
};
// clang-format on
#endif

}  // namespace

bool dense::has_aligned_rows(const Product& product) {
  const int vector = kVectorBytes / size_of(product.type);
  const int b_columns = product.form == Form::kTransposed ? product.k : product.epilogue.n_out;
  return product.lda % vector == 0 && b_columns % vector == 0 &&
         product.a.elements().are_aligned(kVectorBytes) &&
         product.b[0].elements().are_aligned(kVectorBytes) &&
         product.b[1].elements().are_aligned(kVectorBytes);
}

const CpuKernel* choose_kernel(Cpu, const Product& product, int64_t n_row) {
  for (const CpuKernel& kernel : kCpuKernels) {
    if (is_served(kernel.serves, product, n_row)) return &kernel;
  }
  return nullptr;
}

#ifdef PCO_WITH_GPU
const GpuKernel* choose_kernel(Gpu device, const Product& product) {
  const Arch arch = allowed_arch(device);
  const int64_t mean_rows = ceil_div(product.m, max(product.n_expert, 1));
  for (const GpuKernel& kernel : kGpuKernels) {
    if (kernel.arch > arch || (product.sources && !kernel.gathers)) continue;
    if (product.epilogue.addends[0] && kernel.adds != Adds::kAddends) continue;
    if (is_served(kernel.serves, product, mean_rows)) return &kernel;
  }
  return nullptr;
}
#endif

}  // namespace pco::gemm
