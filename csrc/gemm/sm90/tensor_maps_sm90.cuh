// Describes a product's operands to TMA, Hopper's copy engine. It loads boxes of 64 x 64 16-bit
// elements, and gives zeros for those outside the tensor. The slices of a map may overlap, so
// the host can make it without knowing the counts, and one map serves a whole list of matrices.
#pragma once

#include <cuda.h>

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "gemm/kernels.h"
#include "gpu/vector.cuh"

namespace pco::gemm {

constexpr int kBox = 64;

struct BoxAt {
  int x, y, z;
};

// The first axis is contiguous, and `strides` has the bytes of the others. A box is 64, 32 or 16
// elements wide.
template <int kRank>
CUtensorMap map_tensor(const void* base, const cuuint64_t (&sizes)[kRank],
                       const cuuint64_t (&strides)[kRank - 1], uint32_t box_rows = kBox,
                       uint32_t box_width = kBox) {
  static const auto encode = [] {  // By name, so that the library loads where no driver is.
    void* function;
#if CUDART_VERSION >= 12050
    gpu::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault));
#else
    gpu::check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t box[] = {box_width, box_rows, 1, 1}, ones[] = {1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = box_width == kBox       ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_width == kBox / 2 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                             : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  if (!encode ||
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(base), sizes, strides,
             box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw DeviceError("the driver refused a tensor map");
  }
  return map;
}

// Slice z is a matrix of `n_row` by `width` that starts `z * step` bytes after `base`.
inline CUtensorMap map_slices(const char* base, uint64_t n_slice, uint64_t step, uint64_t n_row,
                              uint64_t width, uint32_t box_rows = kBox, uint32_t box_width = kBox) {
  return map_tensor<3>(base, {width, n_row, n_slice}, {2 * width, step}, box_rows, box_width);
}

// An expert's matrix is slice `index_of(expert)`.
inline CUtensorMap map_matrices(const Arrays& matrices, int n_row, int width,
                                uint32_t box_rows = kBox, uint32_t box_width = kBox) {
  return map_slices(matrices.base, matrices.max_index + 1,
                    max<int64_t>(matrices.step, gpu::kVectorBytes), n_row, width, box_rows,
                    box_width);
}

inline CUtensorMap map_rows(const void* matrix, int64_t n_row, int width, uint32_t box_rows = kBox,
                            uint32_t box_width = kBox) {
  return map_slices(static_cast<const char*>(matrix), 1, gpu::kVectorBytes, n_row, width, box_rows,
                    box_width);
}

// Slice z is the 64 rows from row z on. So a box can begin with zeros, and end at any row.
inline CUtensorMap map_windows(const void* matrix, int64_t n_row, int64_t width) {
  return map_slices(static_cast<const char*>(matrix), n_row, 2 * width, kBox, width);
}

// For a map of windows: the box with the i-th 64 of `rows`, from `column` on. If fewer than 64 are
// left, the box begins with zeros.
__device__ inline BoxAt window(Rows rows, int i, int column) {
  return {column, min(rows.count - (i + 1) * kBox, 0), rows.first + i * kBox};
}

using cute::SM90::GMMA::Major;

// For wgmma: the descriptor of the k-th 16 elements along K of adjacent boxes in shared memory.
// `kMajor` is their contiguous axis.
template <Major kMajor>
__device__ inline uint64_t describe(const void* boxes, int k) {
  constexpr int kRowBytes = 2 * kBox;
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.layout_type_ = static_cast<int>(cute::SM90::GMMA::LayoutType::B128);
  descriptor.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : kBox * kRowBytes / 16;
  descriptor.bitfield.stride_byte_offset_ = 8 * kRowBytes / 16;
  const uint32_t start = cute::cast_smem_ptr_to_uint(boxes) % (1 << 18) / 16;
  constexpr int kBytes = 16 * (kMajor == Major::K ? 2 : kRowBytes);
  return descriptor.desc_ | (start + k * kBytes / 16);
}

}  // namespace pco::gemm
