// A token's turns are computed once for all its heads. Memory is then the limit.
#include <algorithm>

#include "cpu/threads.h"
#include "transformer/rope.h"

namespace pco::transformer {
namespace {

template <typename T>
PCO_CPU_CLONES void rotate_tokens(const Rope work, int64_t first, int64_t end) {
  const int n = work.n_pair;
  float cos[kMaxHeadSize / 2], sin[kMaxHeadSize / 2];
  for (int64_t token = first; token < end; ++token) {
    const float position = work.positions[token];
#pragma GCC ivdep
    for (int i = 0; i < n; ++i) {
      const Turn turn = work.turn(position, i);
      cos[i] = turn.cos, sin[i] = turn.sin;
    }
    for (int64_t head = token * work.n_head; head < (token + 1) * work.n_head; ++head) {
      const T* x = static_cast<const T*>(work.x) + head * work.size;
      T* out = static_cast<T*>(work.out) + head * work.size;
      const auto rotate_pair = [&](int pair, int a, int b) __attribute__((always_inline)) {
        const Turn turn{cos[pair], sin[pair]};
        const float p = float(x[a]), q = float(x[b]);
        out[a] = T(turn.first(p, q)), out[b] = T(turn.second(p, q));
      };
      if (work.is_interleaved) {
#pragma GCC ivdep
        for (int i = 0; i < n; ++i) rotate_pair(i, 2 * i, 2 * i + 1);
      } else {
#pragma GCC ivdep
        for (int i = 0; i < n; ++i) rotate_pair(i, i, i + n);
      }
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
