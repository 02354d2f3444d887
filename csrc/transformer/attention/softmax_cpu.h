// What the CPU's two kernels share. Like them, it is compiled once for each instruction set.
#pragma once

#include <algorithm>
#include <new>

#include "transformer/attention/kernels.h"
#include "transformer/rows_cpu.h"

namespace pco::transformer {
namespace {

// 2^x for x <= 0. It keeps NaN, and gives 0 well before the subnormals, which are slow.
template <typename Isa, typename Vector = typename Isa::Vector>
inline Vector exp2_of_negative(Vector x) {
  constexpr float kRounder = 0x1.8p23f;  // A sum with this has no bits below 1.
  constexpr float kTaylor[] = {1.5252734e-5f, 1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f,
                               5.5504109e-2f, 0.24022651f,   0.69314718f,   1};
  const Vector rounded = x + kRounder, fraction = x - (rounded - kRounder);
  Vector series = Isa::filled(kTaylor[0]);
#pragma GCC unroll 8
  for (int i = 1; i < 8; ++i) series = Isa::fma(series, fraction, Isa::filled(kTaylor[i]));
  const auto power = Vector(((typename Isa::Ints(rounded) + 127) & 255) << 23);
  return x < -100 ? Vector{} : series * power;
}

// Rows of float32, or of the cache's own type.
template <typename T>
struct Rows {
  const T* first;
  int64_t step;

  const T* operator[](int64_t row) const { return first + row * step; }
};

template <typename T>
Rows<T> rows_of(const Heads& cache, const Task& task, int first_key) {
  return {cache.at<const T>(cache.offset(task.batch, first_key, task.kv_head)), cache.token_step};
}

// A cache line more than the largest head, so that the rows of a copy fall into different sets.
constexpr int kPitch = kMaxAttentionHeadSize + 16;

// Copies the heads of `count` keys as float32, and pads each with a vector of zeros.
template <typename Isa>
Rows<float> copy_rows(const Heads& cache, const Task& task, int first_key, int count, float* copy) {
  const int size = cache.size, n_whole = size / Isa::kLanes * Isa::kLanes, pitch = n_whole + 16;
  const auto copy_as = [&](auto element) {
    const auto rows = rows_of<decltype(element)>(cache, task, first_key);
    for (int key = 0; key < count; ++key) {
      float* to = copy + key * pitch;
      for (int i = 0; i < n_whole; i += Isa::kLanes) Isa::store(to + i, Isa::load(rows[key] + i));
      std::fill_n(to + n_whole, 16, 0.0f);
      for (int i = n_whole; i < size; ++i) to[i] = float(rows[key][i]);
    }
  };
  visit_up_to_float32(cache.values.type, copy_as);
  return {copy, pitch};
}

// A mask's biases for a block of keys. Most masks are the same for all heads, and 0 in most blocks.
template <int kKeys>
class Biases {
 public:
  Biases(const Mask& mask, int first_key, int count)
      : mask_(mask), first_key_(first_key), count_(count) {}

  // Adds them to the scores of one row, which are `step` apart.
  void add(int64_t row, float* scores, int step) {
    if (row != row_) read(row);
    if (are_zero_) return;
    for (int i = 0; i < count_; ++i) {
      scores[i * step] = values_[i] == kHidden ? kHidden : scores[i * step] + values_[i];
    }
  }

 private:
  void read(int64_t row) {
    row_ = row, are_zero_ = true;
    for (int i = 0; i < count_; ++i) {
      values_[i] = mask_.bias(row, first_key_ + i);
      are_zero_ &= values_[i] == 0;
    }
  }

  const Mask mask_;
  const int first_key_, count_;
  int64_t row_ = -1;
  bool are_zero_;
  float values_[kKeys];
};

}  // namespace
}  // namespace pco::transformer
