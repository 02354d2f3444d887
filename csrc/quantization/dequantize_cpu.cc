#include <algorithm>

#include "cpu/for_each.h"
#include "quantization/codes_cpu.h"
#include "quantization/dequantize.h"

namespace pco::quantization {
namespace {

template <typename T, int kBits>
PCO_CPU_CLONES void dequantize_groups(const Dequantize& work, int64_t first, int64_t end) {
  const Layout& layout = work.layout;
  const Codec codec = work.codec;
  uint32_t tops[kBlock];
  for (int64_t index = first; index < end; ++index) {
    const int64_t out_row = layout.row_groups.divide(index), row = work.source_row(out_row);
    const int64_t in_row = index - out_row * layout.row_groups.value();
    const Layout::Group group = layout.group(std::max<int64_t>(row, 0), in_row);
    T* out = static_cast<T*>(work.out) + out_row * layout.width + in_row * layout.group_size;
    if (row < 0) {
      std::fill_n(out, group.size, T{});
      continue;
    }
    const float scale = layout.scale(row, in_row);
    for (int64_t done = 0; done < group.size; done += kBlock) {
      const int n = std::min<int64_t>(kBlock, group.size - done);
      unpack<kBits>(group.codes + done * kBits / 8, ceil_div(n * kBits, 8), tops);
      const auto value = [&](int i) { return codec.decode<kBits>(tops[i]) * scale; };
      if (may_overflow<T>(scale, codec.largest)) {
        for (int i = 0; i < n; ++i) out[done + i] = static_cast<T>(saturate<T>(value(i)));
      } else {
        for (int i = 0; i < n; ++i) out[done + i] = static_cast<T>(value(i));
      }
    }
  }
}

}  // namespace

void dequantize(Cpu, const Dequantize& given) {
  const Dequantize work = with_merged_rows(given);
  const int64_t n_group = work.n_out_row() * work.layout.row_groups.value();
  for_ranges(work, n_group, work.layout.group_size,
             [&](auto element, auto kind, int64_t first, int64_t end) {
               dequantize_groups<decltype(element), decltype(kind)::kBits>(work, first, end);
             });
}

}  // namespace pco::quantization

template void pco::for_each(Cpu, int64_t, const quantization::SelectElement&);
template void pco::for_each(Cpu, int64_t, const quantization::ExtractScale&);
template void pco::for_each(Cpu, int64_t, const quantization::DecodeScale&);
template void pco::for_each(Cpu, int64_t, const quantization::CheckIndex&);
