// compact: applies limits to choices that have been ranked already, and closes the gaps between the
// experts' rows. A choice stays if its slot is below its expert's limit, so nothing is ranked
// again.
#pragma once

#include "moe/routing/assign.h"

namespace pco::moe {

// The capacity for n tokens is (n * numerator + offset) / denominator. A denominator of 0 means
// that there is none.
struct Share {
  uint64_t numerator = 0, offset = 0, denominator = 0;
};

// The inputs are the fields of a `Routing` without a capacity. Any others are memory-safe.
struct Compact {
  int64_t n_choice;
  int k;
  int n_expert;  // From 1 to kMaxGateExperts.
  const int64_t *experts, *slots, *counts;
  const int64_t* limits;  // [n_expert], or null.
  Share share;
  bool pads_idle;  // Whether an expert without a choice gets one unused row.

  int64_t *kept_experts, *kept_slots, *kept_counts, *rows, *sources;
  ZeroDropped weights;

  PCO_HOST_DEVICE int64_t n_row() const { return n_choice + (pads_idle ? n_expert : 0); }

  PCO_HOST_DEVICE int64_t count(int expert) const {
    return clamp<int64_t>(counts[expert], 0, n_choice);
  }

  // From the sum of the counts, to which each token that is not padding adds k.
  PCO_HOST_DEVICE int64_t capacity(uint64_t total) const {
    if (share.denominator == 0) return n_choice;
    return min<uint64_t>((total / k * share.numerator + share.offset) / share.denominator,
                         n_choice);
  }

  PCO_HOST_DEVICE int64_t kept(int expert, int64_t capacity) const {
    const int64_t fitting = min(count(expert), capacity);
    return limits ? clamp<int64_t>(limits[expert], 0, fitting) : fitting;
  }

  PCO_HOST_DEVICE int64_t rows_taken(int64_t kept) const { return max<int64_t>(kept, pads_idle); }

  // The next two take each expert's kept choices and first row. `starts[n_expert]` is the end.
  PCO_HOST_DEVICE void write_expert(int expert, const int64_t* kept, const int64_t* starts) const {
    kept_counts[expert] = kept[expert];
    if (pads_idle && kept[expert] == 0 && starts[expert] < n_row()) sources[starts[expert]] = -1;
  }

  // Call it for each index below `n_row()`, which stands both for a choice and for a row.
  PCO_HOST_DEVICE void write_index(int64_t i, const int64_t* kept, const int64_t* starts) const {
    if (i >= starts[n_expert]) sources[i] = -1;
    if (i >= n_choice) return;
    const int64_t expert = experts[i], slot = slots[i];
    const bool stays = expert >= 0 && expert < n_expert && slot >= 0 && slot < kept[expert] &&
                       starts[expert] + slot < n_row();
    kept_experts[i] = stays ? expert : -1;
    kept_slots[i] = stays ? slot : -1;
    rows[i] = stays ? starts[expert] + slot : -1;
    if (stays) sources[starts[expert] + slot] = i;
    weights(i);
  }
};

void compact(Cpu, const Compact&);
void compact(Gpu, const Compact&);

}  // namespace pco::moe
