// number_count, assign_pos and random_routing: the single steps of FastMoE-style layers.
#pragma once

#include "core/for_each.h"
#include "core/numbers.h"
#include "moe/ranking/rank.h"

namespace pco::moe {

// Adds each key's number of items to `counts`.
void count_keys(Cpu, const Keys&, Integers ids, int64_t* counts);
void count_keys(Gpu, const Keys&, Integers ids, int64_t* counts);

// A visitor for `rank_keys`. An expert's tokens fill the places from the previous expert's end to
// its own, as far as they fit.
struct AssignPos {
  static constexpr bool kTotals = false;

  Integers ids;
  Integers ends;
  int64_t n_token;
  int64_t* places;

  PCO_HOST_DEVICE int64_t id(int64_t token) const { return ids[token]; }

  PCO_HOST_DEVICE void visit(int64_t token, Ranked ranked) const {
    if (ranked.key == kNoKey) return;
    const int64_t begin = ranked.key == 0 ? 0 : clamp<int64_t>(ends[ranked.key - 1], 0, n_token);
    const int64_t place = begin + ranked.rank;
    // Two tokens get one place only if `ends` decreases. The atomic keeps even that deterministic.
    if (place < min(ends[ranked.key], n_token)) atomic_max(places + place, token);
  }
};

// `scratch` holds `scratch_bytes(device, keys)`.
void assign_pos(Cpu, const Keys& keys, const AssignPos&, void* scratch);
void assign_pos(Gpu, const Keys& keys, const AssignPos&, void* scratch);

// For `for_each`: GShard's rule for two choices.
struct RandomRouting {
  Integers ids;
  Floats weights, draws;
  void* kept;  // Of the type of `ids`.

  PCO_HOST_DEVICE void operator()(int64_t choice) const {
    const bool dropped =
        choice % 2 && 2 * weights.get<double>(choice) < draws.get<double>(choice / 2);
    const int64_t id = dropped ? -1 : ids[choice];
    if (ids.wide) {
      static_cast<int64_t*>(kept)[choice] = id;
    } else {
      static_cast<int32_t*>(kept)[choice] = id;
    }
  }
};

}  // namespace pco::moe
