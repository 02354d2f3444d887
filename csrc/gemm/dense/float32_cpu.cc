// One expert's float32 product on the CPU, for the machines on which Paddle's BLAS is slow.
//
// A tile of sums stays in registers. Each step broadcasts some elements of the left matrix, and
// multiplies them by vectors of the right one, which is packed into panels as wide as a tile.
// Weights of 16 bits are widened as they are packed.
#include <cstring>

#include "cpu/threads.h"
#include "gemm/kernels.h"

namespace pco::gemm::dense {
namespace {

constexpr int kTileRows = 6;
// A thread takes a block of the result, and packs as much of K as then fits into its L2 cache.
constexpr int64_t kBlockRows = 64 * kTileRows, kBlockColumns = 512, kPacked = 32 << 10;
constexpr int kMaxPanel = 64, kMaxStep = 256;
// Up to here it is cheaper to transpose the rows and the result than the weights.
constexpr int kMaxSwappedRows = 64;

template <typename T>
struct Strided {
  T* first;
  int64_t row_step, column_step;

  T& operator()(int64_t row, int64_t column) const {
    return first[row * row_step + column * column_step];
  }
  Strided from(int64_t row, int64_t column) const {
    return {&(*this)(row, column), row_step, column_step};
  }
  Strided transposed() const { return {first, column_step, row_step}; }
};

// out [M, N] = left [M, K] times right [K, N].
template <typename B>
struct Block {
  Strided<const float> left;
  Strided<const B> right;
  Strided<float> out;
  int64_t m, n, k;
};

// The code below is inlined into a function for each instruction set, and so compiled for it.
#define PCO_INLINED __attribute__((always_inline)) inline

template <int kLanes>
struct Simd {
  typedef float Vector __attribute__((vector_size(4 * kLanes), may_alias));
};

// `right` is a panel. If `adds`, the result is added to `out`.
template <int kLanes, int kVectors>
PCO_INLINED void multiply_tile(const Block<float>& tile, bool adds) {
  using Vector = typename Simd<kLanes>::Vector;
  if constexpr (kVectors > 1) {
    if (tile.n <= (kVectors - 1) * kLanes) return multiply_tile<kLanes, kVectors - 1>(tile, adds);
  }
  const float* left[kTileRows];
  for (int i = 0; i < kTileRows; ++i) left[i] = &tile.left(min<int>(i, tile.m - 1), 0);
  Vector sums[kTileRows][kVectors] = {};
  for (int64_t i_k = 0; i_k < tile.k; ++i_k) {
    const Vector* right = reinterpret_cast<const Vector*>(tile.right.first) + i_k * kVectors;
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] += left[i][i_k * tile.left.column_step] * right[j];
    }
  }
  Vector results[kTileRows][kVectors];  // If `sums` had an address, it would leave the registers.
#pragma GCC unroll 32
  for (int i = 0; i < kTileRows * kVectors; ++i)
    results[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
  for (int i = 0; i < tile.m; ++i) {
    if (tile.n == kVectors * kLanes && tile.out.column_step == 1) {
      for (int j = 0; j < kVectors; ++j) {
        float* out = &tile.out(i, j * kLanes);
        Vector sum = {};
        if (adds) std::memcpy(&sum, out, sizeof(sum));
        sum += results[i][j];
        std::memcpy(out, &sum, sizeof(sum));
      }
    } else {
      for (int j = 0; j < tile.n; ++j)
        tile.out(i, j) = (adds ? tile.out(i, j) : 0) + results[i][j / kLanes][j % kLanes];
    }
  }
}

// Each panel's rows are padded with zeros to whole vectors. Both branches read in memory's order.
template <int kLanes, int kPanel, typename B>
PCO_INLINED void pack(Strided<const B> from, int64_t k, int64_t n, float* __restrict packed) {
  const int64_t n_whole = from.column_step == 1 ? n / kPanel * kPanel : 0;
  for (int64_t i_k = 0; i_k < k; ++i_k) {
    for (int64_t j = 0; j < n_whole; j += kPanel) {
      const B* row = &from(i_k, j);
#pragma omp simd
      for (int i = 0; i < kPanel; ++i)
        packed[j * k + i_k * kPanel + i] = static_cast<float>(row[i]);
    }
  }
  const int64_t padded = ceil_div(n, kLanes) * kLanes;
  for (int64_t j = n_whole; j < padded; ++j) {
    const int64_t first = j / kPanel * kPanel, pitch = min<int64_t>(kPanel, padded - first);
    float* to = packed + first * k + j - first;
    for (int64_t i_k = 0; i_k < k; ++i_k)
      to[i_k * pitch] = j < n ? static_cast<float>(from(i_k, j)) : 0;
  }
}

template <int kLanes, int kVectors, typename B>
PCO_INLINED void multiply_block(const Block<B>& block, int64_t step, float* packed) {
  constexpr int kPanel = kLanes * kVectors;
  for (int64_t start = 0; start < block.k; start += step) {
    Block<float> tile{};
    tile.k = min(step, block.k - start);
    pack<kLanes, kPanel>(block.right.from(start, 0), tile.k, block.n, packed);
    for (int64_t top = 0; top < block.m; top += kTileRows) {
      tile.m = min<int64_t>(kTileRows, block.m - top);
      tile.left = block.left.from(top, start);
      float gathered[kMaxStep][kTileRows];
      if (tile.left.column_step > 1) {  // Elements so far apart would push each other out of L1.
        for (int i_k = 0; i_k < tile.k; ++i_k) {
          for (int i = 0; i < tile.m; ++i) gathered[i_k][i] = tile.left(i, i_k);
        }
        tile.left = {gathered[0], 1, kTileRows};
      }
      for (int64_t column = 0; column < block.n; column += kPanel) {
        tile.n = min<int64_t>(kPanel, block.n - column);
        tile.right.first = packed + column * tile.k;
        tile.out = block.out.from(top, column);
        multiply_tile<kLanes, kVectors>(tile, start > 0);
      }
    }
  }
}

#ifdef __x86_64__
template <typename B>
__attribute__((target("avx512f"))) void with_avx512(const Block<B>& block, int64_t step,
                                                    float* to) {
  multiply_block<16, 4>(block, step, to);
}

template <typename B>
__attribute__((target("avx2,fma"))) void with_avx2(const Block<B>& block, int64_t step, float* to) {
  multiply_block<8, 2>(block, step, to);
}
#endif

// One of `n_share` equal shares of `size`, in whole units and up to `most`.
int64_t share_of(int64_t size, int64_t n_share, int64_t unit, int64_t most) {
  return min(ceil_div(size, n_share * unit) * unit, most);
}

// `n_weight` decides the number of threads.
template <typename B>
void multiply(const Block<B>& all, int64_t n_weight) {
#ifdef __x86_64__
  if (all.m == 0 || all.n == 0) return;
  const auto kernel = allowed_isa() == Isa::kAvx512 ? with_avx512<B> : with_avx2<B>;
  // Only `step` affects the result, so only the blocks may depend on the number of threads.
  const int64_t step =
      min<int64_t>(kPacked / share_of(all.n, 1, kMaxPanel, kBlockColumns), kMaxStep);
  const int threads = cpu::threads_for(n_weight * sizeof(float));
  const int64_t columns = share_of(all.n, threads, kMaxPanel, kBlockColumns);
  const int64_t n_across = ceil_div(all.n, columns);
  const int64_t rows = share_of(all.m, ceil_div(threads, n_across), kTileRows, kBlockRows);
  const int64_t n_block = ceil_div(all.m, rows) * n_across;
  const int64_t bytes = (rows + columns) * all.k * sizeof(float);
  cpu::parallel_for(n_block, bytes, [&](int64_t begin, int64_t end) {
    alignas(64) float packed[kPacked];
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i / n_across * rows, column = i % n_across * columns;
      kernel({all.left.from(row, 0), all.right.from(0, column), all.out.from(row, column),
              min(rows, all.m - row), min(columns, all.n - column), all.k},
             step, packed);
    }
  });
#endif
}

}  // namespace

// The BLAS is MKL, which runs at full speed only on Intel's CPUs, and needs a widened copy of
// 16-bit weights.
bool beats_blas(const Product& product, int64_t) {
#ifdef __x86_64__
  if (allowed_isa() == Isa::kBaseline || is_forced("blas")) return false;
  return is_forced("avx2") || !__builtin_cpu_is("intel") || product.b_type() != FloatType::kFloat32;
#else
  return false;
#endif
}

void multiply_float32(Cpu, const Product& product, const CpuTask& task) {
  const Form form = product.form;
  const int64_t n_row = task.rows.count, lda = product.lda, n = product.n;
  const int64_t first = task.rows.first + (form == Form::kTransposed ? task.part * product.m : 0);
  const Strided<const float> a{product.a_data<float>() + first * lda, lda, 1};
  const Strided<float> out{static_cast<float*>(task.sums), n, 1};
  visit_up_to_float32(product.b_type(), [&](auto element) {
    using B = decltype(element);
    const B* b = product.b[task.part].elements().of<B>(task.expert);
    Block<B> all{a, {b, n, 1}, out, n_row, n, lda};
    if (form == Form::kWeightGrad)
      all = {a.transposed(), all.right.from(first, 0), out, lda, n, n_row};
    if (form == Form::kTransposed) all.right = {b, 1, lda};
    if constexpr (std::is_same_v<B, float>) {
      if (form == Form::kTransposed && n_row <= kMaxSwappedRows)
        all = {all.right.transposed(), a.transposed(), out.transposed(), n, n_row, lda};
    }
    multiply(all, lda * n);
  });
}

}  // namespace pco::gemm::dense
