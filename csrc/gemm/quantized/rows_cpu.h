// Decodes a stretch of a weight's row into memory, for the kernels that use each value many times.
#pragma once

#include "gemm/quantized/kernel_cpu.h"

namespace pco::gemm::quantized {
namespace {

// Calls `function` with the decoder of kernel_cpu.h that serves any groups of these codes.
template <typename Isa, typename Function>
void visit_decoder(Element element, Function function) {
  visit_encoding(element, [&](auto constant) {
    constexpr Element kElement = decltype(constant)::value;
    if constexpr (formats::is_integer(kElement)) {
      function(IntegerDecoder<Isa, formats::kBitsOf<kElement>>{});
    } else if constexpr (kElement == Element::kE2M1) {
      function(E2M1Decoder<Isa, Isa::kFp4Factor != 1>{});
    } else {
      function(HalfDecoder<Isa, kElement>{});
    }
  });
}

// The same columns of several rows.
template <typename Isa, typename Decoder>
class Stretch {
 public:
  static constexpr int kRunBytes = kRun * Decoder::kBits / 8, kParts = kRun / Isa::kLanes;

  // Its caller reads on along the rows, and after their end goes on `n_row` rows further down.
  Stretch(const PackedProduct& product, int left, int width, int n_row)
      : product_(product),
        row_bytes_(int64_t{product.k} / kRun * kRunBytes),
        skipped_(left / kRun * kRunBytes),
        ahead_(left + width < product.k ? width / kRun * kRunBytes : n_row * row_bytes_ - skipped_),
        n_run_(width / kRun),
        first_group_(left / product.b.group_size),
        group_runs_(product.b.group_size / kRun),
        first_runs_(group_runs_ - left % product.b.group_size / kRun) {}

  // The runs go `step` vectors apart, with their columns in the order of `column_of`.
  __attribute__((always_inline)) void decode(int row, typename Isa::Floats* out, int step) const {
    const Operand& b = product_.b;
    const uint8_t* codes = b.elements().of<uint8_t>(product_.expert) + row * row_bytes_ + skipped_;
    const uint8_t* scales = b.scales().of<uint8_t>(product_.expert) +
                            product_.block_rows.divide(row) * b.row_groups * size_of(b.scale_type);
    const float* const byte_scales = product_.byte_scales;
    const auto scale_of = [&](int group) {
      if constexpr (Decoder::kIsInteger) {
        float scale, zero;
        read_groups(product_, int64_t{row} * b.row_groups + group, 1, &scale, &zero);
        return Decoder::prepare(scale, zero);
      } else {
        return Decoder::prepare(byte_scales ? byte_scales[scales[group]]
                                            : reinterpret_cast<const float*>(scales)[group]);
      }
    };
    const int64_t ahead = ahead_;
    const int n_run = n_run_, group_runs = group_runs_;
    auto scale = scale_of(first_group_);
    for (int run = 0, group = first_group_, runs_left = first_runs_; run < n_run; ++run) {
      if (runs_left-- == 0) scale = scale_of(++group), runs_left = group_runs - 1;
      __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(codes + run * kRunBytes) + ahead), 0, 2);
      typename Isa::Floats values[kParts];
      for (int part = 0; part < kParts; ++part)
        values[part] = Decoder::decode(codes + run * kRunBytes, part, scale);
      for (int part = 0; part < kParts; ++part) out[run * step + part] = values[part];
    }
  }

 private:
  const PackedProduct& product_;
  int64_t row_bytes_, skipped_, ahead_;  // The last is the distance to what the next call reads.
  int n_run_, first_group_, group_runs_, first_runs_;
};

}  // namespace
}  // namespace pco::gemm::quantized
