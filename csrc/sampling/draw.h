// The sampler's algorithm. One pass over the logits summarizes each chunk. After that, only the
// chunks that can hold a candidate are read again, and nothing is sorted.
//
// The candidates are the tokens from some rank up, the floor. Top-k finds its floor by a radix
// select. Top-p and min-p never find theirs: a token is drawn from all candidates, and if it proves
// to lie outside the kept set, the floor rises above it and the draw is repeated. That is exact,
// and each round halves the mass that is left, on average.
//
// Every device gives the same token, because floats are added only within a chunk, in a fixed
// order. Across chunks, the weights are integers.
//
// Each device supplies two types. `Logits(work, row, chunk)` loads a chunk, padded with -inf:
//   top()      Its largest key.
//   each(f)    Calls f(id, logit) for each token.
//   sum(f)     Adds up f(id, logit): first the ids that are equal modulo kLanes, in order, and then
//              those sums by folding the upper half onto the lower.
// A `Team` is the threads that draw a row's token. They call these together, and all get the
// result:
//   each(n, f)                 Calls f(i) for each i below n.
//   each_chunk(n, wanted, load, f)   Calls f(i, load(i)) where wanted(i). `load` may make `Logits`.
//   max(n, f)                  The largest f(i).
//   find(n, weight, target)    Where the running sum of weight(i) passes target(the whole sum).
//   bins(), count(bin)         A histogram of kBins counts, and a step of one of them.
#pragma once

#include "sampling/row.h"

#if defined(__HIPCC__) || defined(__CUDACC__)
#define PCO_ON_DEVICE __device__
#else
#define PCO_ON_DEVICE
#endif

namespace pco::sampling {

constexpr int kLanes = 32, kBinBits = 10, kBins = 1 << kBinBits;

// The result of `Team::find`. If `total` is 0, the other fields mean nothing.
struct Found {
  int index;
  uint64_t weight;  // That of `index`.
  uint64_t rest;    // The target, less the weights before `index`.
  uint64_t total;
};

PCO_HOST_DEVICE int bits_in(int64_t value) {
#ifdef PCO_DEVICE_PASS
  return 64 - __clzll(value);
#else
  return bit_width(value);
#endif
}

template <typename Logits>
PCO_ON_DEVICE Chunk summarize(const Sampling& work, const Options& options, const Logits& logits) {
  Chunk chunk{logits.top(), 0, 0};
  const float top = logit_of(chunk.top), factor = options.factor;
  if (!options.is_greedy && options.top_k == 0) {
    chunk.sum = logits.sum([=](int, float logit) { return weight_of(logit, top, factor); });
  }
  if (work.logprobs) {
    chunk.raw_sum = logits.sum([=](int, float logit) { return weight_of(logit, top, kLog2E); });
  }
  return chunk;
}

template <typename Team, typename Logits>
class Draw {
 public:
  PCO_ON_DEVICE Draw(const Sampling& work, Ranks ranks, int64_t row, Team& team)
      : work_(work),
        ranks_(ranks),
        row_(row),
        team_(team),
        options_(work, row),
        chunks_(work.chunks + row * work.n_chunk()),
        unit_(static_cast<float>(int64_t{1} << (62 - ranks.id_bits))),
        floor_(ranks.lowest()) {}

  // Needs the row's chunks summarized.
  PCO_ON_DEVICE void run() {
    ceiling_ = team_.max(work_.n_chunk(), [&](int c) { return ceiling_of(c); });
    const int32_t top = ranks_.key(ceiling_);
    const Fault fault = top == kNaNKey         ? kNaN
                        : top == kInfinityKey  ? kInfinity
                        : top == -kInfinityKey ? kNoFiniteLogit
                                               : options_.fault;
    const int token = fault != kFaults || options_.is_greedy ? first_largest() : random_token();
    const float logprob = !work_.logprobs                     ? 0
                          : fault >= kNaN && fault != kFaults ? NAN
                                                              : logprob_of(token);
    team_.each(1, [&](int) {
      work_.tokens[row_] = token;
      if (work_.logprobs) work_.logprobs[row_] = logprob;
      if (fault != kFaults) work_.invalid.report(row_ * kFaults + fault);
    });
  }

 private:
  struct Loaded {
    Logits logits;
    int32_t top;
  };

  PCO_ON_DEVICE float logit_at(int id) const {
    return id < work_.vocabulary ? work_.logits.get<float>(row_ * work_.vocabulary + id)
                                 : logit_of(-kInfinityKey);
  }

  PCO_ON_DEVICE int64_t rank_at(int id) const { return ranks_.of(key_of(logit_at(id)), id); }

  // No token of the chunk ranks higher.
  PCO_ON_DEVICE int64_t ceiling_of(int c) const { return ranks_.of(chunks_[c].top, c * kChunk); }

  // Relative to the row's largest logit.
  PCO_ON_DEVICE float weight_in_row(float logit, float factor) const {
    return weight_of(logit, logit_of(ranks_.key(ceiling_)), factor);
  }

  // One of a chunk's sums, in fixed point.
  PCO_ON_DEVICE uint64_t mass_of(int c, float sum, float factor) const {
    return static_cast<int64_t>(sum * weight_in_row(logit_of(chunks_[c].top), factor) * unit_);
  }

  PCO_ON_DEVICE int first_largest() {
    const int start = ranks_.id(ceiling_);
    return ranks_.id(team_.max(kChunk, [&](int i) { return rank_at(start + i); }));
  }

  PCO_ON_DEVICE float logprob_of(int token) {
    const auto mass = [&](int c) { return mass_of(c, chunks_[c].raw_sum, kLog2E); };
    const double total = team_.find(work_.n_chunk(), mass, [](uint64_t) { return 0; }).total;
    return double{logit_at(token)} - logit_of(ranks_.key(ceiling_)) - log(total / unit_);
  }

  // A floor that leaves k items, or up to `slack` more. `list(low, add)` calls `add(rank)` for each
  // item, and may leave out those below `low`. Each pass narrows the range to one bin.
  template <typename List>
  PCO_ON_DEVICE int64_t select(int k, int slack, List list) {
    int64_t low = floor_, high = ceiling_;
    while (true) {
      const int shift = bits_in((high - low) >> kBinBits);
      team_.each(kBins, [&](int bin) { team_.bins()[bin] = 0; });
      list(low, [&](int64_t rank) {
        if (rank >= low && rank <= high) team_.count((high - rank) >> shift);
      });
      const Found bin = team_.find(
          kBins, [&](int i) { return team_.bins()[i]; }, [=](uint64_t) { return k - 1; });
      high -= int64_t{bin.index} << shift;
      low = max(low, high - (int64_t{1} << shift) + 1);
      k = bin.rest + 1;
      if (static_cast<int>(bin.weight) - k <= slack) return low;
    }
  }

  template <typename Function>
  PCO_ON_DEVICE void each_chunk_from(int64_t low, Function function) {
    team_.each_chunk(
        work_.n_chunk(), [&](int c) { return ceiling_of(c) >= low; },
        [&](int c) { return Loaded{Logits(work_, row_, c), chunks_[c].top}; }, function);
  }

  PCO_ON_DEVICE int64_t top_k_floor() {
    const int k = options_.top_k;
    if (k <= work_.n_chunk()) {  // The k best chunks have a token each, so no other chunk counts.
      floor_ = select(k, k / 4, [&](int64_t, auto add) {
        team_.each(work_.n_chunk(), [&](int c) { add(ceiling_of(c) - (kChunk - 1)); });
      });
    }
    return select(k, 0, [&](int64_t low, auto add) {
      each_chunk_from(low, [&](int, const Loaded& chunk) {
        chunk.logits.each([&](int id, float logit) { add(ranks_.of(key_of_number(logit), id)); });
      });
    });
  }

  // A token's weight relative to its chunk's largest logit, or 0 if it is no candidate.
  PCO_ON_DEVICE auto weigher(int32_t top_key) const {
    const float top = logit_of(top_key), factor = options_.factor;
    const int32_t floor_key = ranks_.key(floor_), floor_id = ranks_.id(floor_);
    return [=](int id, float logit) {
      return weight_of(logit, top, factor, key_of_number(logit) + (id <= floor_id) > floor_key);
    };
  }

  PCO_ON_DEVICE void raise_floor(int64_t floor) {
    floor_ = floor;
    each_chunk_from(floor, [&](int c, const Loaded& chunk) {
      const float sum = chunk.logits.sum(weigher(chunk.top));
      if (Logits::is_first_thread()) chunks_[c].sum = sum;
    });
  }

  template <typename Weight>
  PCO_ON_DEVICE Found choose(Random& random, int n, Weight weight) {
    const unsigned __int128 bits = random.next();
    return team_.find(n, weight, [=](uint64_t total) -> uint64_t { return bits * total >> 64; });
  }

  PCO_ON_DEVICE int random_token() {
    const float factor = options_.factor;
    Random random(work_, row_);
    const auto choose_chunk = [&] {
      return choose(random, work_.n_chunk(), [&](int c) {
        return ceiling_of(c) >= floor_ ? mass_of(c, chunks_[c].sum, factor) : 0;
      });
    };
    if (options_.top_k > 0) raise_floor(top_k_floor());
    Found chunk = choose_chunk();
    const double limit = static_cast<double>(chunk.total) * options_.top_p;
    while (true) {
      const int start = chunk.index * kChunk;
      const auto weigh = weigher(chunks_[chunk.index].top);
      const auto mass = [&](int i) -> uint64_t {
        return static_cast<int64_t>(weigh(start + i, logit_at(start + i)) * 0x1p54f);
      };
      const int token = start + choose(random, kChunk, mass).index;
      const bool passes_min_p = weight_in_row(logit_at(token), factor) >= options_.min_p;
      if (passes_min_p && options_.top_p == 1) return token;
      // The mass ahead of the token decides on it, and is also what the next round draws from.
      raise_floor(rank_at(token) + 1);
      chunk = choose_chunk();
      if (passes_min_p && static_cast<double>(chunk.total) < limit) return token;
    }
  }

  const Sampling& work_;
  const Ranks ranks_;
  const int64_t row_;
  Team& team_;
  const Options options_;
  Chunk* const chunks_;
  const float unit_;  // The mass of a weight of 1. A whole row's fits in 62 bits.
  int64_t floor_, ceiling_;
};

}  // namespace pco::sampling
