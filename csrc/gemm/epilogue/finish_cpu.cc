// The epilogue on the CPU. It takes a few columns of a row at a time, converted to the type of the
// sums, so that the activations are compiled once for all 16-bit and 32-bit types.
#include "cpu/threads.h"
#include "gemm/epilogue/accumulate.h"
#include "gemm/product.h"

namespace pco::gemm {
namespace {

constexpr int kColumns = 256;
// Partial sums of a dot product: a fixed number, so that it vectorizes to the same bits anywhere.
constexpr int kLanes = 8;

// Both take every `step`-th element, where `step` is 1 or 2.
template <typename T, typename Sum>
PCO_CPU_CLONES void add_from(const T* from, int step, int n, Sum* sums) {
  if (step == 1) {
    for (int i = 0; i < n; ++i) sums[i] += static_cast<Sum>(from[i]);
  } else {
    for (int i = 0; i < n; ++i) sums[i] += static_cast<Sum>(from[2 * i]);
  }
}

template <typename T, typename Sum>
PCO_CPU_CLONES void store(const Sum* sums, int n, T* to, int step = 1) {
  if (step == 1) {
    for (int i = 0; i < n; ++i) to[i] = static_cast<T>(sums[i]);
  } else {
    for (int i = 0; i < n; ++i) to[2 * i] = static_cast<T>(sums[i]);
  }
}

template <typename T, typename Sum>
PCO_CPU_CLONES void add_to_out(const Sum* terms, int n, T* out, int16_t* low_bits) {
  int16_t unused;
  for (int i = 0; i < n; ++i)
    out[i] = accumulate(out[i], sizeof(T) == 2 ? low_bits[i] : unused, terms[i]);
}

template <typename Sum>
struct Columns {
  Sum halves[2][kColumns] = {};  // Gate and up, or their gradients.
  Sum values[kColumns];
};

template <Activation kKind, typename Sum>
PCO_CPU_CLONES void activate_all(Columns<Sum>& own, int n) {
  for (int i = 0; i < n; ++i)
    own.values[i] = activate<kKind>(own.halves[0][i], own.halves[1][i]).value;
}

// Returns the dot product of the activation and its gradient.
template <Activation kKind, typename Sum>
PCO_CPU_CLONES Sum differentiate_all(Columns<Sum>& own, const Sum* __restrict grad, Sum weight,
                                     int n) {
  Sum terms[kColumns] = {}, lanes[kLanes] = {}, dot = 0;
  for (int i = 0; i < n; ++i) {
    const auto [value, by_gate, by_up] = activate<kKind>(own.halves[0][i], own.halves[1][i]);
    terms[i] = grad[i] * value;
    own.values[i] = weight * value;
    own.halves[0][i] = weight * grad[i] * by_gate;
    own.halves[1][i] = weight * grad[i] * by_up;
  }
  for (int i = 0; i < n; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += terms[i + lane];
  }
  for (const Sum lane : lanes) dot += lane;
  return dot;
}

// The i-th of the rows to finish.
template <typename T>
class RowEpilogue {
 public:
  RowEpilogue(const Finish& work, int64_t i)
      : work_(work), given_(work.product.epilogue), i_(i), row_(work.rows.first + i) {}

  void run() const {
    const int64_t width = work_.product.n;
    for (int part = 0; part < 2 && given_.addends[part]; ++part) {
      const T* addend = static_cast<const T*>(given_.addends[part]) + row_ * width;
      add_from(addend, 1, width, const_cast<Sum*>(result(part)));
    }
    Sum dot = 0;
    for (int column = 0; column < given_.n_out; column += kColumns) {
      const int n = min(kColumns, given_.n_out - column);
      T* out = given_.out.of<T>(work_.expert) + row_ * given_.n_out + column;
      if (given_.accumulates) {
        int16_t* low_bits =
            sizeof(T) == 2 ? given_.low_bits + row_ * given_.n_out + column : nullptr;
        add_to_out(result(0) + column, n, out, low_bits);
      } else if (!given_.gated) {
        write(column, n, out);
      } else if (work_.product.activates()) {
        activate(column, n, out);
      } else {
        dot += differentiate(column, n, out);
      }
    }
    if (given_.gated && !work_.product.activates()) static_cast<Sum*>(given_.dots)[row_] = dot;
  }

 private:
  using Sum = Accumulator<T>;

  const Sum* result(int part) const {
    return static_cast<const Sum*>(work_.results[part]) + i_ * work_.product.n;
  }

  int step() const { return given_.order == Order::kInterleaved ? 2 : 1; }

  // Where the gate or up of this row and column lies in the projections.
  int64_t offset(int half, int column) const {
    return row_ * given_.pitch + half * given_.up_offset + step() * column;
  }

  void write(int column, int n, T* out) const {
    if (!given_.bias[0].base) return store(result(0) + column, n, out);
    Sum sums[kColumns];
    store(result(0) + column, n, sums);
    add_from(given_.bias[0].of<T>(work_.expert) + column, 1, n, sums);
    store(sums, n, out);
  }

  void activate(int column, int n, T* out) const {
    Columns<Sum> own;
    for (int half = 0; half < 2; ++half) {
      const int part = given_.order == Order::kSeparate ? half : 0;
      const int64_t start = (half - part) * given_.up_offset + step() * column;
      Sum* sums = own.halves[half];
      add_from(result(part) + start, step(), n, sums);
      if (given_.bias[0].base)
        add_from(given_.bias[part].of<T>(work_.expert) + start, step(), n, sums);
      if (given_.projections) {
        store(sums, n, static_cast<T*>(given_.projections) + offset(half, column), step());
      }
    }
    visit_activation(given_.activation,
                     [&](auto kind) { activate_all<decltype(kind)::value>(own, n); });
    store(own.values, n, out);
  }

  Sum differentiate(int column, int n, T* out) const {
    Columns<Sum> own;
    for (int half = 0; half < 2; ++half) {
      add_from(static_cast<const T*>(given_.projections) + offset(half, column), step(), n,
               own.halves[half]);
    }
    const Sum weight = static_cast<const Sum*>(given_.row_weights)[row_];
    Sum dot;
    visit_activation(given_.activation, [&](auto kind) {
      dot = differentiate_all<decltype(kind)::value>(own, result(0) + column, weight, n);
    });
    if (weight == 0) own = {};
    for (int half = 0; half < 2; ++half) {
      store(own.halves[half], n, static_cast<T*>(given_.projections_grad) + offset(half, column),
            step());
    }
    store(own.values, n, out);
    return dot;
  }

  const Finish& work_;
  const Epilogue& given_;
  int64_t i_, row_;
};

}  // namespace

void finish(Cpu, const Finish& work) {
  visit_float(work.product.type, [&](auto element) {
    using T = decltype(element);
    const int64_t row_bytes =
        (work.product.epilogue.gated ? 5 : 2) * sizeof(T) * work.product.epilogue.n_out;
    cpu::parallel_for(work.rows.count, row_bytes, [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i) RowEpilogue<T>(work, i).run();
    });
  });
}

}  // namespace pco::gemm
