// What attention and the op that fills its cache share.
#pragma once

#include "core/numbers.h"

namespace pco::transformer {

constexpr int kMaxAttentionHeadSize = 256;
constexpr int kMaxPositions = 1 << 30;  // So a sum of two positions fits an int.

// A dense array of [batch, tokens, heads, size], or of [batch, heads, tokens, size].
struct Heads {
  Floats values;
  int size;
  int64_t batch_step, token_step, head_step;

  PCO_HOST_DEVICE int64_t offset(int64_t batch, int64_t token, int64_t head) const {
    return batch * batch_step + token * token_step + head * head_step;
  }

  template <typename T>
  PCO_HOST_DEVICE T* at(int64_t offset) const {
    return static_cast<T*>(values.data) + offset;
  }
};

// The tokens that each sequence has in the cache.
struct Lengths {
  Integers given;  // If its data is null, every sequence fills the cache.
  int capacity;

  PCO_HOST_DEVICE int operator[](int batch) const {
    return given.data ? clamp<int64_t>(given[batch], 0, capacity) : capacity;
  }
};

struct CheckLengths {
  Lengths lengths;
  FirstInvalid invalid;

  PCO_HOST_DEVICE void operator()(int64_t batch) const {
    if (lengths.given[batch] != lengths[batch]) invalid.report(batch);
  }
};

}  // namespace pco::transformer
