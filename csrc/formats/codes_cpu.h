// What the CPU's kernels share. Threads share the groups. Codes pass through a buffer on the stack,
// so that converting them and packing them are separate loops, each of which vectorizes.
#pragma once

#include <numeric>

#include "cpu/threads.h"
#include "formats/schemes.h"

namespace pco::formats {

constexpr int kBlock = 256;  // The codes in that buffer.

// The fewest codes that fill whole bytes.
template <int kBits>
struct Bundle {
  static constexpr int kCodes = 8 / std::gcd(kBits, 8);
  static constexpr int kBytes = kCodes * kBits / 8;
};

// `codes` must be padded with zeros to a full bundle.
template <int kBits>
PCO_HOST_DEVICE void pack(const uint32_t* codes, int n_byte, uint8_t* __restrict bytes) {
  using B = Bundle<kBits>;
  const auto bundle = [&](int i) {
    uint32_t bits = 0;
    for (int c = 0; c < B::kCodes; ++c) bits |= codes[i * B::kCodes + c] << c * kBits;
    return bits;
  };
  const int n_full = n_byte / B::kBytes;
  for (int i = 0; i < n_full; ++i) {
    for (int b = 0; b < B::kBytes; ++b) bytes[i * B::kBytes + b] = bundle(i) >> 8 * b;
  }
  for (int b = 0; b < n_byte % B::kBytes; ++b)
    bytes[n_full * B::kBytes + b] = bundle(n_full) >> 8 * b;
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
  const int n_full = n_byte / B::kBytes;
  for (int i = 0; i < n_full; ++i) spread(i, B::kBytes);
  if (n_byte % B::kBytes) spread(n_full, n_byte % B::kBytes);
}

// Calls `function(element, traits, first, end)` on threads, for ranges of `count` items that each
// have about `size` elements.
template <typename Work, typename Function>
void for_ranges(const Work& work, int64_t count, int64_t size, Function function) {
  visit_up_to_float32(work.type, [&](auto element) {
    visit_traits(work.codec, work.layout.scale_type, [&](auto traits) {
      cpu::parallel_for(count, size * sizeof(float),
                        [&](int64_t first, int64_t end) { function(element, traits, first, end); });
    });
  });
}

}  // namespace pco::formats
