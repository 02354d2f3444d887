// Decoding on the CPU. Memory is the limit, so the cache is read in place, with channels in the
// lanes. While one block of keys is multiplied, its values are prefetched, and the other way round.
#pragma once

#include "transformer/attention/softmax_cpu.h"

namespace pco::transformer {
namespace {

constexpr int kFewRows = 16;

// Prefetches some heads in equal steps. The hardware does not follow a stride of several heads.
class Prefetcher {
 public:
  Prefetcher(const Heads& cache, const Task& task, int first_key, int count, int n_step)
      : element_(size_of(cache.values.type)),
        next_(cache.at<char>(cache.offset(task.batch, min(first_key, task.keys.end), task.kv_head) *
                             element_)),
        step_(cache.token_step * element_),
        bytes_(cache.size * element_),
        left_(min(count, task.keys.end - first_key)),
        at_once_(ceil_div(count, n_step)) {}

  void step() {
    for (int i = 0; i < at_once_ && left_ > 0; ++i, --left_, next_ += step_) {
      for (int at = 0; at < bytes_; at += 64) __builtin_prefetch(next_ + at, 0, 2);
    }
  }

 private:
  int element_;
  const char* next_;
  int64_t step_;
  int bytes_, left_, at_once_;
};

template <typename Isa>
class FewRows {
  using Vector = typename Isa::Vector;
  static constexpr int kLanes = Isa::kLanes, kKeys = 32, kSums = 8;

 public:
  FewRows(const Attention& work, const Task& task)
      : work_(work), task_(task), size_(padded(work.k.size)), value_size_(padded(work.v.size)) {
    for (int row = 0; row < task.n_row; ++row) {
      const int64_t offset = task.offset(work, work.q, row);
      std::fill_n(q_[row], size_, 0.0f);
      for (int i = 0; i < work.q.size; ++i) q_[row][i] = work.q.values.get<float>(offset + i);
      std::fill_n(sums_[row], value_size_, 0.0f);
      tops_[row] = kHidden, totals_[row] = Vector{}, seen_[row] = task.seen_by(work, row);
    }
  }

  bool has_whole_vectors() const { return size_ == work_.k.size && value_size_ == work_.v.size; }

  // `rows(cache, first_key, count)` gives a block's keys or values.
  template <typename RowsOf>
  void run(RowsOf rows) {
    const int n_row = task_.n_row;
    for (int first = task_.keys.first; first < task_.keys.end; first += kKeys) {
      const int count = min(kKeys, task_.keys.end - first);
      Prefetcher values(work_.v, task_, first, kKeys, n_row * kKeys / kSums);
      score<4>(rows(work_.k, first, count), count, 0, values);
      weigh(first, count);
      Prefetcher keys(work_.k, task_, first + kKeys, kKeys,
                      ceil_div(n_row * value_size_, kSums * kLanes));
      add_values<4>(rows(work_.v, first, count), count, 0, keys);
    }
  }

  void finish(const Splits& splits) const {
    for (int row = 0; row < task_.n_row; ++row) {
      float total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += totals_[row][lane];
      const Destination to(work_, splits, task_, row, {tops_[row], total}, true);
      for (int i = 0; i < work_.v.size; ++i) to.set(i, sums_[row][i]);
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
        for (int i = 0; i < size_; i += kLanes) {
#pragma GCC unroll 8
          for (int s = 0; s < kSums; ++s) {
            dots[s] = Isa::fma(Isa::load(q_[row + s / kTogether] + i),
                               Isa::load(key[s % kTogether] + i), dots[s]);
          }
        }
        float scores[kSums];
        Isa::sum_each(dots, scores);
        for (int r = 0; r < kRows; ++r) {
          std::memcpy(&weights_[row + r][first], scores + r * kTogether, kTogether * sizeof(float));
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
      for (int key = 0; key < count; ++key) {
#pragma GCC unroll 8
        for (int s = 0; s < kRows * kVectors; ++s) {
          sums[s] = Isa::fma(Isa::filled(weights_[row + s / kVectors][key]),
                             Isa::load(values[key] + channel + s % kVectors * kLanes), sums[s]);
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
  const Task& task_;
  const int size_, value_size_;
  alignas(64) float q_[kFewRows][kPitch], sums_[kFewRows][kPitch], weights_[kFewRows][kKeys] = {};
  Vector totals_[kFewRows];
  float tops_[kFewRows], decays_[kFewRows];
  Keys seen_[kFewRows];
};

template <typename Isa>
void attend_few_rows(const Attention& work, const Splits& splits, const Task& task,
                     float* scratch) {
  FewRows<Isa> rows(work, task);
  if (rows.has_whole_vectors()) {
    visit_up_to_float32(work.k.values.type, [&](auto element) {
      rows.run([&](const Heads& cache, int first, int) {
        return rows_of<decltype(element)>(cache, task, first);
      });
    });
  } else {
    rows.run([&](const Heads& cache, int first, int count) {
      return widen<Isa>(cache, task, first, count, scratch);
    });
  }
  rows.finish(splits);
}

}  // namespace
}  // namespace pco::transformer
