// Ranks items among those with the same key, in index order: a counting sort without the moving.
// It is what decides who gets a capacity. key_rank_cpu.h and key_rank.cuh carry it out.
//
// A visitor, which both devices compile, says what the items are and what becomes of them:
//
//   int64_t id(int64_t position) const;
//   void visit(int64_t position, Ranked) const;     Once for each item, in any order.
//   static constexpr bool kTotals;                  Whether it needs `Ranked::start` and
//   void total(int key, int64_t count) const;       this, once for each key.
#pragma once

#include "common/base.h"

namespace pco {

// The key of an item whose id is not from 0 to `n_key - 1`.
constexpr int kNoKey = -1;

struct Keys {
  int64_t n_item;
  int64_t n_key;  // Below 2^31.
  // Unless null, a zeroed number. If some id is neither a key nor -1, it becomes `n_item` less the
  // position of the first such id.
  int64_t* bad_from_end = nullptr;
  // An array to fill with -1 before any item is visited.
  int64_t* blank = nullptr;
  int64_t n_blank = 0;

  PCO_HOST_DEVICE int key_of(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(n_key) ? id : kNoKey;
  }

  PCO_HOST_DEVICE bool is_bad(int64_t id) const { return key_of(id) == kNoKey && id != -1; }

  PCO_HOST_DEVICE void report_bad(int64_t position) const {
    if (bad_from_end) atomic_max(bad_from_end, n_item - position);
  }

  PCO_HOST_DEVICE void report_if_bad(int64_t id, int64_t position) const {
    if (bad_from_end && is_bad(id)) report_bad(position);
  }
};

struct Ranked {
  int key;        // The others mean nothing for kNoKey.
  int64_t rank;   // Earlier items with this key.
  int64_t start;  // Items with lower keys.
};

int64_t scratch_bytes(Cpu, const Keys&);
int64_t scratch_bytes(Gpu, const Keys&);

}  // namespace pco
