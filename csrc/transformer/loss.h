// The steps of linear_cross_entropy besides its products. The tokens whose labels count are taken
// in chunks, and a chunk's logits are overwritten by their gradient.
#pragma once

#include "core/broadcast.h"
#include "core/for_each.h"
#include "core/numbers.h"

namespace pco::transformer {

// Lists the tokens whose labels count, in order, and zeroes all losses.
struct SelectTokens {
  Integers labels;
  int64_t n_token, n_word, ignored;
  int chunk_rows;
  int* tokens;
  int64_t* counts;  // Of all those tokens, and then of each chunk's.
  float* losses;
  FirstInvalid invalid;  // Gets each token whose label is out of range. It does not count.

  PCO_HOST_DEVICE bool counts_token(int64_t token) const {
    const int64_t label = labels[token];
    const bool is_word = label >= 0 && label < n_word;
    if (!is_word && label != ignored) invalid.report(token);
    losses[token] = 0;
    return is_word && label != ignored;
  }

  PCO_HOST_DEVICE int64_t n_chunk() const { return ceil_div(n_token, chunk_rows); }

  PCO_HOST_DEVICE void write_count(int64_t chunk, int64_t total) const {
    counts[1 + chunk] = clamp<int64_t>(total - chunk * chunk_rows, 0, chunk_rows);
  }
};

void select_tokens(Cpu, const SelectTokens&);
void select_tokens(Gpu, const SelectTokens&);

struct Chunk {
  const int* tokens;
  const int64_t* count;  // The rows past it are not used.
  int n_row;
};

// For `for_each`: copies a chunk's rows out of those of all tokens, or back.
template <typename Unit>
struct MoveRows {
  Chunk chunk;
  Unit *all, *own;
  Divisor width;
  bool gathers;

  PCO_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = width.divide(i);
    if (row >= *chunk.count) return;
    Unit& other = all[i + (chunk.tokens[row] - row) * width.value()];
    gathers ? own[i] = other : other = own[i];
  }
};

// What a token's gradient is multiplied by.
struct Factors {
  const float* given = nullptr;  // Null stands for 1.
  bool is_per_token = false;
  const int64_t* divisor = nullptr;

  PCO_HOST_DEVICE float operator[](int64_t token) const {
    const float own = given ? given[is_per_token ? token : 0] : 1;
    return divisor ? own / *divisor : own;
  }
};

// Finds each row's loss. The vocabulary is cut into blocks, whose logits are one matrix after
// another.
struct CrossEntropy {
  Chunk chunk;
  FloatType type;
  void* logits;
  int n_word, block_words;
  Integers labels;
  float* losses;
  bool differentiates;
  Factors factors;

  // `first` is a block's first word.
  PCO_HOST_DEVICE int words_from(int first) const { return min(block_words, n_word - first); }

  template <typename T>
  PCO_HOST_DEVICE T* row_from(int first, int64_t row) const {
    return static_cast<T*>(logits) + int64_t{first} * chunk.n_row + row * words_from(first);
  }

  template <typename T>
  PCO_HOST_DEVICE T& logit(int64_t row, int word) const {
    return row_from<T>(word - word % block_words, row)[word % block_words];
  }
};

void cross_entropy(Cpu, const CrossEntropy&);
void cross_entropy(Gpu, const CrossEntropy&);

// Adds up the losses in a fixed order. With a divisor, it gives their mean, or 0 if there are none.
struct SumLosses {
  const float* losses;
  int64_t n_token;
  const int64_t* divisor;
  float* result;

  PCO_HOST_DEVICE void write(double sum) const {
    *result = divisor ? sum / max<int64_t>(*divisor, 1) : sum;
  }
};

void sum_losses(Cpu, const SumLosses&);
void sum_losses(Gpu, const SumLosses&);

struct ScaleRows {
  FloatType type;
  const void* from;
  void* to;
  int64_t n_row, width;
  Factors factors;
};

void scale_rows(Cpu, const ScaleRows&);
void scale_rows(Gpu, const ScaleRows&);

}  // namespace pco::transformer
