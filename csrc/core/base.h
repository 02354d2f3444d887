// What every layer shares: device tags, integer arithmetic and scratch layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "core/platform.h"

namespace pco {

// An op's header declares each kernel function once for each of these tags.
struct Cpu {};
struct Gpu {
  void* stream;
};

// What the kernel layer throws when the GPU runtime reports a failure.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename T>
PCO_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
PCO_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
PCO_HOST_DEVICE constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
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

// The final value does not depend on the order in which threads call this.
PCO_HOST_DEVICE void atomic_max(int64_t* target, int64_t value) {
#if defined(__HIP_DEVICE_COMPILE__)
  // HIP 5 has no atomicMax for signed 64-bit integers.
  __hip_atomic_fetch_max(target, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#elif defined(__CUDA_ARCH__)
  atomicMax(reinterpret_cast<long long*>(target), static_cast<long long>(value));
#else
  int64_t old = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (old < value && !__atomic_compare_exchange_n(target, &old, value, true, __ATOMIC_RELAXED,
                                                     __ATOMIC_RELAXED)) {
  }
#endif
}

// Where a kernel reports invalid input. The lowest reported index wins, so an error message does
// not depend on the threads' timing. Under `validate=False` the slot is null, and reports are
// dropped.
struct FirstInvalid {
  int64_t* slot = nullptr;  // On the kernel's device. It starts as 0, which means no report.

  PCO_HOST_DEVICE explicit operator bool() const { return slot != nullptr; }

  PCO_HOST_DEVICE void report(int64_t index) const {
    if (slot) atomic_max(slot, INT64_MAX - index);
  }

  // The reported index, or -1, from the slot's final value.
  static int64_t index_from(int64_t value) { return value == 0 ? -1 : INT64_MAX - value; }
};

// The lowest `n` bits set, for n from 0 to 31.
PCO_HOST_DEVICE constexpr uint32_t low_bits(int n) { return (1u << n) - 1; }

// Splits one allocation into aligned arrays. With null memory it only adds up their sizes, so the
// same code gives both the size and the layout of a kernel's scratch.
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
