// A thread takes whole rows, so the chunks that it reads again are in its cache.
#include <algorithm>

#include "cpu/threads.h"
#include "sampling/draw.h"

namespace pco::sampling {
namespace {

class Logits {
 public:
  Logits(const Sampling& work, int64_t row, int chunk) : start_(chunk * kChunk) {
    const int count = min(work.vocabulary - start_, kChunk);
    const int64_t offset = row * work.vocabulary + start_;
    if (count == kChunk && work.logits.type == FloatType::kFloat32) {
      values_ = static_cast<const float*>(work.logits.data) + offset;
      return;
    }
    visit_up_to_float32(work.logits.type, [&](auto element) {
      const auto* from = static_cast<const decltype(element)*>(work.logits.data) + offset;
      for (int i = 0; i < count; ++i) converted_[i] = static_cast<float>(from[i]);
    });
    std::fill(converted_ + count, converted_ + kChunk, -INFINITY);
  }

  Logits(const Logits&) = delete;

  static bool is_first_thread() { return true; }

  int32_t top() const {
    int32_t top = INT32_MIN;
    for (int i = 0; i < kChunk; ++i) top = max(top, key_of(values_[i]));
    return top;
  }

  template <typename Function>
  void each(Function function) const {
    for (int i = 0; i < kChunk; ++i) function(start_ + i, values_[i]);
  }

  template <typename Term>
  float sum(Term term) const {
    float sums[kChunk];
    for (int i = 0; i < kChunk; ++i) sums[i] = term(start_ + i, values_[i]);
    for (int first = kLanes; first < kChunk; first += kLanes) {
      for (int i = 0; i < kLanes; ++i) sums[i] += sums[first + i];
    }
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) sums[i] += sums[half + i];
    }
    return sums[0];
  }

 private:
  int start_;
  float converted_[kChunk];
  const float* values_ = converted_;
};

class Thread {
 public:
  template <typename Function>
  void each(int n, Function function) {
    for (int i = 0; i < n; ++i) function(i);
  }

  template <typename Wanted, typename Load, typename Function>
  void each_chunk(int n, Wanted wanted, Load load, Function function) {
    for (int i = 0; i < n; ++i) {
      if (wanted(i)) function(i, load(i));
    }
  }

  template <typename Value>
  int64_t max(int n, Value value) {
    int64_t largest = INT64_MIN;
    for (int i = 0; i < n; ++i) largest = pco::max(largest, value(i));
    return largest;
  }

  template <typename Weight, typename Target>
  Found find(int n, Weight weight, Target target) {
    Found found{};
    for (int i = 0; i < n; ++i) found.total += weight(i);
    found.rest = target(found.total);
    for (; found.index < n && (found.weight = weight(found.index)) <= found.rest; ++found.index) {
      found.rest -= found.weight;
    }
    return found;
  }

  uint32_t* bins() { return bins_; }
  void count(int bin) { ++bins_[bin]; }

 private:
  uint32_t bins_[kBins];
};

// `flatten` inlines all that it calls, so that this too gets each clone's instructions.
PCO_CPU_CLONES __attribute__((flatten)) void sample_row(const Sampling& work, int64_t row) {
  const Options options(work, row);
  Chunk* chunks = work.chunks + row * work.n_chunk();
  for (int c = 0; c < work.n_chunk(); ++c)
    chunks[c] = summarize(work, options, Logits(work, row, c));
  Thread thread;
  Draw<Thread, Logits>(work, Ranks(work), row, thread).run();
}

}  // namespace

void sample(Cpu, const Sampling& work) {
  const int64_t row_bytes = int64_t{work.n_chunk()} * kChunk * sizeof(float);
  cpu::parallel_for(work.n_row, row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) sample_row(work, row);
  });
}

}  // namespace pco::sampling
