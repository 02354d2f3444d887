// apply_token_penalties. All arithmetic is in float32, and each result is rounded once.
#pragma once

#include "core/for_each.h"
#include "core/per_row.h"
#include "penalties/scaling.h"

namespace pco::penalties {

// Penalizes, in place, each logit that its row's history names.
struct TokenPenalties {
  Floats logits;
  Integers ids;
  int64_t n_row, vocabulary, length;  // The last two are below 2^31.
  PerRow<float> repetition, frequency, presence;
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

int64_t scratch_bytes(Cpu, const TokenPenalties&);
inline int64_t scratch_bytes(Gpu, const TokenPenalties&) { return 0; }

void penalize_history(Cpu, const TokenPenalties&, void* scratch);
void penalize_history(Gpu, const TokenPenalties&, void* scratch);

// For `for_each`: validates the three penalties of each row and then the ids.
struct CheckTokenPenalties {
  TokenPenalties work;
  FirstInvalid invalid;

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
    if (!good) invalid.report(i);
  }
};

}  // namespace pco::penalties
