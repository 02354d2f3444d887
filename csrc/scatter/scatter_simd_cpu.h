// The CPU's inner loops: move elements between a contiguous array and the positions of 32 mask
// bits.
#pragma once

#include <array>

#include "core/numbers.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace pco::scatter {

// Both loops below return how many bits are set. They have no branch on the mask, at the price of
// touching `dense[count]`, one past the last element that they need. They run on any CPU.
struct ScalarLoops {
  template <typename T>
  static int expand(uint32_t bits, int n, const T* x, const T* dense, T* out) {
    int count = 0;
    for (int i = 0; i < n; ++i) {
      const T taken = -static_cast<T>(bits >> i & 1);
      out[i] = (dense[count] & taken) | (x[i] & ~taken);
      count += taken & 1;
    }
    return count;
  }

  template <typename T>
  static int compress(uint32_t bits, int n, const T* grad, T* x_grad, T* dense) {
    int count = 0;
    for (int i = 0; i < n; ++i) {
      const T taken = -static_cast<T>(bits >> i & 1);
      dense[count] = grad[i];
      x_grad[i] = grad[i] & ~taken;
      count += taken & 1;
    }
    return count;
  }

  static uint32_t pack(const uint8_t* mask, int n) {
    uint32_t bits = 0;
    for (int i = 0; i < n; ++i) bits |= static_cast<uint32_t>(mask[i] != 0) << i;
    return bits;
  }
};

#ifdef __x86_64__
#define PCO_SHUFFLE_TARGET __attribute__((target("sse4.2,popcnt")))

// The same for a whole word, with one byte shuffle from a table for each 16 bytes (8 for one-byte
// elements). They touch up to 32 elements of `dense`.
struct ShuffleLoops {
  static bool available() {
    return __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("popcnt");
  }

  template <typename T>
  PCO_SHUFFLE_TARGET static int expand(uint32_t bits, const T* x, const T* dense, T* out) {
    int count = 0;
#pragma GCC unroll 16
    for (int i = 0; i < 32; i += kStep<T>) {
      const uint32_t step_bits = bits >> i & low_bits(kStep<T>);
      const __m128i spread = control(kTables<T>.spread[step_bits]);
      const __m128i taken = _mm_shuffle_epi8(load(dense + count), spread);
      store(out + i, _mm_blendv_epi8(taken, load(x + i), spread));
      count += popcount(step_bits);
    }
    return count;
  }

  template <typename T>
  PCO_SHUFFLE_TARGET static int compress(uint32_t bits, const T* grad, T* x_grad, T* dense) {
    int count = 0;
#pragma GCC unroll 16
    for (int i = 0; i < 32; i += kStep<T>) {
      const uint32_t step_bits = bits >> i & low_bits(kStep<T>);
      const __m128i lanes = load(grad + i);
      store(dense + count, _mm_shuffle_epi8(lanes, control(kTables<T>.squeeze[step_bits])));
      store(x_grad + i,
            _mm_blendv_epi8(_mm_setzero_si128(), lanes, control(kTables<T>.spread[step_bits])));
      count += popcount(step_bits);
    }
    return count;
  }

  static uint32_t pack(const uint8_t* mask) {
    const auto zeros = [](const uint8_t* bytes) -> uint32_t {
      const __m128i lanes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
      return _mm_movemask_epi8(_mm_cmpeq_epi8(lanes, _mm_setzero_si128()));
    };
    return ~(zeros(mask) | zeros(mask + 16) << 16);
  }

 private:
  using Control = std::array<uint8_t, 16>;

  template <typename T>
  static constexpr int kStep = min<int>(16 / sizeof(T), 8);

  // A control byte names a source byte. With its top bit set it gives zero, and steers a blend.
  template <typename T>
  struct Tables {
    std::array<Control, 1 << kStep<T>> spread{}, squeeze{};

    constexpr Tables() {
      for (size_t bits = 0; bits < spread.size(); ++bits) {
        for (size_t byte = 0, next = 0; byte < kStep<T> * sizeof(T); ++byte) {
          const bool taken = bits >> (byte / sizeof(T)) & 1;
          spread[bits][byte] = taken ? next : 0x80;
          if (taken) squeeze[bits][next++] = byte;
        }
      }
    }
  };

  template <typename T>
  static constexpr Tables<T> kTables{};

  static __m128i control(const Control& bytes) { return bit_cast<__m128i>(bytes); }

  template <typename T>
  static __m128i load(const T* from) {
    const auto* address = reinterpret_cast<const __m128i*>(from);
    return sizeof(T) == 1 ? _mm_loadl_epi64(address) : _mm_loadu_si128(address);
  }

  template <typename T>
  static void store(T* to, __m128i lanes) {
    auto* address = reinterpret_cast<__m128i*>(to);
    sizeof(T) == 1 ? _mm_storel_epi64(address, lanes) : _mm_storeu_si128(address, lanes);
  }
};
#endif

// The best of the above for `n` elements, from 1 to 32.
template <typename T>
int expand_word(uint32_t bits, int n, const T* x, const T* dense, T* out) {
#ifdef __x86_64__
  if (n == 32 && ShuffleLoops::available()) return ShuffleLoops::expand(bits, x, dense, out);
#endif
  return ScalarLoops::expand(bits, n, x, dense, out);
}

template <typename T>
int compress_word(uint32_t bits, int n, const T* grad, T* x_grad, T* dense) {
#ifdef __x86_64__
  if (n == 32 && ShuffleLoops::available())
    return ShuffleLoops::compress(bits, grad, x_grad, dense);
#endif
  return ScalarLoops::compress(bits, n, grad, x_grad, dense);
}

inline uint32_t pack_word(const uint8_t* mask, int n) {
#ifdef __x86_64__
  if (n == 32) return ShuffleLoops::pack(mask);
#endif
  return ScalarLoops::pack(mask, n);
}

}  // namespace pco::scatter
