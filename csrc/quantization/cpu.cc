// Threads share the groups. A group is read twice, the second time from the cache, and its codes
// pass through a buffer on the stack, so that converting and packing are each a loop that
// vectorizes.
#include "common/cpu.h"

#include <algorithm>
#include <numeric>

#include "common/for_each_cpu.h"
#include "quantization/kernels.h"

namespace pco::quantization {
namespace {

constexpr int kBlock = 256;

// The fewest codes that fill whole bytes.
template <int kBits>
struct Bundle {
  static constexpr int kCodes = 8 / std::gcd(kBits, 8);
  static constexpr int kBytes = kCodes * kBits / 8;
};

// `codes` has zeros from its last code to the end of that bundle.
template <int kBits>
PCO_HOST_DEVICE void pack(const uint32_t* codes, int n_byte, uint8_t* __restrict bytes) {
  using B = Bundle<kBits>;
  const auto bundle = [&](int i) {
    uint32_t bits = 0;
    for (int c = 0; c < B::kCodes; ++c) bits |= codes[i * B::kCodes + c] << c * kBits;
    return bits;
  };
  const int n_whole = n_byte / B::kBytes;
  for (int i = 0; i < n_whole; ++i) {
    for (int b = 0; b < B::kBytes; ++b) bytes[i * B::kBytes + b] = bundle(i) >> 8 * b;
  }
  for (int b = 0; b < n_byte % B::kBytes; ++b)
    bytes[n_whole * B::kBytes + b] = bundle(n_whole) >> 8 * b;
}

// Puts each code in the top bits of a word.
template <int kBits>
PCO_HOST_DEVICE void unpack(const uint8_t* bytes, int n_byte, uint32_t* __restrict tops) {
  using B = Bundle<kBits>;
  const auto spread = [&](int i, int n) {
    uint32_t bits = 0;
    for (int b = 0; b < n; ++b) bits |= uint32_t{bytes[i * B::kBytes + b]} << 8 * b;
    for (int c = 0; c < B::kCodes; ++c) tops[i * B::kCodes + c] = bits << (32 - (c + 1) * kBits);
  };
  const int n_whole = n_byte / B::kBytes;
  for (int i = 0; i < n_whole; ++i) spread(i, B::kBytes);
  if (n_byte % B::kBytes) spread(n_whole, n_byte % B::kBytes);
}

template <typename T, int kBits>
PCO_CPU_CLONES void quantize_groups(const Quantize& work, int64_t first, int64_t past) {
  const Codec codec = work.codec;
  const RandomBits random = work.random;
  uint32_t codes[kBlock + Bundle<kBits>::kCodes];
  for (int64_t index = first; index < past; ++index) {
    const Layout::Group group = work.layout.group(index);
    const T* x = static_cast<const T*>(work.x) + group.first;
    uint32_t amax = 0;
    for (int64_t i = 0; i < group.size; ++i) {
      amax = greater(amax, bit_cast<uint32_t>(static_cast<float>(x[i])) & ~kSignBit);
    }
    const Scaling scaling(amax, codec.largest);
    store_scale(group.scale, scaling.scale);
    if (!scaling.is_finite && work.bad_from_end) {
      atomic_max(work.bad_from_end, work.layout.n_group() - index);
    }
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

template <typename T, int kBits>
PCO_CPU_CLONES void dequantize_groups(const Dequantize& work, int64_t first, int64_t past) {
  const Layout& layout = work.layout;
  const Codec codec = work.codec;
  uint32_t tops[kBlock];
  for (int64_t index = first; index < past; ++index) {
    const int64_t out_row = layout.row_groups.divide(index), row = work.source_row(out_row);
    const int64_t in_row = index - out_row * layout.row_groups.value();
    const Layout::Group group = layout.group(std::max<int64_t>(row, 0), in_row);
    T* out = static_cast<T*>(work.out) + out_row * layout.width + in_row * layout.group_size;
    if (row < 0) {
      std::fill_n(out, group.size, T{});
      continue;
    }
    const float scale = load_scale(group.scale);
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

// Calls `function(element, bits, first, past)` on threads, for ranges of `n_group` groups.
template <typename Work, typename Function>
void for_groups(const Work& work, int64_t n_group, Function function) {
  visit_up_to_float32(work.type, [&](auto element) {
    visit_bits(work.codec.format, [&](auto bits) {
      cpu::parallel_for(n_group, work.layout.group_size * sizeof(float),
                        [&](int64_t first, int64_t past) { function(element, bits, first, past); });
    });
  });
}

}  // namespace

int64_t scratch_bytes(Cpu, const Quantize&) { return 0; }

void quantize(Cpu, const Quantize& work, void*) {
  for_groups(work, work.layout.n_group(),
             [&](auto element, auto bits, int64_t first, int64_t past) {
               quantize_groups<decltype(element), bits.value>(work, first, past);
             });
}

void dequantize(Cpu, const Dequantize& work) {
  const int64_t n_group = work.n_out_row() * work.layout.row_groups.value();
  for_groups(work, n_group, [&](auto element, auto bits, int64_t first, int64_t past) {
    dequantize_groups<decltype(element), bits.value>(work, first, past);
  });
}

}  // namespace pco::quantization

template void pco::for_each(Cpu, int64_t, const quantization::DequantizeElement&);
template void pco::for_each(Cpu, int64_t, const quantization::ExtractScale&);
template void pco::for_each(Cpu, int64_t, const quantization::CheckIndex&);
