#include "cpu/threads.h"
#include "gemm/fp8/round.h"

namespace pco::gemm::fp8 {
namespace {

template <typename T>
PCO_CPU_CLONES void round_row(const Round& work, const T* x, T* __restrict out) {
  for (int64_t first = 0; first < work.width; first += kGroup) {
    const int64_t end = min(first + kGroup, work.width);
    uint32_t amax = 0;
    for (int64_t i = first; i < end; ++i) amax = max(amax, formats::magnitude_bits(x[i]));
    const Rounder rounder(work.codec, amax);
    for (int64_t i = first; i < end; ++i)
      out[i] = static_cast<T>(rounder.value<T>(static_cast<float>(x[i])));
  }
}

}  // namespace

void round(Cpu, const Round& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    cpu::parallel_for(work.n_row, 2 * work.width * sizeof(T), [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row) {
        const int64_t start = row * work.width;
        round_row(work, static_cast<const T*>(work.x) + start, static_cast<T*>(work.out) + start);
      }
    });
  });
}

}  // namespace pco::gemm::fp8
