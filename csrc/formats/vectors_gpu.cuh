// Decodes one 16-byte vector of a dequantized row. Loading and decoding are separate, so that the
// loads of several vectors can be in flight at once.
#pragma once

#include <algorithm>

#include "formats/codes_gpu.cuh"
#include "formats/layout.h"

namespace pco::formats {

// Reserved codes and values that overflow T are rare, so one test for the vector guards both.
template <typename T, int kBits, int kWidth>
__device__ inline gpu::Vector<T> decode(const Codec& codec, const Codes<kBits, kWidth>& codes,
                                        float scale) {
  // Adding the number of reserved codes to a reserved magnitude carries into the sign bit.
  uint32_t carries = 0;
#pragma unroll
  for (int w = 0; kBits == 8 && w < codes.kWords; ++w) {
    carries |= (codes.words[w] & 0x7f7f7f7f) + codec.encoding.reserved_codes * 0x01010101u;
  }
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = codec.decode<kBits, false>(codes.top(i)) * scale;
  if (carries & 0x80808080 || may_overflow<T>(scale, codec.largest)) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      // Decoding again here would keep 8 more registers alive, and cost a tenth of the speed.
      const bool is_reserved = (codes.top(i) >> 24 & 0x7f) + codec.encoding.reserved_codes > 0x7f;
      if (kBits == 8 && is_reserved) values[i] = bit_cast<float>(kQuietNaN) * scale;
      values[i] = saturate<T>(values[i]);
    }
  }
  return gpu::round_to<T>(values);
}

template <typename T, int kBits, int kWidth>
__device__ inline gpu::Vector<T> decode(const Codes<kBits, kWidth>& codes, uint32_t zero,
                                        float scale) {
  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = codes.distance(i, zero) * scale;
  if (may_overflow<T>(scale, UINT8_MAX)) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = saturate<T>(values[i]);
  }
  return gpu::round_to<T>(values);
}

// A scale as it lies in memory, so that its load can be in flight with the others.
template <ScaleType kType>
struct StoredScale {
  Unsigned<size_of(kType)> bits;

  __device__ void load(const uint8_t* from) {
    bits = *reinterpret_cast<const decltype(bits)*>(from);
  }

  __device__ float value() const {
    if constexpr (kType == ScaleType::kFloat32) {
      return bit_cast<float>(bits);
    } else {
      return decode_scale(kType, bits);
    }
  }
};

// The same for integers, with the zero point. kFloat16 stands for both types of that size.
template <ScaleType kType>
struct StoredGrid {
  uint32_t scale, zero;

  __device__ void load(const Layout& layout, uint64_t group, int bits) {
    scale = reinterpret_cast<const Unsigned<size_of(kType)>*>(layout.scales)[group];
    zero = layout.zeros ? layout.zeros[group] : 1 << (bits - 1);
  }

  __device__ float value(ScaleType type) const {
    return kType == ScaleType::kFloat32 ? bit_cast<float>(scale) : half_scale(type, scale);
  }
};

// Rows, vectors and threads are counted in 32 bits, and rounded up to whole blocks.
constexpr int64_t kMaxIndex = INT32_MAX - 1024;

struct Strides {
  Divisor group_vectors;
  int64_t scale_row_bytes;

  Strides(const Layout& layout, int vector_size)
      : group_vectors(layout.group_size / vector_size),
        scale_row_bytes(layout.row_groups.value() * layout.scale_stride) {}
};

// The codes and the scale of one vector. S is a scheme's `Traits`.
template <typename T, typename S>
class StoredVector {
 public:
  static constexpr int kWidth = gpu::Vector<T>::kSize;

  // Whether rows and groups are made of full, aligned vectors.
  static bool fits(const Layout& layout) {
    const auto scales = reinterpret_cast<uintptr_t>(layout.scales) | layout.scale_stride;
    const auto codes =
        reinterpret_cast<uintptr_t>(layout.codes) | layout.row_stride | layout.group_stride;
    return (layout.width | layout.group_size) % kWidth == 0 &&
           scales % size_of(S::kScaleType) == 0 &&
           codes % Codes<S::kBits, kWidth>::kLoadBytes == 0 &&
           std::max({layout.width / kWidth, layout.first_row + layout.n_row, layout.group_stride,
                     layout.matrix_rows.value()}) < kMaxIndex;
  }

  __device__ void load(const Layout& layout, const Strides& strides, uint32_t row,
                       uint32_t vector) {
    const uint8_t* row_codes = layout.codes + row * layout.row_stride;
    const uint64_t scale_row = S::kGroupSize > 0 ? row : layout.scale_row(row);
    const uint8_t* row_scales = layout.scales + scale_row * strides.scale_row_bytes;
    if constexpr (S::kIsInteger) {
      codes_.load(row_codes + uint64_t{vector} * codes_.kBytes);
      scale_.load(layout,
                  row * layout.row_groups.value() + strides.group_vectors.divide_small(vector),
                  S::kBits);
    } else if constexpr (S::kGroupSize > 0) {
      codes_.load(row_codes + uint64_t{vector} * codes_.kBytes);
      scale_.load(row_scales + vector / (S::kGroupSize / kWidth));
    } else {
      const uint64_t group = strides.group_vectors.divide_small(vector);
      const uint32_t in_group = vector - group * strides.group_vectors.value();
      codes_.load(row_codes + group * static_cast<uint32_t>(layout.group_stride) +
                  in_group * codes_.kBytes);
      scale_.load(row_scales + group * static_cast<uint32_t>(layout.scale_stride));
    }
  }

  __device__ gpu::Vector<T> values(const Layout& layout, const Codec& codec,
                                   const OuterScale& outer) const {
    if constexpr (S::kIsInteger) {
      return decode<T>(codes_, scale_.zero, scale_.value(layout.scale_type));
    } else {
      return decode<T>(codec, codes_,
                       S::kHasOuterScale ? outer.apply(scale_.value()) : scale_.value());
    }
  }

 private:
  Codes<S::kBits, kWidth> codes_;
  std::conditional_t<S::kIsInteger, StoredGrid<S::kScaleType>, StoredScale<S::kScaleType>> scale_;
};

// As `visit_traits`, but for integers too.
template <typename Function>
void visit_all_traits(const Codec& codec, ScaleType type, Function run) {
  using S = ScaleType;
  if (!is_integer(codec.encoding.element)) return visit_traits(codec, type, run);
  if (codec.encoding.bits() == 4)
    return type == S::kFloat32 ? run(Traits<4, S::kFloat32, true>{})
                               : run(Traits<4, S::kFloat16, true>{});
  type == S::kFloat32 ? run(Traits<8, S::kFloat32, true>{}) : run(Traits<8, S::kFloat16, true>{});
}

}  // namespace pco::formats
