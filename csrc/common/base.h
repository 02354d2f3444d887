// What every layer shares: the device tags and a little integer arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "common/platform.h"

namespace pco {

// A family's kernels.h declares each function once for each of these.
struct Cpu {};
struct Gpu {
  void* stream;
};

// What the kernel layer throws when the GPU runtime reports a failure.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename T>
PCO_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
PCO_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
PCO_HOST_DEVICE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

PCO_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The number of bits that `value` needs.
constexpr int bit_width(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

PCO_HOST_DEVICE int popcount(uint32_t bits) {
#ifdef PCO_DEVICE_PASS
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// The result is the same in whatever order these arrive.
PCO_HOST_DEVICE void atomic_max(int64_t* target, int64_t value) {
#ifdef PCO_DEVICE_PASS
  gpu::raise_to(target, value);
#else
  int64_t old = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (old < value && !__atomic_compare_exchange_n(target, &old, value, true, __ATOMIC_RELAXED,
                                                     __ATOMIC_RELAXED)) {
  }
#endif
}

// The lowest `n` bits set, for n from 0 to 31.
PCO_HOST_DEVICE constexpr uint32_t low_bits(int n) { return (1u << n) - 1; }

// Cuts one allocation into aligned arrays. Without memory it only measures, so that one piece of
// code gives both the size and the layout of a kernel's scratch.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : base_(reinterpret_cast<uintptr_t>(memory)) {}

  template <typename T>
  T* take(int64_t count) {
    T* array = reinterpret_cast<T*>(base_ + used_);
    used_ += ceil_div(count * sizeof(T), kAlignment) * kAlignment;
    return array;
  }

  int64_t used() const { return used_; }

 private:
  static constexpr int64_t kAlignment = 256;
  uintptr_t base_;
  int64_t used_ = 0;
};

}  // namespace pco
