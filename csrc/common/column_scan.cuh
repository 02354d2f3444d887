// An exclusive scan down each column of a row-major matrix of counts.
//
// A block takes a strip of columns and a chunk of rows, in rounds. In each, a thread sums a segment
// of one column and scans the sums with the other threads, while it loads the next segment. A wide
// matrix is one chunk, and is read once. A narrow one takes an earlier launch for the chunks'
// totals.
#pragma once

#include "common/gpu.cuh"

namespace pco::gpu {

struct ColumnScan {
  static constexpr int kThreads = 512;
  static constexpr int kRowsInFlight = 8;
  // Every block reads the totals of the chunks above it, so they must stay few.
  static constexpr int kMostChunks = 128;
  static constexpr int kStripsToFillGpu = 256;
  static constexpr int kLeastColumnsOfWide = 1024;

  int64_t n_row, n_column;
  int n_segment;  // A power of two.
  int64_t n_strip, chunk_rows, n_chunk;
  uint64_t* totals;

  ColumnScan(int64_t rows, int64_t columns, Arena& arena)
      : n_row(rows),
        n_column(columns),
        n_segment(lesser(1 << bit_width(lesser<int64_t>((rows - 1) / kRowsInFlight, kThreads)),
                         kThreads / least_strip(rows * columns, columns))),
        n_strip(ceil_div(columns, kThreads / n_segment)),
        chunk_rows(columns >= kLeastColumnsOfWide
                       ? rows
                       : ceil_div(rows, round_rows() * kMostChunks) * round_rows()),
        n_chunk(ceil_div(rows, chunk_rows)),
        totals(arena.take<uint64_t>((n_chunk - 1) * columns)) {}

  PCO_HOST_DEVICE int round_rows() const { return n_segment * kRowsInFlight; }

  // In columns. Narrow strips need few chunks, but a matrix that is not in the cache is read faster
  // in wide ones.
  static int least_strip(int64_t size, int64_t columns) {
    if (size <= 1 << 20 || columns < 32) return 8;
    if (columns < kLeastColumnsOfWide) return 32;
    return 1 << (bit_width(lesser<int64_t>(columns / kStripsToFillGpu, 32)) - 1);
  }

  // Counts are below 2^63, and their sums stop there.
  __device__ static uint64_t add(uint64_t a, uint64_t b) {
    return lesser<uint64_t>(a + b, INT64_MAX);
  }
};

template <bool kTotalsOnly, typename Load, typename Store>
__global__ void __launch_bounds__(ColumnScan::kThreads)
    scan_columns_kernel(ColumnScan scan, Load load, Store store) {
  begin_kernel();
  constexpr int kBatch = ColumnScan::kRowsInFlight;
  __shared__ uint64_t sums[ColumnScan::kThreads], carried[ColumnScan::kThreads];
  const int width = ColumnScan::kThreads / scan.n_segment;
  const int segment = threadIdx.x / width, in_strip = threadIdx.x % width;
  // The second launch starts where the first ended, with what is still in the cache.
  const uint32_t block = kTotalsOnly ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const uint32_t chunk = block / static_cast<uint32_t>(scan.n_strip);
  const int64_t column = (block - chunk * scan.n_strip) * width + in_strip;
  const bool active = column < scan.n_column;
  const int64_t first = chunk * scan.chunk_rows, end = lesser(first + scan.chunk_rows, scan.n_row);
  const int64_t past = active ? end : 0;

  uint64_t next[kBatch];
  const auto load_next = [&](int64_t round) {
    const int64_t row = round + segment * kBatch;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) next[i] = row + i < past ? load(row + i, column) : 0;
  };
  load_next(first);
  uint64_t carry = 0;
  if (!kTotalsOnly && active) {
    for (int64_t above = segment; above < chunk; above += scan.n_segment) {
      carry = scan.add(carry, scan.totals[above * scan.n_column + column]);
    }
  }
  uint64_t sum = 0;
  for (int64_t round = first; round < end; round += scan.round_rows()) {
    uint64_t batch[kBatch];
    if (!kTotalsOnly) sum = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = next[i], sum = scan.add(sum, batch[i]);
    if (round + scan.round_rows() < end) {
      load_next(round + scan.round_rows());
      if (kTotalsOnly) continue;
    }
    const bool is_first = !kTotalsOnly && round == first;
    for (int distance = width;; distance *= 2) {
      sums[threadIdx.x] = sum;
      if (is_first) carried[threadIdx.x] = carry;
      __syncthreads();
      if (distance >= ColumnScan::kThreads) break;
      if (threadIdx.x >= distance) sum = scan.add(sum, sums[threadIdx.x - distance]);
      if (is_first) carry = scan.add(carry, carried[threadIdx.x ^ distance]);
      __syncthreads();
    }
    if (kTotalsOnly) {
      if (active && segment == scan.n_segment - 1)
        scan.totals[chunk * scan.n_column + column] = sum;
      return;
    }
    uint64_t before = scan.add(carry, segment > 0 ? sums[threadIdx.x - width] : 0);
    carry = scan.add(carry, sums[ColumnScan::kThreads - width + in_strip]);
    const int64_t row = round + segment * kBatch;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (row + i < past) store(row + i, column, before, batch[i]);
      before = scan.add(before, batch[i]);
    }
    __syncthreads();
  }
}

// Calls `store(row, column, sum of the counts above, count)` for each count that `load(row,
// column)` gives. `store` may overwrite its own count.
template <typename Load, typename Store>
void scan_columns(Gpu device, const ColumnScan& scan, Load load, Store store) {
  if (scan.n_chunk > 1) {
    launch(device, {scan.n_strip * (scan.n_chunk - 1), ColumnScan::kThreads},
           scan_columns_kernel<true, Load, Store>, scan, load, store);
  }
  launch(device, {scan.n_strip * scan.n_chunk, ColumnScan::kThreads},
         scan_columns_kernel<false, Load, Store>, scan, load, store);
}

}  // namespace pco::gpu
