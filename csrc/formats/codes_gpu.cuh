// A thread's consecutive codes in registers, packed as in memory.
#pragma once

#include "gpu/vector_access.cuh"

namespace pco::formats {

// Index it only with compile-time constants.
template <int kBits, int kCount>
struct Codes {
  static constexpr int kBytes = kBits * kCount / 8;
  // The widest access that divides kBytes.
  static constexpr int kWidest = kBytes & -kBytes;
  static constexpr int kLoadBytes = min(kWidest, 4);
  static constexpr int kWords = (kBytes + 3) / 4;
  uint32_t words[kWords];

  // The words must start as zeros.
  __device__ void put(int i, uint32_t code) {
    const int word = i * kBits / 32, shift = i * kBits % 32;
    words[word] += code << shift;
    if (shift + kBits > 32) words[word + 1] += code >> (32 - shift);
  }

  // Zeroes the other codes.
  __device__ void keep_first(int count) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const int n_bit = count * kBits - 32 * w;
      if (n_bit < 32) words[w] &= low_bits(max(n_bit, 0));
    }
  }

  // Code i in the top bits of a word, whose other bits may be anything.
  __device__ uint32_t top(int i) const {
    const int last = (i + 1) * kBits - 1, word = last / 32, shift = 31 - last % 32;
    if (shift + kBits <= 32) return words[word] << shift;
    return words[word] << shift | words[word - 1] >> (32 - shift);
  }

  // Integer code i minus a zero point, in two instructions. The code stays where it is in its half
  // of a word, below a power of two whose place at the code's lowest bit is worth 1.
  __device__ float distance(int i, uint32_t zero) const {
    const int shift = i * kBits % 16;
    const uint32_t half = words[i * kBits / 32] >> (i * kBits & 16), base = (150 - shift) << 23;
    return bit_cast<float>((half & low_bits(kBits) << shift) | base) -
           bit_cast<float>(base + (zero << shift));
  }

  // Loads all the codes, from an address that is a multiple of kLoadBytes.
  __device__ void load(const uint8_t* from) {
#pragma unroll
    for (int b = 0; b < kBytes; b += kLoadBytes) {
      const uint32_t part = *reinterpret_cast<const Unsigned<kLoadBytes>*>(from + b);
      words[b / 4] = b % 4 ? words[b / 4] | part << b % 4 * 8 : part;
    }
  }

  // Writes the codes at any bit offset of zeroed shared memory. Neighbouring threads may share a
  // word.
  __device__ void merge_into(uint32_t* to, uint32_t bit) const {
    to += bit / 32;
#pragma unroll
    for (int w = 0; w <= kWords; ++w) {
      const uint64_t pair =
          (w > 0 ? words[w - 1] : 0) | (w < kWords ? uint64_t{words[w]} << 32 : 0);
      atomicOr(to + w, static_cast<uint32_t>(pair << bit % 32 >> 32));
    }
  }

  // Writes all the codes, to an address that is a multiple of kWidest.
  __device__ void store_aligned(uint8_t* to) const {
    static_assert(kBytes % 4 == 0);
    if constexpr (kWidest == 16) {
      *reinterpret_cast<uint4*>(to) = make_uint4(words[0], words[1], words[2], words[3]);
    } else if constexpr (kWidest == 8) {
#pragma unroll
      for (int w = 0; w < kBytes / 8; ++w) {
        reinterpret_cast<uint2*>(to)[w] = make_uint2(words[2 * w], words[2 * w + 1]);
      }
    } else {
#pragma unroll
      for (int w = 0; w < kWords; ++w) reinterpret_cast<uint32_t*>(to)[w] = words[w];
    }
  }

  // Writes the first `n_byte` bytes, with the widest stores that the address allows. The count and
  // the address are multiples of 4.
  __device__ void store(uint8_t* to, int n_byte) const {
    if (kWidest == 4 || n_byte < kBytes || gpu::misalignment(to) % kWidest != 0) {
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        if (4 * w < n_byte) reinterpret_cast<uint32_t*>(to)[w] = words[w];
      }
    } else {
      store_aligned(to);
    }
  }

  // The same for any count and address.
  __device__ void store_bytes(uint8_t* to, int n_byte) const {
#pragma unroll
    for (int b = 0; b < kBytes; ++b) {
      if (b < n_byte) to[b] = words[b / 4] >> b % 4 * 8;
    }
  }
};

}  // namespace pco::formats
