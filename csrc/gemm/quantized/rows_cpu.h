// Reads along a weight's rows, for the kernels that do not sum along them in registers.
#pragma once

#include "gemm/quantized/kernel_cpu.h"

namespace pco::gemm::quantized {
namespace {

// Calls `function` with the decoder of kernel_cpu.h that serves any groups of these codes. kIsExact
// is E2M1Decoder's.
template <typename Isa, bool kIsExact = true, typename Function>
void visit_decoder(Element element, Function function) {
  visit_encoding(element, [&](auto constant) {
    constexpr Element kElement = decltype(constant)::value;
    if constexpr (formats::is_integer(kElement)) {
      function(IntegerDecoder<Isa, formats::kBitsOf<kElement>>{});
    } else if constexpr (kElement == Element::kE2M1) {
      function(E2M1Decoder<Isa, (kIsExact && Isa::kFp4Factor != 1)>{});
    } else {
      function(HalfDecoder<Isa, kElement>{});
    }
  });
}

// Where a row of the weight is stored.
template <typename Decoder>
class Row {
 public:
  static constexpr int kRunBytes = kRun * Decoder::kBits / 8;

  struct Group {
    float scale, zero;
  };

  Row() = default;
  Row(const PackedProduct& product, int row) {
    const Operand& b = product.b;
    const int64_t first_group = product.block_rows.divide(row) * b.row_groups;
    codes_ = b.elements().of<uint8_t>(product.expert) + int64_t{row} * product.k / kRun * kRunBytes;
    scales_ = b.scales().of<uint8_t>(product.expert) + first_group * size_of(b.scale_type);
    if (Decoder::kIsInteger && b.stored.contains(formats::kZeros))
      zeros_ = b.fields[formats::kZeros].of<uint8_t>(product.expert) + first_group;
  }

  const uint8_t* codes(int64_t run) const { return codes_ + run * kRunBytes; }

  void prefetch(int64_t run, int64_t bytes_ahead) const {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(codes(run)) + bytes_ahead), 0, 2);
  }

  // It runs in inner loops, where `read_groups` is too slow. For the same reason, the caller keeps
  // the product's `type` and `byte_scales` in local variables.
  Group group(ScaleType type, const float* byte_scales, int64_t index) const {
    const auto* floats = reinterpret_cast<const float*>(scales_);
    if constexpr (Decoder::kIsInteger) {
      const auto* halves = reinterpret_cast<const uint16_t*>(scales_);
      return {
          type == ScaleType::kFloat32 ? floats[index] : formats::half_scale(type, halves[index]),
          static_cast<float>(zeros_ ? zeros_[index] : 1 << (Decoder::kBits - 1))};
    } else {
      return {byte_scales ? byte_scales[scales_[index]] : floats[index], 0};
    }
  }

  static typename Decoder::Scale prepare(Group group) {
    if constexpr (Decoder::kIsInteger) {
      return Decoder::prepare(group.scale, group.zero);
    } else {
      return Decoder::prepare(group.scale);
    }
  }

 private:
  const uint8_t *codes_, *scales_, *zeros_ = nullptr;
};

// Decodes the same columns of several rows into memory.
template <typename Isa, typename Decoder>
class Stretch {
 public:
  static constexpr int kParts = kRun / Isa::kLanes;

  // Its caller reads on along the rows, and after their end goes on `n_row` rows further down.
  Stretch(const PackedProduct& product, int left, int width, int n_row)
      : product_(product),
        ahead_((left + width < product.k ? width : int64_t{n_row} * product.k - left) / kRun *
               Row<Decoder>::kRunBytes),
        first_run_(left / kRun),
        n_run_(width / kRun),
        first_group_(left / product.b.group_size),
        group_runs_(product.b.group_size / kRun),
        first_runs_(group_runs_ - left % product.b.group_size / kRun) {}

  // The runs go `step` vectors apart, with their columns in the order of `column_of`.
  __attribute__((always_inline)) void decode(int row, typename Isa::Floats* out, int step) const {
    const Row<Decoder> own(product_, row);
    const auto scale_of = [&, type = product_.b.scale_type,
                           byte_scales = product_.byte_scales](int group) {
      return own.prepare(own.group(type, byte_scales, group));
    };
    const int64_t ahead = ahead_;
    const int first_run = first_run_, n_run = n_run_, group_runs = group_runs_;
    auto scale = scale_of(first_group_);
    for (int run = 0, group = first_group_, runs_left = first_runs_; run < n_run; ++run) {
      if (runs_left-- == 0) scale = scale_of(++group), runs_left = group_runs - 1;
      own.prefetch(first_run + run, ahead);
      typename Isa::Floats values[kParts];
      for (int part = 0; part < kParts; ++part)
        values[part] = Decoder::decode(own.codes(first_run + run), part, scale);
      for (int part = 0; part < kParts; ++part) out[run * step + part] = values[part];
    }
  }

 private:
  const PackedProduct& product_;
  int64_t ahead_;  // The distance to what the next call reads.
  int first_run_, n_run_, first_group_, group_runs_, first_runs_;
};

}  // namespace
}  // namespace pco::gemm::quantized
