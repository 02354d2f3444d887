// assign: gives each choice a slot of its expert. The choices queue in order of priority, and a
// choice's slot is its rank among those of its expert.
#pragma once

#include "core/broadcast.h"
#include "core/for_each.h"
#include "moe/ranking/rank.h"
#include "moe/routing/top_k.h"

namespace pco::moe {

// The order in which choices claim slots. Choice `token * k + j` is a token's j-th expert.
enum class Priority { kToken, kChoice, kScore };

constexpr int64_t kNoCapacity = -1;

// A visitor for `rank_keys`. Its outputs are the fields of Python's `Routing`.
struct Assign {
  static constexpr bool kTotals = true;

  Integers chosen;
  IndexMap order;         // From a place in the queue to its choice.
  const int64_t* sorted;  // If not null, a table that replaces `order`.
  int64_t capacity;

  int64_t* experts;
  int64_t *slots, *counts, *requested, *rows, *sources;

  PCO_HOST_DEVICE int64_t choice_at(int64_t place) const {
    return sorted ? sorted[place] : order(place);
  }

  PCO_HOST_DEVICE int64_t id(int64_t place) const { return chosen[choice_at(place)]; }

  PCO_HOST_DEVICE void total(int expert, int64_t count) const {
    requested[expert] = count;
    counts[expert] = capacity == kNoCapacity ? count : min(count, capacity);
  }

  PCO_HOST_DEVICE void visit(int64_t place, Ranked ranked) const { seat(choice_at(place), ranked); }

  PCO_HOST_DEVICE void seat(int64_t choice, Ranked ranked) const {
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

// `scratch` holds `scratch_bytes(device, keys)`.
void assign(Cpu, const Keys& keys, const Assign&, void* scratch);
void assign(Gpu, const Keys& keys, const Assign&, void* scratch);

// `top_k` and then `assign` in the order of the tokens, in one launch. It returns false, and does
// nothing, unless the tokens are very few and have no capacity.
inline bool route_few(Cpu, const TopK&, const Assign&) { return false; }
bool route_few(Gpu, const TopK&, const Assign&);

// For `for_each`: copies `from` where a choice has a row, and writes 0 elsewhere. This gives the
// kept weights, and also their gradient.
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

}  // namespace pco::moe
