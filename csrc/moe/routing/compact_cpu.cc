#include "cpu/threads.h"
#include "moe/routing/compact.h"
#include "moe/routing/top_k.h"

namespace pco::moe {

void compact(Cpu, const Compact& work) {
  int64_t total = 0;
  for (int expert = 0; expert < work.n_expert; ++expert) total += work.count(expert);
  const int64_t capacity = work.capacity(total);
  int64_t kept[kMaxGateExperts], starts[kMaxGateExperts + 1];
  starts[0] = 0;
  for (int expert = 0; expert < work.n_expert; ++expert) {
    kept[expert] = work.kept(expert, capacity);
    starts[expert + 1] = starts[expert] + work.rows_taken(kept[expert]);
    work.write_expert(expert, kept, starts);
  }
  cpu::parallel_for(work.n_row(), 7 * sizeof(int64_t), [&](int64_t first, int64_t end) {
    const Compact own = work;  // So that the compiler need not reload its fields after each store.
    for (int64_t i = first; i < end; ++i) own.write_index(i, kept, starts);
  });
}

}  // namespace pco::moe
