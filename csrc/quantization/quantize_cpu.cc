// A group is read twice: for its largest magnitude, and then from the cache for its codes.
#include <algorithm>

#include "quantization/codes_cpu.h"
#include "quantization/quantize.h"

namespace pco::quantization {
namespace {

template <typename T, int kBits>
PCO_CPU_CLONES void quantize_groups(const Quantize& work, int64_t first, int64_t end) {
  const Codec codec = work.codec;
  const RandomBits random = work.random;
  uint32_t codes[kBlock + Bundle<kBits>::kCodes];
  for (int64_t index = first; index < end; ++index) {
    const Layout::Group group = work.layout.group(index);
    const T* x = static_cast<const T*>(work.x) + group.first;
    uint32_t amax = 0;
    for (int64_t i = 0; i < group.size; ++i) {
      amax = max(amax, bit_cast<uint32_t>(static_cast<float>(x[i])) & ~kSignBit);
    }
    const Scaling scaling(amax, codec.largest);
    store_scale(group.scale, scaling.scale);
    if (!scaling.is_finite) work.invalid.report(index);
    uint8_t* bytes = group.codes;
    for (int64_t done = 0; scaling.is_finite && done < group.size; done += kBlock) {
      const int n = std::min<int64_t>(kBlock, group.size - done);
      const auto scaled = [&](int i) {
        return static_cast<float>(x[done + i]) * scaling.boost * scaling.multiplier;
      };
      if (work.stochastic) {
        for (int i = 0; i < n; ++i)
          codes[i] = codec.encode<kBits>(scaled(i), random(group.first, done, i));
      } else {
        for (int i = 0; i < n; ++i) codes[i] = codec.encode<kBits>(scaled(i));
      }
      std::fill_n(codes + n, Bundle<kBits>::kCodes, 0);
      const int n_byte = ceil_div(n * kBits, 8);
      pack<kBits>(codes, n_byte, bytes);
      bytes += n_byte;
    }
    std::fill(bytes, group.codes + group.n_byte, 0);
  }
}

}  // namespace

int64_t scratch_bytes(Cpu, const Quantize&) { return 0; }

void quantize(Cpu, const Quantize& work, void*) {
  for_groups(work, work.layout.n_group(), [&](auto element, auto bits, int64_t first, int64_t end) {
    quantize_groups<decltype(element), bits.value>(work, first, end);
  });
}

}  // namespace pco::quantization
