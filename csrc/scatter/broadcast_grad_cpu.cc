// The gradient of a broadcast x. Each sum is cut into slices of a fixed length, which threads share
// and which are then added in order, so the number of threads changes no bit.
// Scratch: one accumulator for each slice, if a sum has more than one.
#include <algorithm>

#include "cpu/threads.h"
#include "scatter/scatter.h"

namespace pco::scatter {
namespace {

constexpr int kWord = Selection::kWordCells;
// Columns that a task sums side by side: their accumulators stay in the first-level cache.
constexpr int kColumns = 1024;

// Along the innermost axis a slice is read in one piece, so it can be longer.
int64_t slice_length(const Reduction& axes) { return axes.sums_inner_axis ? 16384 : 256; }

int64_t slice_count(const Reduction& axes) {
  return ceil_div(axes.summed.count(), slice_length(axes));
}

// Bit i says whether element `begin + i` comes from `value`, for i below n, which is at most 32.
PCO_HOST_DEVICE uint32_t taken_bits(const Selection& selection, uint64_t begin, int n,
                                    int64_t cutoff) {
  uint64_t bits = 0;
  if (selection.by_rows()) {
    int64_t row = selection.cell_size.divide(begin);
    for (int64_t i = 0; i < n; i = ++row * selection.cell_size.value() - begin) {
      const uint64_t from_here = ~uint64_t{0} << i;
      bits = selection.is_set(row) ? bits | from_here : bits & ~from_here;
    }
  } else {
    const int shift = begin % kWord;
    const uint32_t* word = selection.words + begin / kWord;
    bits = (word[0] | (shift + n > kWord ? uint64_t{word[1]} << kWord : 0)) >> shift;
  }
  return bits & ((uint64_t{1} << clamp<int64_t>(cutoff - begin, 0, n)) - 1);
}

// Adds to `sums[0..n)` the gradient at `begin` and after, where x was kept. `n` is at most 32.
template <typename T>
PCO_HOST_DEVICE void add_kept(const Selection& selection, int64_t cutoff, const T* grad,
                              int64_t begin, int n, Accumulator<T>* sums) {
  const uint32_t taken = taken_bits(selection, begin, n, cutoff);
  using Bits = Unsigned<sizeof(Accumulator<T>)>;
  for (int i = 0; i < n; ++i) {
    const Bits term = bit_cast<Bits>(static_cast<Accumulator<T>>(grad[begin + i]));
    sums[i] += bit_cast<Accumulator<T>>(term & (Bits{taken >> i & 1} - 1));
  }
}

// Adds terms `first` to `end` of `n` neighbouring sums, whose first terms start at `base`.
template <typename T>
PCO_CPU_CLONES void sum_columns(const Selection& selection, int64_t cutoff, const IndexMap& summed,
                                const T* grad, int64_t base, int n, int64_t first, int64_t end,
                                Accumulator<T>* sums) {
  std::fill_n(sums, n, 0);
  for (int64_t k = first; k < end; ++k) {
    const int64_t begin = base + summed(k);
    for (int i = 0; i < n; i += kWord) {
      add_kept(selection, cutoff, grad, begin + i, std::min(n - i, kWord), sums + i);
    }
  }
}

// Adds terms `first` to `end` of one sum along the innermost axis.
template <typename T>
PCO_CPU_CLONES Accumulator<T> sum_inner_axis(const Selection& selection, int64_t cutoff,
                                             const IndexMap& summed, const T* grad, int64_t base,
                                             int64_t first, int64_t end) {
  Accumulator<T> lanes[kWord] = {};
  const int n_lane = std::min<int64_t>(summed.sizes[0].value(), kWord);
  for (int64_t k = first; k < end;) {
    const IndexMap::Segment segment = summed.segment(k);
    const int n = std::min({segment.length, end - k, int64_t{kWord}});
    add_kept(selection, cutoff, grad, base + segment.offset, n, lanes);
    k += n;
  }
  Accumulator<T> sum = 0;
  for (int i = 0; i < n_lane; ++i) sum += lanes[i];
  return sum;
}

template <typename T>
void sum_typed(const Selection& selection, int64_t cutoff, const Reduction& axes, const T* grad,
               T* x_grad, Accumulator<T>* partials) {
  const int64_t n_sum = axes.kept.count(), n_term = axes.summed.count();
  const int64_t length = slice_length(axes), n_slice = slice_count(axes);
  const int64_t task_bytes = std::min(length, n_term) * sizeof(T);
  cpu::parallel_for(n_slice * n_sum, task_bytes, [&](int64_t task, int64_t end_task) {
    Accumulator<T> sums[kColumns];
    while (task < end_task) {
      const int64_t first = task / n_sum * length, end = std::min(first + length, n_term);
      const IndexMap::Segment segment = axes.kept.segment(task % n_sum);
      int n = 1;
      if (axes.sums_inner_axis) {
        sums[0] = sum_inner_axis(selection, cutoff, axes.summed, grad, segment.offset, first, end);
      } else {
        n = std::min({segment.length, end_task - task, int64_t{kColumns}});
        sum_columns(selection, cutoff, axes.summed, grad, segment.offset, n, first, end, sums);
      }
      for (int i = 0; i < n; ++i, ++task) {
        if (n_slice == 1) {
          x_grad[task] = static_cast<T>(sums[i]);
        } else {
          partials[task] = sums[i];
        }
      }
    }
  });
  if (n_slice == 1) return;
  cpu::parallel_for(n_sum, n_slice * sizeof(*partials), [&](int64_t begin, int64_t end) {
    for (int64_t slice = 1; slice < n_slice; ++slice) {
      for (int64_t i = begin; i < end; ++i) partials[i] += partials[slice * n_sum + i];
    }
    for (int64_t i = begin; i < end; ++i) x_grad[i] = static_cast<T>(partials[i]);
  });
}

}  // namespace

int64_t scratch_bytes(Cpu, const BroadcastGrad& sum) {
  const int64_t n_slice = slice_count(sum.axes);
  return n_slice == 1 ? 0 : n_slice * sum.axes.kept.count() * sizeof(double);
}

void gather_and_sum(Cpu device, const Problem& problem, const Selection& selection,
                    const BroadcastGrad& sum, void* scratch) {
  gather(device, problem, selection, sum.grad, nullptr, sum.value_grad);
  visit_float(sum.type, [&](auto element) {
    using T = decltype(element);
    sum_typed(selection, selection.cutoff(problem.n_value), sum.axes,
              static_cast<const T*>(sum.grad), static_cast<T*>(sum.x_grad),
              static_cast<Accumulator<T>*>(scratch));
  });
}

}  // namespace pco::scatter
