// Decoding on the CPU. Memory is the limit, so the cache is read in place, with channels in the
// lanes. Adjacent heads take each block of keys in turn, and meanwhile prefetch the next block in
// the order of its addresses. One head alone would read a fraction of each page.
#pragma once

#include "transformer/attention/softmax_cpu.h"

namespace pco::transformer {
namespace {

constexpr int kBlockKeys = 16;  // Longer blocks save sums, but then wait longer for memory.

// Prefetches some heads of the block from `first_key` on, in `n_step` equal steps.
class Prefetcher {
 public:
  Prefetcher(const Heads& cache, const Task& task, int n_head, int first_key, int n_step) {
    const int element = size_of(cache.values.type),
              n_key = clamp(task.keys.end - first_key, 0, kBlockKeys);
    const bool heads_first = cache.head_step > cache.token_step;
    span_ = cache.at<char>(cache.offset(task.batch, n_key ? first_key : 0, task.kv_head) * element);
    span_bytes_ = (heads_first ? n_key : n_head) * cache.size * element;
    span_step_ = (heads_first ? cache.head_step : cache.token_step) * element;
    n_span_ = n_key == 0 ? 0 : heads_first ? n_head : n_key;
    bytes_in_step_ = ceil_div(n_span_ * span_bytes_, n_step * kLine) * kLine;
  }

  void step() {
    for (int left = bytes_in_step_; left > 0 && n_span_ > 0;) {
      const int first = at_, end = min(first + left, span_bytes_);
      for (int at = first; at < end; at += kLine) __builtin_prefetch(span_ + at, 0, /*to L2*/ 2);
      left -= end - first, at_ = end;
      if (at_ == span_bytes_ && --n_span_ > 0) at_ = 0, span_ += span_step_;
    }
  }

 private:
  static constexpr int kLine = 64;
  const char* span_;  // The heads of one key, or with the heads first the keys of one head.
  int64_t span_step_;
  int span_bytes_, n_span_, bytes_in_step_, at_ = 0;
};

template <typename Isa>
class FewRows {
  using Vector = typename Isa::Vector;
  static constexpr int kLanes = Isa::kLanes, kKeys = kBlockKeys, kSums = 8;

 public:
  FewRows(const Attention& work, const Task& task)
      : work_(work), task_(task), size_(padded(work.k.size)), value_size_(padded(work.v.size)) {
    for (int row = 0; row < task.n_row; ++row) {
      std::fill_n(q_[row], size_, 0.0f);
      widen(work.q.values, task.offset(work, work.q, row), work.q.size, q_[row]);
      std::fill_n(sums_[row], value_size_, 0.0f);
      tops_[row] = kHidden, totals_[row] = Vector{}, seen_[row] = task.seen_by(work, row);
    }
  }

  // The calls of `Prefetcher::step` for one block's keys, and for its values.
  int score_steps() const { return task_.n_row * kKeys / kSums; }
  int value_steps() const { return ceil_div(task_.n_row * value_size_, kSums * kLanes); }

  // `rows(cache, task, first_key, count)` gives the block's keys or values.
  template <typename RowsOf>
  void add_block(int first, RowsOf rows, Prefetcher& next_keys, Prefetcher& next_values) {
    const int count = min(kKeys, task_.keys.end - first);
    score<4>(rows(work_.k, task_, first, count), count, 0, next_keys);
    weigh(first, count);
    add_values<4>(rows(work_.v, task_, first, count), count, 0, next_values);
  }

  void finish(const Splits& splits) {
    for (int row = 0; row < task_.n_row; ++row) {
      float total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += totals_[row][lane];
      const Destination to(work_, splits, task_, row, {tops_[row], total}, true);
      for (int i = 0; i < work_.v.size; ++i) sums_[row][i] *= to.factor;
      narrow(sums_[row], work_.v.size, to.array, to.offset);
    }
  }

 private:
  static int padded(int size) { return ceil_div(size, kLanes) * kLanes; }

  // From `row` on, in tiles of kRows rows, and then of fewer.
  template <int kRows, typename T>
  void score(Rows<T> keys, int count, int row, Prefetcher& ahead) {
    constexpr int kTogether = kSums / kRows;
    for (; row + kRows <= task_.n_row; row += kRows) {
      for (int first = 0; first < count; first += kTogether) {
        ahead.step();
        const T* key[kTogether];
        for (int j = 0; j < kTogether; ++j) key[j] = keys[min(first + j, count - 1)];
        Vector dots[kSums] = {};
        const auto* q = q_ + row;
#pragma GCC unroll 2
        for (int64_t i = 0; i < size_; i += kLanes) {
#pragma GCC unroll 8
          for (int s = 0; s < kSums; ++s) {
            dots[s] = Isa::fma(Isa::load(q[s / kTogether] + i), Isa::load(key[s % kTogether] + i),
                               dots[s]);
          }
        }
        float scores[kSums];
        Isa::sum_each(dots, scores);
        for (int r = 0; r < kRows; ++r) {
          std::memcpy((weights_ + row)[r] + first, scores + r * kTogether,
                      kTogether * sizeof(float));
        }
      }
    }
    if constexpr (kRows > 1) score<kRows / 2>(keys, count, row, ahead);
  }

  // Turns a block's scores into weights.
  void weigh(int first, int count) {
    Biases<kKeys> biases(work_.mask, first, count);
    for (int row = 0; row < task_.n_row; ++row) {
      float* scores = weights_[row];
      for (int i = 0; i < kKeys; i += kLanes)
        Isa::store(scores + i, Isa::load(scores + i) * work_.scale);
      if (work_.mask) biases.add(task_.mask_row(work_, row), scores, 1);
      std::fill(scores, scores + clamp(seen_[row].first - first, 0, count), kHidden);
      std::fill(scores + clamp(seen_[row].end - first, 0, count), scores + kKeys, kHidden);
      Vector tops = Isa::filled(tops_[row]);
      for (int i = 0; i < kKeys; i += kLanes) {
        const Vector next = Isa::load(scores + i);
        tops = next > tops ? next : tops;
      }
      float top = tops[0];
      for (int lane = 1; lane < kLanes; ++lane) top = max(top, float{tops[lane]});
      const Vector shift = Isa::filled(shift_for(top));
      const Vector decay = exp2_of_negative<Isa>(tops_[row] - shift);
      tops_[row] = top, decays_[row] = decay[0], totals_[row] *= decay;
      for (int i = 0; i < kKeys; i += kLanes) {
        const Vector weights = exp2_of_negative<Isa>(Isa::load(scores + i) - shift);
        Isa::store(scores + i, weights);
        totals_[row] += weights;
      }
    }
  }

  template <int kRows, typename T>
  void add_values(Rows<T> values, int count, int row, Prefetcher& ahead) {
    for (; row + kRows <= task_.n_row; row += kRows) {
      add_channels<kRows, kSums / kRows>(values, count, row, 0, ahead);
    }
    if constexpr (kRows > 1) add_values<kRows / 2>(values, count, row, ahead);
  }

  // From `channel` on, in tiles of kVectors vectors, and then of one.
  template <int kRows, int kVectors, typename T>
  void add_channels(Rows<T> values, int count, int row, int channel, Prefetcher& ahead) {
    for (; channel + kVectors * kLanes <= value_size_; channel += kVectors * kLanes) {
      ahead.step();
      Vector sums[kRows * kVectors] = {};
      const auto* weights = weights_ + row;
      const T* value = values[0] + channel;
#pragma GCC unroll 2
      for (int64_t key = 0; key < count; ++key, value += values.step) {
#pragma GCC unroll 8
        for (int s = 0; s < kRows * kVectors; ++s) {
          sums[s] = Isa::fma(Isa::filled(weights[s / kVectors][key]),
                             Isa::load(value + s % kVectors * kLanes), sums[s]);
        }
      }
#pragma GCC unroll 8
      for (int s = 0; s < kRows * kVectors; ++s) {
        float* to = &sums_[row + s / kVectors][channel + s % kVectors * kLanes];
        Isa::store(to, Isa::fma(Isa::load(to), Isa::filled(decays_[row + s / kVectors]), sums[s]));
      }
    }
    if constexpr (kVectors > 1) add_channels<kRows, 1>(values, count, row, channel, ahead);
  }

  const Attention& work_;
  const Task task_;
  const int size_, value_size_;
  alignas(64) float q_[kFewRows][kPitch], sums_[kFewRows][kPitch], weights_[kFewRows][kKeys] = {};
  Vector totals_[kFewRows];
  float tops_[kFewRows], decays_[kFewRows];
  Keys seen_[kFewRows];
};

template <typename Isa>
void attend_few_rows(const Attention& work, const Splits& splits, const Task& task, int n_head,
                     void* scratch) {
  static_assert(kMaxHeadsTogether * sizeof(FewRows<Isa>) + kBlockKeys * kPitch * sizeof(float) <=
                kCpuScratchBytes);
  auto* heads = static_cast<FewRows<Isa>*>(scratch);
  for (Task own = task; own.kv_head < task.kv_head + n_head; ++own.kv_head) {
    new (&heads[own.kv_head - task.kv_head]) FewRows<Isa>(work, own);
  }
  const auto run = [&](auto rows) {
    for (int first = task.keys.first; first < task.keys.end; first += kBlockKeys) {
      Prefetcher keys(work.k, task, n_head, first + kBlockKeys, n_head * heads->score_steps());
      Prefetcher values(work.v, task, n_head, first + kBlockKeys, n_head * heads->value_steps());
      for (int h = 0; h < n_head; ++h) heads[h].add_block(first, rows, keys, values);
    }
  };
  if ((work.k.size | work.v.size) % Isa::kLanes == 0) {
    visit_up_to_float32(work.k.values.type, [&](auto element) {
      run([](const Heads& cache, const Task& own, int first, int) {
        return rows_of<decltype(element)>(cache, own, first);
      });
    });
  } else {
    run([&](const Heads& cache, const Task& own, int first, int count) {
      return copy_rows<Isa>(cache, own, first, count, reinterpret_cast<float*>(heads + n_head));
    });
  }
  for (int h = 0; h < n_head; ++h) heads[h].finish(splits);
}

}  // namespace
}  // namespace pco::transformer
