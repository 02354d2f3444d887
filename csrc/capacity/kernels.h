// Expert capacity. Claimants are served in index order, and negative numbers count as 0.
#pragma once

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
struct Prune {
  Integers ids;
  Integers budgets;
  int64_t n_token;   // Not 0.
  int64_t n_expert;  // Below 2^31.
  void* kept;        // Of the type of `ids`.
  // Unless null, a zeroed number on the device. If some id is neither -1 nor an expert, it becomes
  // `n_token` less the index of the first such id.
  int64_t* bad_from_end;
};

int64_t scratch_bytes(Cpu, const Prune&);
int64_t scratch_bytes(Gpu, const Prune&);

void prune(Cpu, const Prune&, void* scratch);
void prune(Gpu, const Prune&, void* scratch);

PCO_HOST_DEVICE bool is_expert(int64_t id, int64_t n_expert) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(n_expert);
}

PCO_HOST_DEVICE bool is_bad_id(int64_t id, int64_t n_expert) { return id < -1 || id >= n_expert; }

}  // namespace pco::capacity
