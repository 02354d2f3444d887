// prune_gate_by_capacity. Tokens are served in index order, and negative budgets count as 0.
#pragma once

#include "core/numbers.h"
#include "moe/ranking/rank.h"

namespace pco::moe {

// kept[i] is ids[i] if fewer than budgets[ids[i]] earlier tokens have that id, and otherwise -1.
// It is a visitor for `rank_keys`.
template <typename T>
struct Prune {
  static constexpr bool kTotals = false;
  const T* ids;
  Integers budgets;
  T* kept;

  PCO_HOST_DEVICE int64_t id(int64_t token) const { return ids[token]; }

  PCO_HOST_DEVICE void visit(int64_t token, Ranked ranked) const {
    kept[token] = ranked.key != kNoKey && ranked.rank < budgets[ranked.key] ? ranked.key : -1;
  }
};

// `scratch` holds `scratch_bytes(device, keys)`.
template <typename T>
void prune(Cpu, const Keys& keys, const Prune<T>&, void* scratch);
template <typename T>
void prune(Gpu, const Keys& keys, const Prune<T>&, void* scratch);

}  // namespace pco::moe
