// A token's turns are computed once for all its heads. Memory is then the limit.
#include <algorithm>

#include "cpu/threads.h"
#include "transformer/rows_cpu.h"

namespace pco::transformer {
namespace {

template <typename T>
PCO_CPU_CLONES void rotate_tokens(const Rope work, int64_t first, int64_t end) {
  const int n = work.n_pair;
  Turns<kMaxRopeHeadSize> turns(n, work.is_interleaved);
  for (int64_t token = first; token < end; ++token) {
    const float position = work.positions[token];
    turns.set([&](int pair) { return work.turn(position, pair); });
    for (int64_t head = token * work.n_head; head < (token + 1) * work.n_head; ++head) {
      const T* x = static_cast<const T*>(work.x) + head * work.size;
      T* out = static_cast<T*>(work.out) + head * work.size;
      turns.apply(x, out);
      std::copy(x + 2 * n, x + work.size, out + 2 * n);
    }
  }
}

}  // namespace

void rotate(Cpu, const Rope& work) {
  visit_up_to_float32(work.type, [&](auto element) {
    const int64_t token_bytes = 2 * work.n_head * work.size * sizeof(element);
    cpu::parallel_for(work.n_token, token_bytes, [&](int64_t first, int64_t end) {
      rotate_tokens<decltype(element)>(work, first, end);
    });
  });
}

}  // namespace pco::transformer
