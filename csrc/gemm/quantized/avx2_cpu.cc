#ifdef __x86_64__
#include <immintrin.h>

#include <cstring>

#include "cpu/threads.h"
#include "cpu/vectors_avx2.h"
#include "gemm/quantized/simd_cpu.h"

PCO_BEGIN_TARGET(PCO_AVX2)
#include "gemm/quantized/gradient_cpu.h"
#include "gemm/quantized/nibbles_avx2_cpu.h"
#include "gemm/quantized/panels_avx2_cpu.h"

namespace pco::gemm::quantized {

const IsaKernel kAvx2Kernel = {pack_in_tiles<Avx2::kXRows>, multiply_rows<Avx2>};
const IsaKernel kAvx2NibblesKernel = {pack_for_nibbles<false>, multiply_nibbles};
const IsaKernel kAvx2IntegerNibblesKernel = {pack_for_nibbles<true>, multiply_integer_nibbles};
const IsaKernel kAvx2PanelsKernel = {pack_panels, multiply_panels};
const RangeKernel kAvx2Gradient = multiply_gradient<Avx2>;

}  // namespace pco::gemm::quantized
PCO_END_TARGET
#endif
