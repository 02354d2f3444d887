// A grouped product: the rows of a matrix come in groups, one for each expert, and each group meets
// its own expert's weights. An epilogue then finishes the result before it is written.
//
// On Ampere and later, `multiply` does all that in one launch. Elsewhere binding/products.h calls
// Paddle's BLAS for each expert, and then `finish`. All matrices are row-major and contiguous.
#pragma once

#include "gemm/epilogue/activation.h"

namespace pco::gemm {

// The most rows and columns. Kernels count them in 32 bits, and round them up to whole tiles.
constexpr int64_t kMaxSize = int64_t{1} << 30;

// An array for each expert: slices of one tensor, or the tensors of a list.
struct Matrices {
  char* base = nullptr;
  int64_t step = 0;                // In bytes. With 0, all experts share one array.
  const int64_t* index = nullptr;  // For a list: the steps from `base` to each expert's array.
  int64_t max_index = 0;

  PCO_HOST_DEVICE int64_t index_of(int expert) const { return index ? index[expert] : expert; }

  // Whether Hopper's copy engine can address them.
  bool fit_tensor_map() const { return max_index < INT32_MAX && step < int64_t{1} << 40; }

  template <typename T>
  PCO_HOST_DEVICE T* of(int expert) const {
    return reinterpret_cast<T*>(base + step * index_of(expert));
  }
};

struct Rows {
  int first, count;
};

constexpr int64_t kNoCapacity = -1;

// Which rows belong to which expert. With a capacity, each has that many, of which it uses the
// first. Without one, each expert's rows follow the previous one's.
struct Groups {
  Integers counts;
  int n_expert;
  int64_t n_row;
  int64_t capacity;

  // A wrong count is cut to fit. `earlier` is the sum of this over the earlier experts.
  PCO_HOST_DEVICE int64_t cut(int64_t count) const {
    return clamp<int64_t>(count, 0, capacity == kNoCapacity ? n_row : capacity);
  }

  PCO_HOST_DEVICE Rows rows(int expert, int64_t count, int64_t earlier) const {
    const int64_t first = capacity == kNoCapacity ? min(earlier, n_row) : expert * capacity;
    return {static_cast<int>(first), static_cast<int>(min(cut(count), n_row - first))};
  }

  // Without a capacity: the rows that follow the last expert's.
  PCO_HOST_DEVICE Rows rest(int64_t n_used) const {
    const int end = min(n_used, n_row);
    return {end, static_cast<int>(n_row - end)};
  }
};

enum class Form {
  kPlain,       // a [rows, depth] times b [depth, width].
  kTransposed,  // a [rows, depth] times the transpose of b [width, depth].
  kWeightGrad,  // The transpose of a [rows, depth] times b [rows, width], for each expert.
};

// `out` is [rows, width], or for kWeightGrad each expert's [height, width].
//
// Without `gated`, the result goes there, plus any bias. With it, a kPlain result is the gate and
// up projections, twice as wide, and `out` gets their activation. A kTransposed result is the
// activation's gradient, before the routing weight. `out` then gets the weighted activation.
struct Epilogue {
  Matrices out;
  int width;
  int64_t n_row;
  Matrices bias[2];  // The second is for Order::kSeparate.

  bool gated = false;
  Activation activation;
  Order order;
  // Before the activation: [rows, 2 * width], or [2, rows, width] for Order::kSeparate. The forward
  // pass writes them unless this is null.
  void* projections = nullptr;
  void* projections_grad;
  const void* row_weights;  // [rows] of Accumulator<T>. Where one is 0, so are the gradients.
  // [rows, n_dot] of Accumulator<T>. A row's sum is its routing weight's gradient.
  void* dots;
  int n_dot;

  // Of the projections: the row length, and where a row's up starts, from where its gate starts.
  int pitch;
  int64_t up_offset;

  void make_gated(Activation kind, Order layout) {
    gated = true, activation = kind, order = layout;
    pitch = order == Order::kSeparate ? width : 2 * width;
    up_offset = order == Order::kSeparate ? n_row * width : order == Order::kHalves ? width : 1;
  }
};

struct Product {
  FloatType type;
  Form form;
  int depth;
  int height;  // For kWeightGrad: the first columns of `a`, which are the rows of the result.
  const void* a;
  Matrices b[2];
  // With two parts, kPlain takes the gate from b[0] and up from b[1]. For kTransposed, `a` is
  // [2, rows, depth], and the parts' products are summed.
  int n_part = 1;
  // For kPlain, if not null: row r is row `sources[r] / k` of `a`. If there is no such row,
  // the result's row r may hold anything.
  const int64_t* sources = nullptr;
  int k;
  int64_t n_token;
  Epilogue epilogue;
  // Whether another product has been launched since the plan and `b` were written. Then both may be
  // read while that one still runs.
  bool follows_product = false;

  PCO_HOST_DEVICE bool activates() const { return form == Form::kPlain && epilogue.gated; }

  // The columns of each part of the result.
  PCO_HOST_DEVICE int width() const { return activates() ? epilogue.pitch : epilogue.width; }

  PCO_HOST_DEVICE int token_of(int row) const {
    const uint64_t source = sources[row];
    return source < static_cast<uint64_t>(n_token * k) ? static_cast<int>(source) / k : -1;
  }
};

// Runs the epilogue on some rows of an expert's result, which has one part or two. Its elements
// are Accumulator<T> on the CPU, and T on the GPU.
struct Finish {
  Product product;
  int expert;
  Rows rows;
  const void* results[2];
};

void finish(Cpu, const Finish&);
void finish(Gpu, const Finish&);

// In place of BLAS, for Form::kPlain and up to this many rows. It writes one part of a `Finish`.
constexpr int kMaxFewCpuRows = 8;
void multiply_few_rows(Cpu, const Product&, int expert, Rows, int part, void* result);

// Also in place of BLAS, where `multiplies_floats`. The sizes are those in the comments on `Form`,
// and the size that is summed over must not be 0.
bool multiplies_floats(Cpu);
void multiply_floats(Cpu, Form, const float* a, const float* b, int64_t n_row, int64_t depth,
                     int64_t width, float* result);

// For `Epilogue::n_dot`.
inline int dots_for(Cpu, FloatType, int width) { return width > 0; }
int dots_for(Gpu, FloatType, int width);

// Whether `multiply` serves this type on the current GPU.
bool has_tensor_cores(Gpu, FloatType);

// Some of an expert's rows, which one block multiplies.
struct alignas(16) RowTile {
  int expert;
  Rows rows;
};

// Where each expert's rows lie, and the tiles that they are cut into. The arrays are on the device.
struct Plan {
  static constexpr int kRows = 128, kFewRows = 16;
  // Up to this many rows an expert, on average, reading the weights is all that counts.
  static constexpr int kMaxMeanFewRows = 8;

  Plan() = default;

  // The `tile_rows` for `multiply`. Tiles of kFewRows serve only Form::kPlain.
  static int rows_for(const Groups& groups, bool only_plain) {
    return only_plain && groups.n_row <= int64_t{kMaxMeanFewRows} * groups.n_expert ? kFewRows
                                                                                    : kRows;
  }

  Plan(const Groups& groups, int tile_rows, Arena& arena)
      : n_expert(groups.n_expert),
        tile_rows(tile_rows),
        max_tiles(ceil_div(min(groups.n_row, groups.n_row / tile_rows + n_expert), 2) * 2),
        n_tile(arena.take<int>(1)),
        tiles(arena.take<RowTile>(max_tiles)),
        rows(arena.take<Rows>(n_expert + 1)) {}

  int n_expert;
  int tile_rows;
  int64_t max_tiles;
  int* n_tile;  // Even. The last tile may have no rows.
  RowTile* tiles;
  Rows* rows;  // Each expert's, and then those that follow the last expert's.
};

// Reports the first expert whose count does not fit. The CPU makes no tiles.
void plan(Cpu, const Groups&, const Plan&, FirstInvalid);
void plan(Gpu, const Groups&, const Plan&, FirstInvalid);

void multiply(Gpu, const Product&, const Plan&);

// Zeroes the rows that follow the last expert's.
void zero_rest(Cpu, const Plan&, void* matrix, int64_t n_row, int64_t row_bytes);
void zero_rest(Gpu, const Plan&, void* matrix, int64_t n_row, int64_t row_bytes);

}  // namespace pco::gemm
