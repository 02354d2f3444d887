// From the output of a fused QKV product to the queries and the cache, in one pass: each head of q
// and k is normalized and turned in float32, and rounded once.
#pragma once

#include "transformer/heads.h"
#include "transformer/rope.h"

namespace pco::transformer {

// No size is 0, except the capacity. `q` has the type of `qkv`, and `k` and `v` have one type.
struct Append {
  Heads qkv;  // [batch, tokens, n_head + 2 * n_kv_head, size]
  Heads q, k, v;
  int n_batch, n_token, n_head, n_kv_head;
  Lengths lengths;
  Floats weights[2];  // Of the norms of q and k. The data is null if there is no such norm.
  float epsilon;
  int n_pair;  // It is 0 without RoPE.
  bool is_interleaved;
  const float* frequencies;
  float scale;

  PCO_HOST_DEVICE int n_all() const { return n_head + 2 * n_kv_head; }

  // Negative for padding. It may be past the capacity, if the lengths were not checked.
  PCO_HOST_DEVICE int position(int batch, int token) const {
    return clamp<int64_t>(lengths.given[batch], 0, kMaxPositions) - n_token + token;
  }

  // What becomes of one head of `qkv`.
  struct Head {
    Floats to;  // The data is null if the head is dropped.
    int64_t offset;
    Floats weight;
    bool turns;
  };

  PCO_HOST_DEVICE Head head(int batch, int token, int position, int index) const {
    if (index < n_head) return {q.values, q.offset(batch, token, index), weights[0], true};
    if (position < 0 || position >= lengths.capacity) return {};
    index -= n_head;
    if (index < n_kv_head) return {k.values, k.offset(batch, position, index), weights[1], true};
    return {v.values, v.offset(batch, position, index - n_kv_head)};
  }

  PCO_HOST_DEVICE float norm_factor(float sum_of_squares) const {
    return 1 / sqrtf(sum_of_squares / qkv.size + epsilon);
  }
};

void append(Cpu, const Append&);
void append(Gpu, const Append&);

}  // namespace pco::transformer
