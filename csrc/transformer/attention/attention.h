// Attention with grouped heads on a cache. Every kernel takes a tile of queries through the keys
// that they see, a block at a time, with a running softmax. Scores are in units of log2.
#pragma once

#include <cmath>

#include "core/broadcast.h"
#include "formats/elements.h"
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

  // What it adds to a score. Only the lowest number of its type hides a key, so no other may
  // overflow.
  PCO_HOST_DEVICE float bias(int64_t row, int key) const {
    const int64_t i = row + key * key_step;
    if (is_bool) return static_cast<const uint8_t*>(values.data)[i] ? 0 : kHidden;
    const float value = values.get<float>(i);
    const float lowest = values.type == FloatType::kFloat16 ? -formats::largest_finite<Float16>()
                         : values.type == FloatType::kBFloat16
                             ? -formats::largest_finite<BFloat16>()
                             : -FLT_MAX;
    return value <= lowest ? kHidden : clamp(value * kLog2E, -FLT_MAX, FLT_MAX);
  }
};

// No size is 0, except the capacity. `k` and `v` have one type, and `out` has that of `q`. A
// mask of floats has it too, or float32. On a GPU, each array starts at a multiple of 16 bytes.
struct Attention {
  Heads q, k, v, out;
  int n_batch, n_token, n_kv_head, group;  // `group` query heads share each head of the cache.
  Lengths lengths;
  bool is_causal;
  int window;    // kMaxPositions if there is none.
  Floats sinks;  // [heads]. The data is null if there are none.
  Mask mask;
  float scale;  // It is positive, and includes kLog2E.
  Divisor by_group;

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
  static constexpr int kMaxTokens = 16, kStep = 64;

  struct alignas(8) Softmax {
    float top, total;
  };

  // Keys are counted in steps of kStep, and a part has sqrt(steps * ratio) of them. A short context
  // needs short parts to start enough loads, and a long one long parts, to have few to merge.
  float ratio;
  int most;            // The most parts that a sequence can have. With 1, the arrays are null.
  Softmax* softmaxes;  // [batch, kv_heads, rows, most]
  float* sums;         // [batch, kv_heads, rows, most, the size of a value]
  void* scratch;       // Whatever else the kernel needs.

  static bool applies_to(const Attention& work) { return work.n_token <= kMaxTokens; }
  static Splits plan(const Attention& work, float ratio, Arena& arena);

  PCO_HOST_DEVICE int steps_in_part(int n_step) const {
    return max(most > 1 ? static_cast<int>(sqrtf(n_step * ratio)) : n_step, 1);
  }
};

// One sequence's keys, from the first that any query sees, and how they are split.
struct Parts {
  Keys all;
  int n_step, size, count;

  PCO_HOST_DEVICE Parts(const Attention& work, const Splits& splits, int length)
      : all{work.seen_by(0, length).first, length} {
    n_step = static_cast<uint32_t>(length - all.first + Splits::kStep - 1) / Splits::kStep;
    const uint32_t in_part = splits.steps_in_part(n_step);
    size = in_part * Splits::kStep, count = max<int>((n_step + in_part - 1) / in_part, 1);
  }

  // A part past the last is empty.
  PCO_HOST_DEVICE Keys keys(int first_part, int end_part) const {
    return {all.first + min(first_part, count) * size,
            min(all.first + min(end_part, count) * size, all.end)};
  }
};

inline Splits Splits::plan(const Attention& work, float ratio, Arena& arena) {
  if (!applies_to(work)) return {ratio, 1};
  Splits splits{ratio, /*most=*/2};  // For now, any number that lets `Parts` split.
  // The count falls a little each time that the parts grow, so a shorter sequence may have more.
  const Parts longest(work, splits, work.lengths.capacity);
  int shorter = longest.n_step;
  while (shorter > 0 && splits.steps_in_part(shorter) * kStep == longest.size) --shorter;
  splits.most = max<int>(longest.count, ceil_div(shorter, splits.steps_in_part(shorter)));
  if (splits.most == 1) return splits;
  const int64_t n_part = int64_t{work.n_batch} * work.n_kv_head * work.n_row() * splits.most;
  splits.softmaxes = arena.take<Softmax>(n_part);
  splits.sums = arena.take<float>(n_part * work.v.size);
  return splits;
}

// A tile of rows, and one part of their keys.
struct Task {
  int batch, kv_head, first_row, n_row;
  int length, part, n_part;  // A task with `part >= n_part` has nothing to do.
  Keys keys;

  PCO_HOST_DEVICE static int tiles_in_sequence(const Attention& work, int tile_rows) {
    return (work.n_row() + tile_rows - 1) / tile_rows * work.n_kv_head;
  }

  static int64_t count(const Attention& work, const Splits& splits, int tile_rows) {
    return int64_t{tiles_in_sequence(work, tile_rows)} * work.n_batch * splits.most;
  }

  // A head's last rows see the most keys, so their tile comes first.
  PCO_HOST_DEVICE static Task of_tile(const Attention& work, int tile_rows, int batch,
                                      uint32_t tile) {
    const uint32_t in_head = (work.n_row() + tile_rows - 1) / tile_rows;
    const int first_row = (in_head - 1 - tile % in_head) * tile_rows;
    return {batch, int(tile / in_head), first_row, min(tile_rows, work.n_row() - first_row)};
  }

  // The parts that may be idle come last.
  PCO_HOST_DEVICE static Task at(const Attention& work, const Splits& splits, int tile_rows,
                                 uint32_t index) {
    const uint32_t n_tile = tiles_in_sequence(work, tile_rows), sequence = index / n_tile;
    Task task = of_tile(work, tile_rows, sequence % work.n_batch, index % n_tile);
    task.length = work.lengths[task.batch];
    const Parts parts(work, splits, task.length);
    task.part = sequence / work.n_batch, task.n_part = parts.count;
    const Keys keys = parts.keys(task.part, task.part + 1);
    task.keys = {max(keys.first, task.seen_by(work, 0).first),
                 min(keys.end, task.seen_by(work, task.n_row - 1).end)};
    return task;
  }

  // A row past the tile's end stands for its last.
  PCO_HOST_DEVICE int token(const Attention& work, int row) const {
    return work.by_group.divide_small(first_row + min(row, n_row - 1));
  }
  PCO_HOST_DEVICE int head(const Attention& work, int row) const {
    const int in_group = first_row + min(row, n_row - 1) - token(work, row) * work.group;
    return kv_head * work.group + in_group;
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
