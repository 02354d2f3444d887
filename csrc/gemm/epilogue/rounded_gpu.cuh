// Finishes a tile of a product, which has been rounded to T: see Epilogue in product.h. A thread
// keeps to one vector of columns and goes down the rows, so all accesses are coalesced.
#pragma once

#include "gemm/epilogue/accumulate.h"
#include "gemm/schedule_gpu.cuh"
#include "gpu/vector_access.cuh"
#include "gpu/warp.cuh"

namespace pco::gemm {

template <typename T>
__device__ inline gpu::Vector<T> add(const gpu::Vector<T>& a, const gpu::Vector<T>& b) {
  using Sum = Accumulator<T>;
  Sum sums[gpu::Vector<T>::kSize];
#pragma unroll
  for (int i = 0; i < a.kSize; ++i)
    sums[i] = static_cast<Sum>(a.get(i)) + static_cast<Sum>(b.get(i));
  return gpu::round_to<T>(sums);
}

// Where vector v of a tile's row lies in a result of one or two parts, whose rows start at `top`.
template <typename T>
__device__ inline gpu::Span<T> span_in(const void* const (&parts)[2], const Product& product,
                                       const Tile& tile, int tile_n, int top, int row, int v) {
  const auto [part, column] = weight_column(product, tile, tile_n, v * gpu::Vector<T>::kSize);
  const T* matrix = static_cast<const T*>(part ? parts[1] : parts[0]);
  return {matrix + int64_t{top + row} * product.n + column,
          row < tile.rows.count ? product.n - column : 0};
}

// `source(row, v)` is vector v of the tile's row. `thread` is from 0 to `kThreads - 1`.
template <typename T, int kColumns, int kThreads, bool kAligned>
class TileEpilogue {
 public:
  __device__ TileEpilogue(const Epilogue& work, const Tile& tile, int thread)
      : work_(work), tile_(tile), thread_(thread) {}

  template <Form kForm, typename Source>
  __device__ void run(Source source) const {
    run<kForm>(source, [] {});
  }

  // The source is ready once `wait()` has returned.
  template <Form kForm, typename Source, typename Wait>
  __device__ void run(Source source, Wait wait) const {
    if (kForm != Form::kTransposed && __builtin_expect(work_.accumulates, false)) {
      const bool is_idle = kForm == Form::kWeightGrad && tile_.k_range.count == 0;
      return is_idle ? wait() : add_to_out(source, wait);
    }
    if (kForm == Form::kWeightGrad || !work_.gated) return wait(), store(source);
    if (kForm == Form::kPlain) wait();
    visit_activation(work_.activation, [&](auto kind) {
      [[maybe_unused]] constexpr Activation kKind = decltype(kind)::value;
      if constexpr (kForm == Form::kPlain) activate_rows<kKind>(source);
      if constexpr (kForm == Form::kTransposed) differentiate_rows<kKind>(source, wait);
    });
  }

  // `run`, for an epilogue that adds at most a bias.
  template <typename Source>
  __device__ void store(Source source) const {
    const int v = thread_ % kVectors, column = tile_.column * kColumns + v * kSize;
    const int count = work_.n_out - column;
    if (count <= 0) return;
    const Vector bias = load_bias(work_.bias[0], column, count);
    T* out = work_.out.template of<T>(tile_.expert) + column;
#pragma unroll 4
    for (int row = thread_ / kVectors; row < tile_.rows.count; row += kThreads / kVectors) {
      const Vector result = source(row, v);
      gpu::store<kAligned>(row_of(out, row, work_.n_out),
                           work_.bias[0].base ? add(result, bias) : result, count);
    }
  }

 private:
  using Vector = gpu::Vector<T>;
  using Sum = Accumulator<T>;
  static constexpr int kSize = Vector::kSize, kVectors = kColumns / kSize;

  // The two vectors of a row of projections that hold the gate and up of one vector of columns.
  struct Pair {
    int64_t offsets[2];
    int counts[2];

    __device__ Pair(const Epilogue& work, int column) {
      const bool in_turns = work.order == Order::kInterleaved;
      offsets[0] = in_turns ? 2 * column : column;
      offsets[1] = offsets[0] + (in_turns ? kSize : work.up_offset);
      counts[0] = (in_turns ? 2 : 1) * (work.n_out - column);
      counts[1] = counts[0] - (in_turns ? kSize : 0);
    }

    __device__ void store(T* row, const Vector (&vectors)[2]) const {
#pragma unroll
      for (int h = 0; h < 2; ++h) gpu::store<kAligned>(row + offsets[h], vectors[h], counts[h]);
    }
  };

  // From gate and up in turns to one vector of each, or back.
  template <bool kBack>
  __device__ void separate(Vector (&pair)[2]) const {
    if (work_.order != Order::kInterleaved) return;
    const Vector given[2] = {pair[0], pair[1]};
#pragma unroll
    for (int i = 0; i < 2 * kSize; ++i) {
      if (kBack) {
        pair[i / kSize].set(i % kSize, given[i % 2].get(i / 2));
      } else {
        pair[i % 2].set(i / 2, given[i / kSize].get(i % kSize));
      }
    }
  }

  __device__ static Sum get(const Vector& vector, int i) { return static_cast<Sum>(vector.get(i)); }

  __device__ Vector load_bias(const Arrays& bias, int64_t offset, int64_t count) const {
    Vector vector[1] = {};
    if (!bias.base) return vector[0];
    const T* data = bias.of<T>(tile_.expert) + offset;
    gpu::load<kAligned>(vector, [&](int) { return gpu::Span<T>{data, count}; });
    return vector[0];
  }

  __device__ T* row_of(void* matrix, int row, int pitch) const {
    return static_cast<T*>(matrix) + int64_t{tile_.rows.first + row} * pitch;
  }

  // On Hopper only three warps run this, so each has the loads of several rows in flight.
  template <typename Source, typename Wait>
  __device__ void add_to_out(Source source, Wait wait) const {
    constexpr int kBatch = 4, kStep = kThreads / kVectors;
    const int v = thread_ % kVectors, left = tile_.column * kColumns;
    const int n_column = min(work_.n_out - left, int{kColumns});
    const auto offset = [&](int row) {
      return int64_t{tile_.rows.first + row} * work_.n_out + left;
    };
    T* const out = work_.out.template of<T>(0);
    if (kAligned && thread_ < tile_.rows.count) {
      gpu::prefetch(out + offset(thread_), n_column * sizeof(T));
      gpu::prefetch(work_.low_bits + offset(thread_), n_column * sizeof(T));
    }
    wait();
#pragma unroll 1
    for (int top = thread_ / kVectors; top < tile_.rows.count; top += kBatch * kStep) {
      const auto at = [&](int i) { return offset(top + i * kStep) + v * kSize; };
      const auto count = [&](int i) {
        return top + i * kStep < tile_.rows.count ? n_column - v * kSize : 0;
      };
      Vector sums[kBatch];
      gpu::Vector<int16_t> lows[kBatch] = {};
      gpu::load<kAligned>(sums, [&](int i) { return gpu::Span<T>{out + at(i), count(i)}; });
      if constexpr (sizeof(T) == 2) {
        gpu::load<kAligned>(
            lows, [&](int i) { return gpu::Span<int16_t>{work_.low_bits + at(i), count(i)}; });
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (count(i) <= 0) break;
        const Vector terms = source(top + i * kStep, v);
#pragma unroll
        for (int j = 0; j < kSize; ++j) {
          int16_t low = lows[i].get(j);
          sums[i].set(j, accumulate(sums[i].get(j), low, get(terms, j)));
          lows[i].set(j, low);
        }
        gpu::store<kAligned>(out + at(i), sums[i], count(i));
        if (sizeof(T) == 2) gpu::store<kAligned>(work_.low_bits + at(i), lows[i], count(i));
      }
    }
  }

  template <Activation kKind, typename Source>
  __device__ void activate_rows(Source source) const {
    constexpr int kLanes = kVectors / 2;
    const int v = thread_ % kLanes, column = tile_.column * (kColumns / 2) + v * kSize;
    if (column >= work_.n_out) return;
    const Pair at(work_, column);
    const bool in_turns = work_.order == Order::kInterleaved;
    const Vector bias[2] = {load_bias(work_.bias[0], at.offsets[0], at.counts[0]),
                            work_.order == Order::kSeparate
                                ? load_bias(work_.bias[1], column, at.counts[1])
                                : load_bias(work_.bias[0], at.offsets[1], at.counts[1])};
#pragma unroll kColumns == kDotColumns ? 2 : 1
    for (int row = thread_ / kLanes; row < tile_.rows.count; row += kThreads / kLanes) {
      Vector pair[2] = {source(row, in_turns ? 2 * v : v),
                        source(row, in_turns ? 2 * v + 1 : v + kLanes)};
      if (work_.bias[0].base) pair[0] = add(pair[0], bias[0]), pair[1] = add(pair[1], bias[1]);
      if (work_.projections) {
        at.store(row_of(work_.projections, row, work_.pitch), pair);
      }
      separate<false>(pair);
      Sum values[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        values[i] = activate<kKind>(get(pair[0], i), get(pair[1], i)).value;
      }
      gpu::store<kAligned>(row_of(work_.out.base, row, work_.n_out) + column,
                           gpu::round_to<T>(values), work_.n_out - column);
    }
  }

  // On Hopper only three warps run this, so each must hide the memory's latency by itself. A thread
  // takes two vectors of a row. It loads the projections a step ahead, and prefetches them earlier.
  // A warp can only wait for all its loads at once, so it issues them at the start of a step.
  template <Activation kKind, typename Source, typename Wait>
  __device__ void differentiate_rows(Source source, Wait wait) const {
    constexpr int kOwn = kAligned ? 2 : 1, kLanes = kVectors / kOwn, kStep = kThreads / kLanes;
    constexpr int kGap = kLanes * kSize, kPrefetchedSteps = 3;
    const int lane = thread_ % kLanes, column = tile_.column * kColumns + lane * kSize;
    const int n_row = tile_.rows.count, n_column = work_.n_out - column;
    const Pair at(work_, column);
    const int gap = work_.order == Order::kInterleaved ? 2 * kGap : kGap;
    const int64_t to_up = at.offsets[1] - at.offsets[0];
    int row = thread_ / kLanes;
    const auto first_of = [&](void* matrix) {
      return row_of(matrix, row, work_.pitch) + at.offsets[0];
    };

    Vector loaded[kOwn][2] = {};
    const auto load = [&](const T* from, bool exists, int own) {
      if (!exists || own * kGap >= n_column) return;
      if constexpr (kAligned) {
        loaded[own][0] = gpu::load_aligned(from + own * gap);
        loaded[own][1] = gpu::load_aligned(from + own * gap + to_up);
      } else {
        gpu::load<false>(loaded[own],
                         [&](int h) { return gpu::Span<T>{from + h * to_up, at.counts[h]}; });
      }
    };
    const auto prefetch = [&](int steps) {  // Lane 0 takes the first half of the tile's row.
      const int n = min(n_column + lane * kSize, int{kColumns}), ahead = row + steps * kStep;
      const int64_t start = gap / kGap * tile_.column * kColumns + lane * (gap == kGap ? to_up : n);
      if (kAligned && lane < 2 && ahead < n_row) {
        gpu::prefetch(row_of(work_.projections, ahead, work_.pitch) + start, n * sizeof(T));
      }
    };
    const Sum* weights = static_cast<const Sum*>(work_.row_weights) + tile_.rows.first;
    Sum next_weight = row < n_row ? weights[row] : 0;
#pragma unroll
    for (int own = 0; own < kOwn; ++own) load(first_of(work_.projections), row < n_row, own);
#pragma unroll
    for (int steps = 1; steps < kPrefetchedSteps; ++steps) prefetch(steps);
    wait();
#pragma unroll 1
    for (; row - gpu::lane() / kLanes < n_row; row += kStep) {
      const Sum weight = next_weight;
      Vector pairs[kOwn][2];
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) pairs[i / 2][i % 2] = loaded[i / 2][i % 2];
      const bool has_next = row + kStep < n_row;
      const T* next = first_of(work_.projections) + int64_t{kStep} * work_.pitch;
      if (has_next) next_weight = weights[row + kStep];
#pragma unroll
      for (int own = 0; own < kOwn; ++own) load(next, has_next, own);
      prefetch(kPrefetchedSteps);
      T* grads_at = first_of(work_.projections_grad);
      T* out = row_of(work_.out.base, row, work_.n_out) + column;
      Sum dot = 0;
      Vector next_grad = source(min(row, n_row - 1), lane);
#pragma unroll
      for (int own = 0; own < kOwn; ++own) {
        Vector(&pair)[2] = pairs[own];
        const Vector grad = next_grad;
        if (own + 1 < kOwn) next_grad = source(min(row, n_row - 1), lane + (own + 1) * kLanes);
        separate<false>(pair);
        Sum weighted[kSize], gate_grad[kSize], up_grad[kSize], part = 0;
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          const auto [value, by_gate, by_up] = activate<kKind>(get(pair[0], i), get(pair[1], i));
          if (kAligned || i < n_column) part += get(grad, i) * value;
          weighted[i] = weight * value;
          gate_grad[i] = weight * get(grad, i) * by_gate;
          up_grad[i] = weight * get(grad, i) * by_up;
        }
        Vector activated = gpu::round_to<T>(weighted);
        Vector grads[2] = {gpu::round_to<T>(gate_grad), gpu::round_to<T>(up_grad)};
        if (weight == 0) activated = grads[0] = grads[1] = {};
        separate<true>(grads);
        if (row >= n_row || own * kGap >= n_column) continue;
        dot += part;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          gpu::store<kAligned>(grads_at + own * gap + h * to_up, grads[h],
                               kAligned ? kSize : at.counts[h]);
        }
        gpu::store<kAligned>(out + own * kGap, activated, kAligned ? kSize : n_column);
      }
#pragma unroll
      for (int distance = kLanes / 2; distance > 0; distance /= 2)
        dot += gpu::shuffle_xor(dot, distance);
      constexpr int kDots = kColumns / kDotColumns;
      if (const int own = tile_.column * kDots + lane;
          lane < kDots && own < work_.n_dot && row < n_row) {
        static_cast<Sum*>(work_.dots)[int64_t{tile_.rows.first + row} * work_.n_dot + own] =
            lane == 0 ? dot : 0;
      }
    }
  }

  const Epilogue& work_;
  const Tile& tile_;
  int thread_;
};

// A tile's columns, if a warp takes a row at a time.
template <typename T>
constexpr int kWarpColumns = gpu::kWarp * gpu::Vector<T>::kSize;

}  // namespace pco::gemm
