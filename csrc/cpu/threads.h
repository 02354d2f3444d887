// CPU threads and vector instructions.
#pragma once

#include <omp.h>

#include "core/base.h"

// Compiles a function once for each level of vector instructions. The loader picks one.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#define PCO_CPU_CLONES __attribute__((target_clones("avx2", "default")))
#else
#define PCO_CPU_CLONES
#endif

namespace pco::cpu {

// With less memory traffic than this, waking a thread costs more than it saves.
constexpr int64_t kBytesPerThread = 128 << 10;

inline int threads_for(int64_t bytes) {
  if (bytes < 2 * kBytesPerThread) return 1;
  return min<int64_t>(bytes / kBytesPerThread, omp_get_max_threads());
}

// Calls `body(begin, end)` on disjoint ranges that cover `count` items. The ranges depend on the
// number of threads, so no result may depend on them. Paddle's OpenMP library leaks memory in a
// loop with a dynamic schedule, so every loop goes through here.
template <typename Body>
void parallel_for(int64_t count, int64_t bytes_per_item, Body body) {
  const int threads = min<int64_t>(threads_for(count * bytes_per_item), count);
  if (threads <= 1) return body(int64_t{0}, count);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int part = 0; part < threads; ++part) {
    body(count * part / threads, count * (part + 1) / threads);
  }
}

}  // namespace pco::cpu
