#include <algorithm>

#include "formats/codes_cpu.h"
#include "quantization/integers.h"

namespace pco::quantization {
namespace {

template <typename T, int kBits>
PCO_CPU_CLONES void quantize_groups(const Quantize& work, int64_t first, int64_t end) {
  uint32_t codes[kBlock + 1];
  for (int64_t index = first; index < end; ++index) {
    const Layout::Group group = work.layout.group(index);
    const T* x = static_cast<const T*>(work.x) + group.first;
    Extent extent;
    for (int64_t i = 0; i < group.size; ++i) extent.add(static_cast<float>(x[i]));
    const IntegerGrid<T> grid(extent, kBits, work.layout.zeros);
    grid.store(work, index, group);
    for (int64_t done = 0; done < group.size; done += kBlock, x += kBlock) {
      const int n = std::min<int64_t>(kBlock, group.size - done);
      if (!grid.is_finite) {
        std::fill_n(codes, n, 0);
      } else if (work.stochastic) {
        for (int i = 0; i < n; ++i) {
          codes[i] =
              grid.encode(static_cast<float>(x[i]), noise_of(work.random(group.first, done, i)));
        }
      } else {
        for (int i = 0; i < n; ++i) codes[i] = grid.encode(static_cast<float>(x[i]));
      }
      codes[n] = 0;
      pack<kBits>(codes, ceil_div(n * kBits, 8), group.codes + done * kBits / 8);
    }
  }
}

}  // namespace

void quantize_integers(Cpu, const Quantize& work, void*) {
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    const auto run =
        work.codec.encoding.bits() == 4 ? quantize_groups<T, 4> : quantize_groups<T, 8>;
    cpu::parallel_for(work.layout.n_group(), work.layout.group_size * sizeof(float),
                      [&](int64_t first, int64_t end) { run(work, first, end); });
  });
}

}  // namespace pco::quantization
