// A prompt on the CPU. The multiplications are the limit. Queries lie in the lanes, so the softmax
// needs no sums across a vector, and both products broadcast the cache without transposing it.
#pragma once

#include "transformer/attention/softmax_cpu.h"

namespace pco::transformer {
namespace {

template <typename Isa>
class ManyRows {
  using Vector = typename Isa::Vector;
  using Ints = typename Isa::Ints;
  // A tile of kSteps x kVectors sums fills three quarters of the registers.
  static constexpr int kLanes = Isa::kLanes, kSteps = 6, kVectors = Isa::kRegisters / 8;
  static constexpr int kPanelRows = kVectors * kLanes, kKeys = 16 * kSteps;
  using Line = Vector[kVectors];  // A number for each row of a panel.

  struct Panel {
    Line q[kMaxAttentionHeadSize], sums[kMaxAttentionHeadSize + kSteps], top, total;
    Ints first[kVectors], end[kVectors];  // The keys that each row sees.
  };

 public:
  void run(const Attention& work, const Splits& splits, const Task& task) {
    const int n_panel = ceil_div(task.n_row, kPanelRows);
    for (int p = 0; p < n_panel; ++p) start(work, task, p * kPanelRows, panels_[p]);
    for (int first = task.keys.first; first < task.keys.end; first += kKeys) {
      const int count = min(kKeys, task.keys.end - first);
      const Rows<float> keys = copy_rows<Isa>(work.k, task, first, count, keys_);
      const Rows<float> values = copy_rows<Isa>(work.v, task, first, count, values_);
      for (int p = 0; p < n_panel; ++p) {
        add_block(work, task, p * kPanelRows, first, count, keys, values);
      }
    }
    for (int row = 0; row < task.n_row; ++row) {
      Panel& panel = panels_[row / kPanelRows];
      const Destination to(work, splits, task, row, {of(panel.top, row), of(panel.total, row)},
                           true);
      for (int i = 0; i < work.v.size; ++i) to.set(i, of(panel.sums[i], row));
    }
  }

 private:
  static float& of(Line& line, int row) { return reinterpret_cast<float*>(line)[row % kPanelRows]; }

  static void start(const Attention& work, const Task& task, int first_row, Panel& panel) {
    for (int row = 0; row < kPanelRows; ++row) {
      const int64_t offset = task.offset(work, work.q, first_row + row);
      for (int i = 0; i < work.q.size; ++i)
        of(panel.q[i], row) = work.q.values.get<float>(offset + i);
      const Keys seen = task.seen_by(work, first_row + row);
      panel.first[row / kLanes][row % kLanes] = seen.first;
      panel.end[row / kLanes][row % kLanes] = seen.end;
      of(panel.top, row) = kHidden, of(panel.total, row) = 0;
    }
    std::memset(panel.sums, 0, (work.v.size + kSteps) * sizeof(Line));
  }

  // Calls `use(i, v, sum)` with the sum over k of `left(i, k) * right[k][v]`.
  template <typename Left, typename Use>
  static void multiply_tile(Left left, const Line* right, int depth, Use use) {
    Vector sums[kSteps * kVectors] = {};
#pragma GCC unroll 2
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 32
      for (int s = 0; s < kSteps * kVectors; ++s) {
        sums[s] = Isa::fma(Isa::filled(left(s / kVectors, k)), right[k][s % kVectors], sums[s]);
      }
    }
#pragma GCC unroll 32
    for (int s = 0; s < kSteps * kVectors; ++s) use(s / kVectors, s % kVectors, sums[s]);
  }

  void add_block(const Attention& work, const Task& task, int first_row, int first, int count,
                 Rows<float> keys, Rows<float> values) {
    Panel& panel = panels_[first_row / kPanelRows];
    const Keys by_first = task.seen_by(work, first_row);
    const Keys by_last = task.seen_by(work, first_row + kPanelRows - 1);
    count = min(count, by_last.end - first);
    if (count <= 0 || first + count <= by_first.first) return;
    const Vector scale = Isa::filled(work.scale);
    for (int key = 0; key < count; key += kSteps) {
      const float* rows[kSteps];
      for (int i = 0; i < kSteps; ++i) rows[i] = keys[min(key + i, count - 1)];
      multiply_tile([&](int i, int k) { return rows[i][k]; }, panel.q, work.k.size,
                    [&](int i, int v, const Vector& dot) { scores_[key + i][v] = dot * scale; });
    }
    if (work.mask) {
      Biases<kKeys> biases(work.mask, first, count);
      for (int row = first_row; row < min(first_row + kPanelRows, task.n_row); ++row) {
        biases.add(task.mask_row(work, row), &of(scores_[0], row), kPanelRows);
      }
    }
    if (first < by_last.first || first + count > by_first.end) hide_unseen(panel, first, count);
    Line decay;
    weigh(panel, count, decay);
    for (int channel = 0; channel < work.v.size; channel += kSteps) {
      multiply_tile([&](int i, int k) { return values[k][channel + i]; }, scores_, count,
                    [&](int i, int v, const Vector& sum) {
                      Vector& own = panel.sums[channel + i][v];
                      own = Isa::fma(own, decay[v], sum);
                    });
    }
  }

  void hide_unseen(const Panel& panel, int first, int count) {
    for (int key = first; key < first + count; ++key) {
      for (int v = 0; v < kVectors; ++v) {
        Vector& score = scores_[key - first][v];
        score = (panel.first[v] <= key) & (panel.end[v] > key) ? score : Isa::filled(kHidden);
      }
    }
  }

  // Turns the scores into weights. `decay` is the factor for the sums so far.
  void weigh(Panel& panel, int count, Line& decay) {
    for (int v = 0; v < kVectors; ++v) {
      Vector top = panel.top[v], total{};
      for (int key = 0; key < count; ++key) top = scores_[key][v] > top ? scores_[key][v] : top;
      const Vector shift = top == kHidden ? Vector{} : top;
      for (int key = 0; key < count; ++key) {
        total += scores_[key][v] = exp2_of_negative<Isa>(scores_[key][v] - shift);
      }
      decay[v] = exp2_of_negative<Isa>(panel.top[v] - shift);
      panel.top[v] = top, panel.total[v] = Isa::fma(panel.total[v], decay[v], total);
    }
  }

  Panel panels_[kCpuTileRows / kPanelRows];
  Line scores_[kKeys];
  float keys_[kKeys * kPitch], values_[kKeys * kPitch + kSteps];
};

template <typename Isa>
void attend_many_rows(const Attention& work, const Splits& splits, const Task& task, int,
                      void* scratch) {
  static_assert(sizeof(ManyRows<Isa>) <= kCpuScratchBytes);
  (new (scratch) ManyRows<Isa>)->run(work, splits, task);
}

}  // namespace
}  // namespace pco::transformer
