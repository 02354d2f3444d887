// A thread's run of codes in registers, packed as in memory.
#pragma once

#include "common/vector_access.cuh"

namespace pco::quantization {

// Index it with constants only.
template <int kBits, int kCount>
struct Codes {
  static constexpr int kBytes = kBits * kCount / 8;
  // The widest access that tiles a run.
  static constexpr int kWidest = kBytes & -kBytes;
  static constexpr int kWords = (kBytes + 3) / 4;
  uint32_t words[kWords];

  // The words must start as zeros.
  __device__ void put(int i, uint32_t code) {
    const int word = i * kBits / 32, shift = i * kBits % 32;
    words[word] += code << shift;
    if (shift + kBits > 32) words[word + 1] += code >> (32 - shift);
  }

  // Code i in the top bits of a word, above anything.
  __device__ uint32_t top(int i) const {
    const int last = (i + 1) * kBits - 1, word = last / 32, shift = 31 - last % 32;
    if (shift + kBits <= 32) return words[word] << shift;
    return words[word] << shift | words[word - 1] >> (32 - shift);
  }

  // A whole run, at an address that is a multiple of kAlignment.
  template <int kAlignment>
  __device__ void load(const uint8_t* from) {
    constexpr int kStep = lesser(kAlignment, kWidest);
#pragma unroll
    for (int b = 0; b < kBytes; b += kStep) {
      if constexpr (kStep == 8) {
        const uint2 pair = *reinterpret_cast<const uint2*>(from + b);
        words[b / 4] = pair.x, words[b / 4 + 1] = pair.y;
      } else {
        const uint32_t part = *reinterpret_cast<const Unsigned<kStep>*>(from + b);
        words[b / 4] = b % 4 ? words[b / 4] | part << b % 4 * 8 : part;
      }
    }
  }

  // The first `n_byte` bytes, from any address.
  __device__ void load_part(const uint8_t* from, int n_byte) {
#pragma unroll
    for (int b = 0; b < kBytes; ++b) {
      const uint32_t part = b < n_byte ? from[b] : 0;
      words[b / 4] = b % 4 ? words[b / 4] | part << b % 4 * 8 : part;
    }
  }

  // A run that starts at any bit. It reads one word more than it has, and returns the rest of that.
  __device__ uint32_t load_shifted(const uint32_t* from, uint32_t bit) {
    from += bit / 32;
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[w] = gpu::join(from[w], from[w + 1], bit % 32);
    return from[kWords] >> bit % 32;
  }

  // Drops the `gap` bits that fill up a byte before code i. `rest` is from `load_shifted`, and has
  // enough, since a run starts at a multiple of 4 bits or leaves a byte of its words free.
  __device__ void close_gap(int i, int gap, uint32_t rest) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const uint32_t moved = gpu::join(words[w], w + 1 < kWords ? words[w + 1] : rest, gap);
      const uint32_t after = ~uint64_t{0} << clamp(i * kBits - 32 * w, 0, 32);
      words[w] = (words[w] & ~after) | (moved & after);
    }
  }

  // The reverse of `load_shifted`, into zeroed shared memory, where neighbours' runs meet inside
  // words.
  __device__ void merge_into(uint32_t* to, uint32_t bit) const {
    to += bit / 32;
#pragma unroll
    for (int w = 0; w <= kWords; ++w) {
      const uint64_t pair =
          (w > 0 ? words[w - 1] : 0) | (w < kWords ? uint64_t{words[w]} << 32 : 0);
      atomicOr(to + w, static_cast<uint32_t>(pair << bit % 32 >> 32));
    }
  }

  // The first `n_byte` bytes, by the widest accesses that the address allows. Both are multiples of
  // 4.
  __device__ void store(uint8_t* to, int n_byte) const {
    static_assert(kBytes % 4 == 0);
    if (kWidest == 4 || n_byte < kBytes || gpu::misalignment(to) % kWidest != 0) {
#pragma unroll
      for (int w = 0; w < kBytes / 4; ++w) {
        if (4 * w < n_byte) reinterpret_cast<uint32_t*>(to)[w] = words[w];
      }
    } else if constexpr (kWidest == 16) {
      *reinterpret_cast<uint4*>(to) = make_uint4(words[0], words[1], words[2], words[3]);
    } else {
#pragma unroll
      for (int w = 0; w < kBytes / 8; ++w) {
        reinterpret_cast<uint2*>(to)[w] = make_uint2(words[2 * w], words[2 * w + 1]);
      }
    }
  }
};

}  // namespace pco::quantization
