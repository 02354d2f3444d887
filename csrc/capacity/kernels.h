// Expert capacity. Claimants are served in index order, and negative numbers count as 0.
#pragma once

#include "common/key_rank.h"
#include "common/numbers.h"

namespace pco::capacity {

// granted[w, e] is as much of requests[w, e] as earlier workers have left of capacity[e].
struct Limit {
  Integers requests;
  Integers capacity;
  int64_t n_worker;  // Neither size is 0.
  int64_t n_expert;
  void* granted;  // Of the type of `requests`.
};

int64_t scratch_bytes(Cpu, const Limit&);
int64_t scratch_bytes(Gpu, const Limit&);

void limit(Cpu, const Limit&, void* scratch);
void limit(Gpu, const Limit&, void* scratch);

// kept[i] is ids[i] if fewer than budgets[ids[i]] earlier tokens have that id, and otherwise -1.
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

int64_t prune_scratch_bytes(Cpu, const Keys&);
int64_t prune_scratch_bytes(Gpu, const Keys&);

template <typename T>
void prune(Cpu, const Keys& keys, const Prune<T>&, void* scratch);
template <typename T>
void prune(Gpu, const Keys& keys, const Prune<T>&, void* scratch);

}  // namespace pco::capacity
