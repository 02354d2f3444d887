// Finishes a tile of a product, which has been rounded to T: see Epilogue in product.h. A thread
// keeps to one vector of columns and goes down the rows, so all accesses are coalesced.
#pragma once

#include "gemm/schedule_gpu.cuh"
#include "gpu/vector_access.cuh"
#include "gpu/warp.cuh"

namespace pco::gemm {

// `source(row, v)` is vector v of the tile's row. `thread` is from 0 to `kThreads - 1`.
template <typename T, int kColumns, int kThreads, bool kAligned>
class TileEpilogue {
 public:
  __device__ TileEpilogue(const Epilogue& work, const Tile& tile, int thread)
      : work_(work), tile_(tile), thread_(thread) {}

  template <Form kForm, typename Source>
  __device__ void run(Source source) const {
    if (kForm == Form::kWeightGrad || !work_.gated) return store(source);
    visit_activation(work_.activation, [&](auto kind) {
      if constexpr (kForm == Form::kPlain) activate_rows<decltype(kind)::value>(source);
      if constexpr (kForm == Form::kTransposed) differentiate_rows<decltype(kind)::value>(source);
    });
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
      offsets[1] = offsets[0] + (in_turns ? kSize : work.up_offset());
      counts[0] = (in_turns ? 2 : 1) * (work.width - column);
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

  __device__ static Vector add(const Vector& a, const Vector& b) {
    Sum sums[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums[i] = get(a, i) + get(b, i);
    return gpu::round_to<T>(sums);
  }

  __device__ Vector load_bias(const Matrices& bias, int64_t offset, int64_t count) const {
    Vector vector[1] = {};
    if (!bias.base) return vector[0];
    const T* data = bias.of<T>(tile_.expert) + offset;
    gpu::load<kAligned>(vector, [&](int) { return gpu::Span<T>{data, count}; });
    return vector[0];
  }

  __device__ T* row_of(void* matrix, int row, int width) const {
    return static_cast<T*>(matrix) + int64_t{tile_.rows.first + row} * width;
  }

  template <typename Source>
  __device__ void store(Source source) const {
    const int v = thread_ % kVectors, column = tile_.column * kColumns + v * kSize;
    const int count = work_.width - column;
    if (count <= 0) return;
    const Vector bias = load_bias(work_.bias[0], column, count);
    T* out = work_.out.template of<T>(tile_.expert) + column;
#pragma unroll 4
    for (int row = thread_ / kVectors; row < tile_.rows.count; row += kThreads / kVectors) {
      const Vector result = source(row, v);
      gpu::store<kAligned>(row_of(out, row, work_.width),
                           work_.bias[0].base ? add(result, bias) : result, count);
    }
  }

  template <Activation kKind, typename Source>
  __device__ void activate_rows(Source source) const {
    constexpr int kLanes = kVectors / 2;
    const int v = thread_ % kLanes, column = tile_.column * (kColumns / 2) + v * kSize;
    if (column >= work_.width) return;
    const Pair at(work_, column);
    const bool in_turns = work_.order == Order::kInterleaved;
    const Vector bias[2] = {load_bias(work_.bias[0], at.offsets[0], at.counts[0]),
                            work_.order == Order::kSeparate
                                ? load_bias(work_.bias[1], column, at.counts[1])
                                : load_bias(work_.bias[0], at.offsets[1], at.counts[1])};
#pragma unroll 1
    for (int row = thread_ / kLanes; row < tile_.rows.count; row += kThreads / kLanes) {
      Vector pair[2] = {source(row, in_turns ? 2 * v : v),
                        source(row, in_turns ? 2 * v + 1 : v + kLanes)};
      if (work_.bias[0].base) pair[0] = add(pair[0], bias[0]), pair[1] = add(pair[1], bias[1]);
      if (work_.projections) {
        at.store(row_of(work_.projections, row, work_.projection_width()), pair);
      }
      separate<false>(pair);
      Sum values[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        values[i] = activate<kKind>(get(pair[0], i), get(pair[1], i)).value;
      }
      gpu::store<kAligned>(row_of(work_.out.base, row, work_.width) + column,
                           gpu::round_to<T>(values), work_.width - column);
    }
  }

  // A warp takes a row. Few warps run this, so each hides its own latencies: it prefetches the
  // projections, loads them one row ahead, and sums a row's dot product during the next row.
  template <Activation kKind, typename Source>
  __device__ void differentiate_rows(Source source) const {
    static_assert(kVectors == gpu::kWarp);
    constexpr int kWarps = kThreads / gpu::kWarp, kPrefetched = 5;
    const int v = thread_ % kVectors, column = tile_.column * kColumns + v * kSize;
    const int count = work_.width - column, pitch = work_.projection_width();
    const int first = thread_ / kVectors, n_row = tile_.rows.count;
    const Pair at(work_, column);
    const auto prefetch = [&](int row) {
      const T* from = row_of(work_.projections, row, pitch);
#pragma unroll
      for (int h = 0; h < 2; ++h) gpu::prefetch(from + at.offsets[h], row < n_row && at.counts[h] > 0);
    };
    Vector next[2], next_grad;
    Sum next_weight, previous_dot = 0;
    const auto load = [&](int row) {
      const T* from = row_of(work_.projections, row, pitch);
      gpu::load<kAligned>(next, [&](int h) { return gpu::Span<T>{from + at.offsets[h], at.counts[h]}; });
      next_weight = static_cast<const Sum*>(work_.row_weights)[tile_.rows.first + row];
      next_grad = source(row, v);
    };
    const auto write_dot = [&](int row, Sum dot) {
      const int64_t slot = int64_t{tile_.rows.first + row} * work_.n_dot + tile_.column;
      if (v == 0 && row >= first) static_cast<Sum*>(work_.dots)[slot] = dot;
    };
    if (first >= n_row) return;
    load(first);
#pragma unroll
    for (int i = 1; i < kPrefetched; ++i) prefetch(first + i * kWarps);
    int row = first;
#pragma unroll 1
    for (; row < n_row; row += kWarps) {
      Vector pair[2] = {next[0], next[1]};
      const Vector grad = next_grad;
      const Sum weight = next_weight;
      separate<false>(pair);
      load(min(row + kWarps, n_row - 1));
      prefetch(row + kPrefetched * kWarps);
      const Sum summed = gpu::warp_sum(previous_dot);
      Sum weighted[kSize], gate_grad[kSize], up_grad[kSize], dot = 0;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const auto [value, by_gate, by_up] = activate<kKind>(get(pair[0], i), get(pair[1], i));
        if (kAligned || i < count) dot += get(grad, i) * value;
        weighted[i] = weight * value;
        gate_grad[i] = weight * get(grad, i) * by_gate;
        up_grad[i] = weight * get(grad, i) * by_up;
      }
      previous_dot = count > 0 ? dot : 0;
      Vector out = gpu::round_to<T>(weighted);
      Vector grads[2] = {gpu::round_to<T>(gate_grad), gpu::round_to<T>(up_grad)};
      if (weight == 0) out = grads[0] = grads[1] = {};
      separate<true>(grads);
      at.store(row_of(work_.projections_grad, row, pitch), grads);
      gpu::store<kAligned>(row_of(work_.out.base, row, work_.width) + column, out, count);
      write_dot(row - kWarps, summed);
    }
    write_dot(row - kWarps, gpu::warp_sum(previous_dot));
  }

  const Epilogue& work_;
  const Tile& tile_;
  int thread_;
};

// The tile that Epilogue::n_dot counts in.
template <typename T>
constexpr int kWarpColumns = gpu::kWarp * gpu::Vector<T>::kSize;

}  // namespace pco::gemm
