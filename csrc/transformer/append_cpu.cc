// A token's turns are computed once for all its heads, each of which passes through a small array.
#include "cpu/threads.h"
#include "transformer/append.h"
#include "transformer/rows_cpu.h"

namespace pco::transformer {
namespace {

using Head = float[kMaxAttentionHeadSize];

PCO_CPU_CLONES void append_tokens(const Append work, const Head* weights, int64_t first,
                                  int64_t end) {
  const int size = work.qkv.size;
  Turns<kMaxAttentionHeadSize> turns(work.n_pair, work.is_interleaved);
  for (int64_t i = first; i < end; ++i) {
    const int batch = i / work.n_token, token = i % work.n_token;
    const int position = work.position(batch, token);
    turns.set([&](int pair) { return turn_at(position, work.frequencies[pair], work.scale); });
    for (int index = 0; index < work.n_all(); ++index) {
      const Append::Head head = work.head(batch, token, position, index);
      if (!head.to.data) continue;
      Head x;
      widen(work.qkv.values, work.qkv.offset(batch, token, index), size, x);
      if (head.weight.data) {
        const float factor = work.norm_factor(dot(x, x, size));
        const float* weight = weights[index >= work.n_head];
        for (int c = 0; c < size; ++c) x[c] = x[c] * factor * weight[c];
      }
      if (head.turns) turns.apply(x, x);
      if (position < 0) std::fill_n(x, size, 0.0f);
      narrow(x, size, head.to, head.offset);
    }
  }
}

}  // namespace

void append(Cpu, const Append& work) {
  Head weights[2];
  for (int i = 0; i < 2; ++i) {
    if (work.weights[i].data) widen(work.weights[i], 0, work.qkv.size, weights[i]);
  }
  const int64_t token_bytes = 2 * work.qkv.token_step * size_of(work.qkv.values.type);
  cpu::parallel_for(int64_t{work.n_batch} * work.n_token, token_bytes,
                    [&](int64_t first, int64_t end) { append_tokens(work, weights, first, end); });
}

}  // namespace pco::transformer
