// Sampling penalties. All arithmetic is in float32, and each result is rounded once.
#pragma once

#include <cfloat>

#include "common/broadcast.h"
#include "common/for_each.h"
#include "common/numbers.h"

namespace pco::penalties {

// With `value` the logit itself, this is the penalty. With its gradient, it is the derivative.
PCO_HOST_DEVICE float scale(float value, float logit, float penalty) {
  return logit > 0 ? value / penalty : value * penalty;
}

PCO_HOST_DEVICE bool is_scaling_penalty(float penalty) { return penalty > 0 && penalty <= FLT_MAX; }

// out[i] = scale(values[i], logits[i], penalties[i]). `out` may be `values`.
struct Dense {
  FloatType type;
  int64_t size;  // Not 0.
  const void* values;
  const void* logits;      // Null if they are the values.
  Broadcast penalties;     // With no data, each is `number`.
  bool float32_penalties;  // Or they are of `type`.
  float number;
  void* out;
  // Unless null, it also does `check_all`. Only for the logits, and penalties of their size.
  int64_t* bad_from_end;
};

void scale_all(Cpu, const Dense&);
void scale_all(Gpu, const Dense&);

// If some penalty is not finite and positive, `bad_from_end` becomes `size` less the first's index.
void check_all(Cpu, Floats penalties, int64_t size, int64_t* bad_from_end);
void check_all(Gpu, Floats penalties, int64_t size, int64_t* bad_from_end);

// One value for each row, or one for all.
struct PerRow {
  Floats values;  // With no data, each is `number`.
  bool is_shared;
  float number;

  PCO_HOST_DEVICE float operator[](int64_t row) const {
    return values.data ? values.get<float>(is_shared ? 0 : row) : number;
  }
};

// Penalizes, in place, each logit that its row's history names.
struct Sparse {
  Floats logits;
  Integers ids;
  int64_t n_row, vocabulary, length;  // The last two are below 2^31.
  PerRow repetition, frequency, presence;
  Integers prompt_lengths;  // With no data, each is 0.

  struct Row {
    float repetition, frequency, presence;
    int64_t prompt_length;
  };

  PCO_HOST_DEVICE Row row(int64_t r) const {
    return {repetition[r], frequency[r], presence[r], prompt_lengths.data ? prompt_lengths[r] : 0};
  }

  PCO_HOST_DEVICE bool is_token(int64_t id) const { return id >= 0 && id < vocabulary; }

  // `count` is how often the token came after the prompt.
  PCO_HOST_DEVICE static float penalize(const Row& row, float logit, uint32_t count) {
    const float scaled = scale(logit, logit, row.repetition);
    return count == 0 ? scaled
                      : scaled - (row.frequency * static_cast<float>(count) + row.presence);
  }
};

// Where the search for an id starts in a hash table of 2^bits slots, for `bits` from 1 to 32.
PCO_HOST_DEVICE uint32_t first_slot(uint32_t id, int bits) {
  return id * 0x9e3779b9 >> (32 - bits);
}

void penalize_history(Cpu, const Sparse&);
void penalize_history(Gpu, const Sparse&);

// For `for_each`, over the three penalties of each row and then over the ids.
struct CheckSparse {
  Sparse work;
  int64_t* bad_from_end;

  PCO_HOST_DEVICE int64_t count() const { return work.n_row * (3 + work.length); }

  PCO_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t n = work.n_row;
    bool good;
    if (i >= 3 * n) {
      good = work.ids[i - 3 * n] < work.vocabulary;
    } else if (i < n) {
      good = is_scaling_penalty(work.repetition[i]);
    } else {
      const float value = i < 2 * n ? work.frequency[i - n] : work.presence[i - 2 * n];
      good = value >= -FLT_MAX && value <= FLT_MAX;
    }
    if (!good) atomic_max(bad_from_end, count() - i);
  }
};

}  // namespace pco::penalties
