// Who gets which slot of which expert. These are rankings by expert (common/key_rank.h), and a few
// steps that treat each element alone.
#pragma once

#include "common/broadcast.h"
#include "common/for_each.h"
#include "common/key_rank.h"
#include "routing/scores.h"

namespace pco::routing {

// The order in which choices claim slots. Choice `token * k + j` is a token's j-th expert.
enum class Priority { kToken, kChoice, kScore };

constexpr int64_t kNoCapacity = -1;

// The fields of `Routing` in paddle_custom_ops/moe/routing.py, and what they are made from.
struct Assign {
  static constexpr bool kTotals = true;

  Integers chosen;
  IndexMap order;         // From a place in the queue to its choice,
  const int64_t* sorted;  // unless this is not null.
  int64_t capacity;

  int64_t* experts;
  int64_t *slots, *counts, *requested, *rows, *sources;

  PCO_HOST_DEVICE int64_t choice_at(int64_t place) const {
    return sorted ? sorted[place] : order(place);
  }

  PCO_HOST_DEVICE int64_t id(int64_t place) const { return chosen[choice_at(place)]; }

  PCO_HOST_DEVICE void total(int expert, int64_t count) const {
    requested[expert] = count;
    counts[expert] = capacity == kNoCapacity ? count : lesser(count, capacity);
  }

  PCO_HOST_DEVICE void visit(int64_t place, Ranked ranked) const {
    const int64_t choice = choice_at(place);
    const bool stays = ranked.key != kNoKey && (capacity == kNoCapacity || ranked.rank < capacity);
    const int64_t row =
        (capacity == kNoCapacity ? ranked.start : ranked.key * capacity) + ranked.rank;
    experts[choice] = stays ? ranked.key : -1;
    slots[choice] = stays ? ranked.rank : -1;
    rows[choice] = stays ? row : -1;
    if (stays) sources[row] = choice;
  }
};

// Lists the choices by falling score, compared in float32, and ties by index.
struct ScoreOrder {
  Floats scores;
  int64_t n_choice;

  PCO_HOST_DEVICE uint32_t key(int64_t choice) const {
    return ~order_key(make_finite(scores.get<float>(choice)));
  }
};

int64_t scratch_bytes(Cpu, const ScoreOrder&);
int64_t scratch_bytes(Gpu, const ScoreOrder&);

// The list lies in `scratch`.
const int64_t* sort_by_score(Cpu, const ScoreOrder&, void* scratch);
const int64_t* sort_by_score(Gpu, const ScoreOrder&, void* scratch);

// An expert's tokens fill the places from the previous expert's end to its own, as far as they fit.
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
    // Only ends that fall make two tokens meet, and even then the result is fixed.
    if (place < lesser(ends[ranked.key], n_token)) atomic_max(places + place, token);
  }
};

// For Assign and AssignPos. `scratch` holds `scratch_bytes(device, keys)`.
template <typename Visitor>
void place(Cpu, const Keys& keys, const Visitor&, void* scratch);
template <typename Visitor>
void place(Gpu, const Keys& keys, const Visitor&, void* scratch);

// Adds each key's number of items to `counts`.
void count_keys(Cpu, const Keys&, Integers ids, int64_t* counts);
void count_keys(Gpu, const Keys&, Integers ids, int64_t* counts);

// For `for_each`: `from` where a choice has a row, and 0 elsewhere: the kept weights, and their
// gradient too.
struct ZeroDropped {
  const int64_t* rows;
  Floats from, to;

  PCO_HOST_DEVICE void operator()(int64_t choice) const {
    if (from.type == FloatType::kFloat64) {
      to.set(choice, rows[choice] < 0 ? 0.0 : from.get<double>(choice));
    } else {
      to.set(choice, rows[choice] < 0 ? 0.0f : from.get<float>(choice));
    }
  }
};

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

}  // namespace pco::routing
