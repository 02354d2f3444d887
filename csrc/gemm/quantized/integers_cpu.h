// Integer codes in the CPU's products: their groups' scales and zero points, and their decoder.
#pragma once

#include "gemm/quantized/simd_cpu.h"

namespace pco::gemm::quantized {
namespace {

template <typename From>
void widen_all(const void* from, int count, float* __restrict to) {
  for (int i = 0; i < count; ++i) to[i] = static_cast<float>(static_cast<const From*>(from)[i]);
}

// Some consecutive groups of an expert's matrix.
void read_groups(const PackedProduct& product, int64_t first, int count, float* scales,
                 float* zeros) {
  const Operand& b = product.b;
  const uint8_t* from = b.scales().of<uint8_t>(product.expert) + first * size_of(b.scale_type);
  if (b.scale_type == ScaleType::kFloat16) widen_all<Float16>(from, count, scales);
  if (b.scale_type == ScaleType::kBFloat16) widen_all<BFloat16>(from, count, scales);
  if (b.scale_type == ScaleType::kFloat32) widen_all<float>(from, count, scales);
  if (b.stored.contains(formats::kZeros)) {
    widen_all<uint8_t>(b.fields[formats::kZeros].of<uint8_t>(product.expert) + first, count, zeros);
  } else {
    for (int i = 0; i < count; ++i) zeros[i] = b.element == Element::kUInt4 ? 8 : 128;
  }
}

// Those of a tile's rows. They are converted in one go, which keeps that out of the inner loop.
// With short rows, so are those of the next tiles.
template <int kRows>
class IntegerGroups {
 public:
  // Rows from `end` on repeat the last one.
  void read(const PackedProduct& product, int row, int end) {
    if (row < first_ || row + kRows > end_) {
      pitch_ = product.b.row_groups;
      const int n_tile =
          min<int64_t>(ceil_div(kAtOnce, kRows * pitch_), ceil_div(end - row, kRows));
      first_ = row, end_ = row + n_tile * kRows;
      read_groups(product, row * pitch_, (min(end_, end) - row) * pitch_, scales_, zeros_);
      for (int64_t at = (end - row) * pitch_; at < (end_ - row) * pitch_; at += pitch_) {
        read_groups(product, (end - 1) * pitch_, pitch_, scales_ + at, zeros_ + at);
      }
    }
    start_ = (row - first_) * pitch_;
  }

  const float& scale(int r, int64_t group) const { return scales_[start_ + r * pitch_ + group]; }
  const float& zero(int r, int64_t group) const { return zeros_[start_ + r * pitch_ + group]; }

 private:
  static constexpr int kAtOnce = 256, kSize = max(kRows * kMaxIntegerGroups, 1);
  alignas(64) float scales_[kSize];
  alignas(64) float zeros_[kSize];
  int64_t pitch_, start_;
  int first_ = 0, end_ = 0;
};

// A decoder of kernel_cpu.h. Where a vector holds all 16 values of 4-bit codes, it looks them up.
template <typename Isa, int kBits_>
struct IntegerDecoder {
  static constexpr int kBits = kBits_;
  static constexpr bool kIsInteger = true, kLooksUp = kBits == 4 && Isa::kLanes == 16;
  static constexpr float kFactor = 1;
  using Floats = typename Isa::Floats;

  struct Scale {
    Floats factor;  // Or the table.
    Floats zero;
  };

  static Scale prepare(float scale, float zero) {
    Scale result;
    result.factor = scale - Floats{}, result.zero = zero - Floats{};
    if constexpr (kLooksUp) result.factor *= Isa::counting() - zero;
    return result;
  }

  static Floats decode(const uint8_t* run, int part, const Scale& scale) {
    if constexpr (kLooksUp) {
      return Isa::fp4(run, part, scale.factor);
    } else {
      return (Isa::template integers<kBits>(run, part) - scale.zero) * scale.factor;
    }
  }
};

}  // namespace
}  // namespace pco::gemm::quantized
