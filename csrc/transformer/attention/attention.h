// Attention with grouped heads on a cache. Every kernel takes a tile of queries through the keys
// that they see, a block at a time, with a running softmax. Scores are in units of log2.
#pragma once

#include <cmath>

#include "transformer/heads.h"

namespace pco::transformer {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kHidden = -INFINITY;  // The score of a key that a query does not see.

// A range of positions in the cache, which is empty if `end <= first`.
struct Keys {
  int first, end;
};

// [batch, heads, tokens, capacity], of bools or floats. A step is 0 where it is broadcast.
struct Mask {
  Floats values;  // The data is null if there is no mask.
  bool is_bool;
  int64_t batch_step, head_step, token_step, key_step;

  PCO_HOST_DEVICE explicit operator bool() const { return values.data != nullptr; }

  PCO_HOST_DEVICE int64_t row(int batch, int token, int head) const {
    return batch * batch_step + head * head_step + token * token_step;
  }

  // What it adds to a score. The lowest float32 and bfloat16 overflow to kHidden by themselves.
  PCO_HOST_DEVICE float bias(int64_t row, int key) const {
    const int64_t i = row + key * key_step;
    if (is_bool) return static_cast<const uint8_t*>(values.data)[i] ? 0 : kHidden;
    const float value = values.get<float>(i);
    return values.type == FloatType::kFloat16 && value == -65504 ? kHidden : value * kLog2E;
  }
};

// No size is 0, except the capacity. `k` and `v` have one type, and `out` has that of `q`. A
// mask of floats has it too, or float32. On a GPU, each array starts at a multiple of 16 bytes.
struct Attention {
  Heads q, k, v, out;
  int n_batch, n_token, n_kv_head, group;  // `group` query heads share each head of the cache.
  Lengths lengths;
  bool is_causal;
  int window;  // kMaxPositions if there is none.
  Floats sinks;  // [heads]. The data is null if there are none.
  Mask mask;
  float scale;  // It is positive, and includes kLog2E.

  PCO_HOST_DEVICE int n_head() const { return n_kv_head * group; }
  // The queries of one head of one sequence's cache are the rows of a matrix, token by token.
  PCO_HOST_DEVICE int n_row() const { return n_token * group; }

  PCO_HOST_DEVICE Keys seen_by(int token, int length) const {
    const int end = is_causal ? max(length - n_token + token + 1, 0) : length;
    return {max(end - window, 0), end};
  }

  // The factor that turns a query's weighted sum of values into its result. `total` is the sum of
  // the weights, each of which is 2^(score - top).
  PCO_HOST_DEVICE float normalizer(float top, float total, int head) const {
    if (total == 0) return 0;
    return 1 / (sinks.data ? total + exp2f(sinks.get<float>(head) * kLog2E - top) : total);
  }
};

// What a running softmax subtracts from its scores. It is finite while all of them are hidden.
PCO_HOST_DEVICE float shift_for(float top) { return top == kHidden ? 0 : top; }

// Few queries cannot fill a device, so their keys are split, and a second pass merges the parts.
// The split depends on the sequence's own length alone, and so does the order of its sums.
struct Splits {
  static constexpr int kMaxTokens = 16, kMaxCount = 128, kStep = 64;

  struct Softmax {
    float top, total;
  };

  // n keys make sqrt(n / area) parts: a short context needs many for its length, to start enough
  // loads, and a long one needs long parts, so that merging them costs little.
  int area;
  int most;  // The parts of the longest sequence that fits. With 1, the arrays are null.
  Softmax* softmaxes;  // [batch, kv_heads, rows, most]
  float* sums;         // [batch, kv_heads, rows, most, the size of a value]

  PCO_HOST_DEVICE int wanted(int n_key) const {
    return clamp(static_cast<int>(ceilf(sqrtf(static_cast<float>(n_key) / area))), 1, most);
  }

  // The keys in each part but the last.
  PCO_HOST_DEVICE int part_size(int n_key) const {
    const int step = wanted(n_key) * kStep;
    return max((n_key + step - 1) / step, 1) * kStep;
  }

  PCO_HOST_DEVICE int count(int n_key) const {
    const int size = part_size(n_key);
    return max((n_key + size - 1) / size, 1);
  }

  static Splits plan(const Attention& work, int area, Arena& arena) {
    Splits splits{area, kMaxCount};
    const int n_key = work.lengths.capacity - work.seen_by(0, work.lengths.capacity).first;
    splits.most = work.n_token <= kMaxTokens && n_key > kStep ? splits.wanted(n_key) : 1;
    if (splits.most == 1) return splits;
    const int64_t n_part = int64_t{work.n_batch} * work.n_kv_head * work.n_row() * splits.most;
    splits.softmaxes = arena.take<Softmax>(n_part);
    splits.sums = arena.take<float>(n_part * work.v.size);
    return splits;
  }
};

// A tile of rows, and one part of their keys.
struct Task {
  int batch, kv_head, first_row, n_row;
  int length, part, n_part;  // A task with `part >= n_part` has nothing to do.
  Keys keys;

  static int64_t count(const Attention& work, const Splits& splits, int tile_rows) {
    return ceil_div(work.n_row(), tile_rows) * work.n_batch * work.n_kv_head * splits.most;
  }

  // A head's last rows see the most keys, so they come first. The parts that may be idle come last.
  PCO_HOST_DEVICE Task(const Attention& work, const Splits& splits, int tile_rows, uint32_t index) {
    const uint32_t n_tile = (work.n_row() + tile_rows - 1) / tile_rows;
    first_row = (n_tile - 1 - index % n_tile) * tile_rows, index /= n_tile;
    kv_head = index % work.n_kv_head, index /= work.n_kv_head;
    batch = index % work.n_batch, part = index / work.n_batch;
    n_row = min(tile_rows, work.n_row() - first_row);
    length = work.lengths[batch];
    const int first = work.seen_by(0, length).first, size = splits.part_size(length - first);
    n_part = splits.count(length - first);
    keys = {max(first + part * size, seen_by(work, 0).first),
            min(first + (part + 1) * size, seen_by(work, n_row - 1).end)};
  }

  // A row past the tile's end stands for its last.
  PCO_HOST_DEVICE int token(const Attention& work, int row) const {
    return (first_row + min(row, n_row - 1)) / work.group;
  }
  PCO_HOST_DEVICE int head(const Attention& work, int row) const {
    return kv_head * work.group + (first_row + min(row, n_row - 1)) % work.group;
  }
  PCO_HOST_DEVICE Keys seen_by(const Attention& work, int row) const {
    return work.seen_by(token(work, row), length);
  }
  PCO_HOST_DEVICE int64_t offset(const Attention& work, const Heads& heads, int row) const {
    return heads.offset(batch, token(work, row), head(work, row));
  }
  PCO_HOST_DEVICE int64_t mask_row(const Attention& work, int row) const {
    return work.mask.row(batch, token(work, row), head(work, row));
  }
  // The index of a row's part in the arrays of `splits`.
  PCO_HOST_DEVICE int64_t slot(const Attention& work, const Splits& splits, int row) const {
    const int64_t matrix = int64_t{batch} * work.n_kv_head + kv_head;
    return (matrix * work.n_row() + first_row + row) * splits.most + part;
  }
};

// Where a task's sums for one row go: to the result, or to that row's part.
struct Destination {
  Floats array;
  int64_t offset;
  float factor;

  PCO_HOST_DEVICE Destination(const Attention& work, const Splits& splits, const Task& task,
                              int row, Splits::Softmax softmax, bool stores_softmax) {
    if (task.n_part == 1) {
      array = work.out.values, offset = task.offset(work, work.out, row);
      factor = work.normalizer(softmax.top, softmax.total, task.head(work, row));
    } else {
      const int64_t slot = task.slot(work, splits, row);
      array = {splits.sums, FloatType::kFloat32}, offset = slot * work.v.size, factor = 1;
      if (stores_softmax) splits.softmaxes[slot] = softmax;
    }
  }

  PCO_HOST_DEVICE void set(int channel, float sum) const {
    array.set(offset + channel, sum * factor);
  }
};

Splits plan_splits(Cpu, const Attention&, Arena&);
Splits plan_splits(Gpu, const Attention&, Arena&);

void attend(Cpu, const Attention&, const Splits&);
void attend(Gpu, const Attention&, const Splits&);

}  // namespace pco::transformer
