// The light steps of a decoder, for `for_each`. Only paddle_custom_ops/models calls their ops.
#pragma once

#include <cfloat>

#include "core/broadcast.h"
#include "core/for_each.h"
#include "core/numbers.h"

namespace pco::models {

// For each element of the result. An id outside the table gives zeros.
struct Embed {
  Floats table, out;
  Integers ids;
  int64_t n_word;
  Divisor width;
  FirstInvalid invalid;

  PCO_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t token = width.divide(i), column = i - token * width.value(), id = ids[token];
    const bool is_known = id >= 0 && id < n_word;
    if (!is_known && column == 0) invalid.report(token);
    out.set(i, is_known ? table.get<float>(id * width.value() + column) : 0.0f);
  }
};

// x * scale + y, where y may have no data.
struct ScaleAdd {
  Floats x, y, out;
  float scale;

  PCO_HOST_DEVICE void operator()(int64_t i) const {
    const float scaled = x.get<float>(i) * scale;
    out.set(i, y.data ? scaled + y.get<float>(i) : scaled);
  }
};

// For each unit of the result, whose rows are those of three matrices side by side.
template <typename Unit>
struct Join {
  const Unit *q, *k, *v;
  Unit* out;
  int64_t q_width, kv_width;
  Divisor width;

  PCO_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = width.divide(i), past_q = i - row * width.value() - q_width;
    out[i] = past_q < 0          ? q[(row + 1) * q_width + past_q]
             : past_q < kv_width ? k[row * kv_width + past_q]
                                 : v[(row - 1) * kv_width + past_q];
  }
};

// For each sequence: see `advance_` in paddle_custom_ops/models/ops.py.
struct Advance {
  int64_t *ids, *lengths, *history;
  const int64_t* tokens;
  Floats logits;
  int64_t capacity, n_word;

  PCO_HOST_DEVICE void operator()(int64_t row) const {
    const int64_t token = tokens[row], length = lengths[row];
    const bool is_known = token >= 0 && token < n_word;
    const float logit = is_known ? logits.get<float>(row * n_word + token) : 0;
    ids[row] = is_known && logit >= -FLT_MAX && logit <= FLT_MAX ? token : -1;
    if (length < 0 || length >= capacity) return;
    history[row * capacity + length] = ids[row];
    lengths[row] = length + 1;
  }
};

// Changes the type of some matrices, and transposes each. With a height of 1, that is a plain cast.
struct Convert {
  Floats from, to;
  int64_t n_matrix, height, width;
};

void convert(Cpu, const Convert&);
void convert(Gpu, const Convert&);

}  // namespace pco::models
