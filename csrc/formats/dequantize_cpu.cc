#include <algorithm>

#include "cpu/for_each.h"
#include "formats/codes_cpu.h"
#include "formats/reordered.h"

namespace pco::formats {
namespace {

template <typename T, int kBits>
PCO_CPU_CLONES void dequantize_groups(const Dequantize& work, int64_t first, int64_t end) {
  const Layout& layout = work.layout;
  uint32_t tops[kBlock];
  for (int64_t index = first; index < end; ++index) {
    const int64_t out_row = layout.row_groups.divide(index), row = work.source_row(out_row);
    const int64_t in_row = index - out_row * layout.row_groups.value();
    const GroupDecoder decoder(layout, work.codec, std::max<int64_t>(row, 0), in_row);
    const Layout::Group& group = decoder.group;
    T* out = static_cast<T*>(work.out) + out_row * layout.width + in_row * layout.group_size;
    if (row < 0) {
      std::fill_n(out, group.size, T{});
      continue;
    }
    for (int64_t done = 0; done < group.size; done += kBlock) {
      const int n = std::min<int64_t>(kBlock, group.size - done);
      unpack<kBits>(group.codes + done * kBits / 8, ceil_div(n * kBits, 8), tops);
      T* const to = out + done;
      if (decoder.may_overflow<T>()) {
        for (int i = 0; i < n; ++i)
          to[i] = static_cast<T>(saturate<T>(decoder.value<kBits>(tops[i])));
      } else if (decoder.has_integers()) {
        for (int i = 0; i < n; ++i) to[i] = static_cast<T>(decoder.integer_value(tops[i], kBits));
      } else {
        for (int i = 0; i < n; ++i) to[i] = static_cast<T>(decoder.float_value<kBits>(tops[i]));
      }
    }
  }
}

// Groups of 16 or 32 are too short for that. Their codes have no gaps, so this takes a row in
// pieces of kBlock.
template <typename T, typename S>
PCO_CPU_CLONES void dequantize_pieces(const Dequantize& work, int64_t first, int64_t end) {
  const Layout& layout = work.layout;
  const Codec codec = work.codec;
  const int64_t row_pieces = ceil_div(layout.width, kBlock);
  uint32_t tops[kBlock] = {};
  float values[kBlock];
  for (int64_t index = first; index < end; ++index) {
    const int64_t out_row = index / row_pieces, row = work.source_row(out_row);
    const int64_t column = index % row_pieces * kBlock;
    const int n = std::min<int64_t>(kBlock, layout.width - column);
    T* out = static_cast<T*>(work.out) + out_row * layout.width + column;
    if (row < 0) {
      std::fill_n(out, n, T{});
      continue;
    }
    const Layout::Group start = layout.group(row, column / S::kGroupSize);
    const OuterScale outer = S::kHasOuterScale ? layout.outer_scale(row) : OuterScale{1, 1};
    unpack<S::kBits>(start.codes, ceil_div(n * S::kBits, 8), tops);
    bool overflows = false;
    for (int group = 0; group * S::kGroupSize < n; ++group) {
      const float scale = outer.apply(decode_scale(S::kScaleType, start.scale[group]));
      overflows |= may_overflow<T>(scale, codec.largest);
      const int64_t at = group * S::kGroupSize;
#pragma omp simd
      for (int i = 0; i < S::kGroupSize; ++i)
        values[at + i] = codec.decode<S::kBits>(tops[at + i]) * scale;
    }
    for (int i = 0; overflows && i < n; ++i) values[i] = saturate<T>(values[i]);
    for (int i = 0; i < n; ++i) out[i] = static_cast<T>(values[i]);
  }
}

}  // namespace

void dequantize(Cpu device, const Dequantize& given) {
  if (given.layout.order) return dequantize_reordered(device, given, false);
  const Dequantize work = with_merged_rows(given);
  const Layout& layout = work.layout;
  const bool in_pieces = size_of(layout.scale_type) == 1 && kTunedFields.contains(layout.fields);
  const int64_t size = in_pieces ? kBlock : layout.group_size;
  const int64_t count = work.n_out_row() * ceil_div(layout.width, size);
  for_ranges(work, count, size, [&](auto element, auto traits, int64_t first, int64_t end) {
    using S = decltype(traits);
    if constexpr (S::kGroupSize > 0) {
      if (in_pieces) return dequantize_pieces<decltype(element), S>(work, first, end);
    }
    dequantize_groups<decltype(element), S::kBits>(work, first, end);
  });
}

}  // namespace pco::formats

template void pco::for_each(Cpu, int64_t, const formats::SelectElement&);
template void pco::for_each(Cpu, int64_t, const formats::DecodeScale&);
template void pco::for_each(Cpu, int64_t, const formats::CheckIndex&);
template void pco::for_each(Cpu, int64_t, const formats::GatherColumn&);
template void pco::for_each(Cpu, int64_t, const formats::PlaceElement&);
