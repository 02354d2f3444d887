#include <algorithm>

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

// Each thread has a hash table that stays at most half full, and a list of its slots in use.
struct Tables {
  int n_thread, bits;
  Entry* entries;
  uint32_t* used;

  Tables(const TokenPenalties& work, Arena& arena)
      : n_thread(
            min<int64_t>(cpu::threads_for(work.n_row * work.length * kTokenBytes), work.n_row)),
        bits(bit_width(std::min(work.length, work.vocabulary)) + 1),
        entries(arena.take<Entry>(n_thread * size())),
        used(arena.take<uint32_t>(n_thread * size() / 2)) {}

  int64_t size() const { return int64_t{1} << bits; }
};

// For each of a thread's rows, counts its tokens, and then goes through the slots in use.
void penalize_rows(const TokenPenalties& work, const Tables& tables, int64_t thread) {
  const int bits = tables.bits;
  const size_t size = tables.size();
  Entry* table = tables.entries + thread * size;
  uint32_t* used = tables.used + thread * size / 2;
  std::fill_n(table, size, Entry{});
  const int64_t first = work.n_row * thread / tables.n_thread;
  const int64_t end = work.n_row * (thread + 1) / tables.n_thread;
  for (int64_t r = first; r < end; ++r) {
    const TokenPenalties::Row row = work.row(r);
    int64_t n_used = 0;
    for (int64_t i = 0; i < work.length; ++i) {
      const int64_t id = work.ids[r * work.length + i];
      if (!work.is_token(id)) continue;
      size_t slot = first_slot(id, bits);
      while (table[slot].id >= 0 && table[slot].id != id) slot = (slot + 1) & (size - 1);
      used[n_used] = slot;
      n_used += table[slot].id < 0;
      table[slot].id = id;
      table[slot].count += i >= row.prompt_length;
    }
    for (int64_t done = 0; done < n_used; done += kBatch) {
      penalize_batch(work, r, table, &used[done], std::min(kBatch, n_used - done));
    }
  }
}

}  // namespace

int64_t scratch_bytes(Cpu, const TokenPenalties& work) {
  Arena arena;
  const Tables tables(work, arena);
  return arena.used();
}

void penalize_history(Cpu, const TokenPenalties& work, void* scratch) {
  Arena arena(scratch);
  const Tables tables(work, arena);
  cpu::parallel_for(tables.n_thread, cpu::kBytesPerThread, [&](int64_t first, int64_t end) {
    for (int64_t thread = first; thread < end; ++thread) penalize_rows(work, tables, thread);
  });
}

}  // namespace pco::penalties

template void pco::for_each(Cpu, int64_t, const penalties::CheckTokenPenalties&);
