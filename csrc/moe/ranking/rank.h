// Ranks each item among those with the same key, in index order, as a stable counting sort would.
// With experts as keys, an item's rank is its slot. rank_cpu.h and rank_gpu.cuh define
//
//   rank_keys(device, keys, visitor, scratch)
//
// The visitor, which both devices compile, supplies the items and takes the results:
//
//   int64_t id(int64_t position) const;
//   void visit(int64_t position, Ranked) const;     Called once for each item, in any order.
//   static constexpr bool kTotals;                  Whether it needs `Ranked::start` and `total`.
//   void total(int key, int64_t count) const;       Called once for each key.
#pragma once

#include "core/base.h"

namespace pco::moe {

// The key of an item whose id is not from 0 to `n_key - 1`.
constexpr int kNoKey = -1;

struct Keys {
  int64_t n_item;
  int64_t n_key;         // Below 2^31.
  FirstInvalid invalid;  // Gets the position of each id that is neither a key nor -1.
  // An array to fill with -1 before any item is visited. Doing that here saves a launch.
  int64_t* prefill = nullptr;
  int64_t n_prefill = 0;

  PCO_HOST_DEVICE int key_of(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(n_key) ? id : kNoKey;
  }

  PCO_HOST_DEVICE bool is_invalid(int64_t id) const { return key_of(id) == kNoKey && id != -1; }

  PCO_HOST_DEVICE void validate(int64_t id, int64_t position) const {
    if (invalid && is_invalid(id)) invalid.report(position);
  }
};

// For kNoKey, `rank` and `start` mean nothing.
struct Ranked {
  int key;
  int64_t rank;   // The number of earlier items with this key.
  int64_t start;  // The number of items with lower keys.
};

int64_t scratch_bytes(Cpu, const Keys&);
int64_t scratch_bytes(Gpu, const Keys&);

}  // namespace pco::moe
