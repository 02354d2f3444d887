// Each thread takes a part of the items. Pass 1 counts the parts' keys, which gives the ranks that
// each part starts from, and pass 2 counts on from there. Scratch: a counter a key and part.
#pragma once

#include <algorithm>

#include "cpu/threads.h"
#include "moe/ranking/rank.h"

namespace pco::moe {

struct KeyParts {
  int n_part;
  int64_t stride;  // Between tables. Each has an extra entry for kNoKey, and its own cache lines.

  // A part must have several items for each key, or its table costs more than it saves.
  explicit KeyParts(const Keys& keys)
      : n_part(clamp<int64_t>(keys.n_item / (4 * (keys.n_key + 1)), 1,
                              cpu::threads_for(keys.n_item * sizeof(int64_t)))),
        stride(ceil_div(keys.n_key + 1, 16) * 16) {}

  // A table for each part, and one for the totals.
  int64_t n_counter() const { return (n_part + 1) * stride; }
};

template <typename Visitor>
void rank_keys(Cpu, const Keys& keys, const Visitor& visitor, void* scratch) {
  const KeyParts parts(keys);
  const auto table = [&](int64_t part) {
    return static_cast<int64_t*>(scratch) + part * parts.stride - kNoKey;
  };
  const auto begin = [&](int64_t part) { return keys.n_item * part / parts.n_part; };
  std::fill_n(static_cast<int64_t*>(scratch), parts.n_counter(), 0);
  std::fill_n(keys.prefill, keys.n_prefill, -1);

  // A part is counted into the next one's table. Only the totals need the last part.
  const int n_counted = Visitor::kTotals ? parts.n_part : parts.n_part - 1;
  cpu::parallel_for(n_counted, cpu::kBytesPerThread, [&](int64_t first, int64_t end) {
    for (int64_t part = first; part < end; ++part) {
      int64_t* counts = table(part + 1);
      for (int64_t i = begin(part), stop = begin(part + 1); i < stop; ++i) {
        ++counts[keys.key_of(visitor.id(i))];
      }
    }
  });
  for (int part = 1; part < n_counted; ++part) {
    for (int64_t key = 0; key < keys.n_key; ++key) table(part + 1)[key] += table(part)[key];
  }
  int64_t* starts = table(parts.n_part);
  if constexpr (Visitor::kTotals) {
    for (int64_t key = 0, start = 0; key < keys.n_key; ++key) {
      const int64_t count = starts[key];
      visitor.total(key, count);
      starts[key] = start;
      start += count;
    }
  }

  cpu::parallel_for(parts.n_part, cpu::kBytesPerThread, [&](int64_t first, int64_t end) {
    // Local copies, so that the compiler need not reload their fields after each store.
    const Keys own_keys = keys;
    const Visitor own_visitor = visitor;
    int64_t* seen = table(first);
    for (int64_t i = begin(first), stop = begin(end); i < stop; ++i) {
      const int64_t id = own_visitor.id(i);
      const int key = own_keys.key_of(id);
      own_keys.validate(id, i);
      own_visitor.visit(i, {key, seen[key]++, starts[key]});
    }
  });
}

}  // namespace pco::moe
