// The kernels of dispatch and combine. `permute` copies tokens to their experts' rows, and
// `unpermute` sums those rows back. Each is the other's gradient. Both go through the tokens in
// order, so that each vector is read from memory once and no sum needs an atomic.
#pragma once

#include "core/numbers.h"

namespace pco::moe {

struct Permutation {
  FloatType type;
  int64_t n_token;
  int k;
  int64_t n_row;
  int64_t hidden;
  const int64_t* rows;  // [n_token, k]
  Floats weights;       // [n_token, k]. With no data, all are 1.

  PCO_HOST_DEVICE bool is_row(uint64_t row) const { return row < static_cast<uint64_t>(n_row); }

  // The row of a choice, or -1. A row that does not exist counts as none.
  PCO_HOST_DEVICE int64_t row(int64_t choice) const {
    return is_row(rows[choice]) ? rows[choice] : -1;
  }

  template <typename T>
  PCO_HOST_DEVICE T weight(int64_t choice) const {
    return weights.data ? weights.get<T>(choice) : T{1};
  }
};

// tokens[t] is the sum of weights[t, j] * by_row[rows[t, j]], taken in the order of j.
struct Unpermute : Permutation {
  const void* by_row;
  void* tokens;
};

void unpermute(Cpu, const Unpermute&);
void unpermute(Gpu, const Unpermute&);

// by_row[rows[t, j]] is tokens[t], and a row that no choice names is zero. With weights, it is
// scaled by weights[t, j], and dots[t, j] is the dot product of tokens[t] and
// expert_outputs[rows[t, j]].
struct Permute : Permutation {
  const int64_t* sources;  // [n_row]. For each used row, the choice that points to it.
  const void* tokens;
  void* by_row;
  const void* expert_outputs;
  Floats dots;

  // It checks `rows` too, because a caller may drop a choice there and leave `sources` as it is.
  PCO_HOST_DEVICE bool is_used(int64_t row) const {
    const uint64_t source = sources[row];
    return source < static_cast<uint64_t>(n_token * k) && rows[source] == row;
  }
};

void permute(Cpu, const Permute&);
void permute(Gpu, const Permute&);

}  // namespace pco::moe
