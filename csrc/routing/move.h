// Moving hidden states between tokens and the experts' rows. Each is the other's gradient. Both
// go in the tokens' order, so that each vector is read from memory once and no sum needs an atomic.
#pragma once

#include "common/numbers.h"

namespace pco::routing {

struct Movement {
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
struct Collect : Movement {
  const void* by_row;
  void* tokens;
};

void collect(Cpu, const Collect&);
void collect(Gpu, const Collect&);

// by_row[rows[t, j]] is tokens[t], and a row that no choice names is zero. With weights, it is
// scaled by weights[t, j], and dots[t, j] is the dot product of tokens[t] and partners[rows[t, j]].
struct Spread : Movement {
  const int64_t* sources;  // [n_row]. Of each row that a choice names, it must be that choice.
  const void* tokens;
  void* by_row;
  const void* partners;
  Floats dots;

  // It asks `rows` too, so that a choice that a caller dropped there leaves no row unwritten.
  PCO_HOST_DEVICE bool is_used(int64_t row) const {
    const uint64_t source = sources[row];
    return source < static_cast<uint64_t>(n_token * k) && rows[source] == row;
  }
};

void spread(Cpu, const Spread&);
void spread(Gpu, const Spread&);

// What `spread` does on the GPU without weights.
void copy_to_rows(Gpu, const Spread&);

}  // namespace pco::routing
