// sample: from each row of logits to one token. draw.h has the algorithm, which both devices share.
#pragma once

#include "core/per_row.h"

namespace pco::sampling {

constexpr int64_t kMaxVocabulary = int64_t{1} << 30;

// A row is cut into chunks of this many tokens.
constexpr int kChunk = 256;

// What the one pass over all the logits keeps of a chunk.
struct Chunk {
  int32_t top;    // The key of its largest logit.
  float sum;      // Its candidates' weights, if that logit's weight is 1.
  float raw_sum;  // The same for all its tokens, at temperature 1. Only for log-probabilities.
};

// What may be wrong with a row. It is reported as `row * kFaults + fault`.
enum Fault { kTemperature, kTopK, kTopP, kMinP, kNaN, kInfinity, kNoFiniteLogit, kFaults };

struct Sampling {
  Floats logits;  // [n_row, vocabulary], and not float64.
  int64_t n_row;
  int vocabulary;  // At least 1.
  PerRow<float> temperature, top_p, min_p;
  PerRow<int64_t> top_k, seed, step;
  Chunk* chunks;    // Scratch: [n_row, n_chunk()].
  int64_t* tokens;  // [n_row]
  float* logprobs;  // [n_row], or null.
  FirstInvalid invalid;

  PCO_HOST_DEVICE int n_chunk() const { return (vocabulary + kChunk - 1) / kChunk; }
};

void sample(Cpu, const Sampling&);
void sample(Gpu, const Sampling&);

}  // namespace pco::sampling
