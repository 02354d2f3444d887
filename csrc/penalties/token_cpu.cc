#include <algorithm>
#include <vector>

#include "cpu/for_each.h"
#include "penalties/token.h"

namespace pco::penalties {
namespace {

// A token costs about as much time as this many bytes of memory traffic.
constexpr int64_t kTokenBytes = 64;

struct Entry {
  int32_t id = -1;
  uint32_t count = 0;
};

constexpr int64_t kBatch = 256;

// Penalizes the tokens in some slots of a table, and empties those. The logits are gathered first,
// so that their loads overlap and the arithmetic vectorizes, with no branch on their signs.
void penalize_batch(const TokenPenalties& work, int64_t r, Entry* table, const uint32_t* slots,
                    int n) {
  const TokenPenalties::Row row = work.row(r);
  float logits[kBatch];
  uint32_t counts[kBatch];
  for (int i = 0; i < n; ++i) {
    logits[i] = work.logits.get<float>(r * work.vocabulary + table[slots[i]].id);
    counts[i] = table[slots[i]].count;
  }
  for (int i = 0; i < n; ++i) logits[i] = work.penalize(row, logits[i], counts[i]);
  for (int i = 0; i < n; ++i) {
    work.logits.set(r * work.vocabulary + table[slots[i]].id, logits[i]);
    table[slots[i]] = {};
  }
}

// Counts a row's tokens in a hash table at most half full, and then goes through those in use.
void penalize_rows(const TokenPenalties& work, int64_t first, int64_t end) {
  const int bits = bit_width(std::min(work.length, work.vocabulary)) + 1;
  std::vector<Entry> table(size_t{1} << bits);
  std::vector<uint32_t> used(table.size() / 2);
  for (int64_t r = first; r < end; ++r) {
    const TokenPenalties::Row row = work.row(r);
    int64_t n_used = 0;
    for (int64_t i = 0; i < work.length; ++i) {
      const int64_t id = work.ids[r * work.length + i];
      if (!work.is_token(id)) continue;
      size_t slot = first_slot(id, bits);
      while (table[slot].id >= 0 && table[slot].id != id) slot = (slot + 1) & (table.size() - 1);
      used[n_used] = slot;
      n_used += table[slot].id < 0;
      table[slot].id = id;
      table[slot].count += i >= row.prompt_length;
    }
    for (int64_t done = 0; done < n_used; done += kBatch) {
      penalize_batch(work, r, table.data(), &used[done], std::min(kBatch, n_used - done));
    }
  }
}

}  // namespace

void penalize_history(Cpu, const TokenPenalties& work) {
  cpu::parallel_for(work.n_row, work.length * kTokenBytes,
                    [&](int64_t first, int64_t end) { penalize_rows(work, first, end); });
}

}  // namespace pco::penalties

template void pco::for_each(Cpu, int64_t, const penalties::CheckTokenPenalties&);
