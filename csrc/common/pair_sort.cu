// A radix sort, lowest digit first. Each pass is a ranking by tiles. It takes fewer launches than
// cub's at our sizes, and a ROCm build runs the same code as a CUDA one.
#include "common/pair_sort.h"

#include <utility>

#include "common/key_rank_tiles.cuh"

namespace pco::gpu {
namespace {

constexpr int kMostDigitBits = bit_width(KeyTiles::kMostKeys - 1);

// Moves each pair to its place in the order of one digit.
struct Pass {
  static constexpr bool kTotals = true;
  PairSort sort;
  int shift, digit_bits;

  __device__ int64_t id(int64_t position) const {
    return sort.keys[0][position] >> shift & low_bits(digit_bits);
  }

  __device__ void total(int, int64_t) const {}

  __device__ void visit(int64_t position, Ranked ranked) const {
    const uint32_t key = sort.keys[0][position];
    const int64_t value = sort.values[0][position];
    sort.keys[1][ranked.start + ranked.rank] = key;
    sort.values[1][ranked.start + ranked.rank] = value;
  }
};

// The fewest digits, all of one width.
int digit_bits(int key_bits) { return ceil_div(key_bits, ceil_div(key_bits, kMostDigitBits)); }

Keys digits(const PairSort& sort) { return {sort.n, int64_t{1} << digit_bits(sort.key_bits)}; }

}  // namespace

PairSort::PairSort(int64_t n, int key_bits, Arena& arena)
    : n(n),
      key_bits(key_bits),
      keys{arena.take<uint32_t>(n), arena.take<uint32_t>(n)},
      values{arena.take<int64_t>(n), arena.take<int64_t>(n)},
      scratch(arena.take<char>(0)) {
  const KeyTiles reserved(digits(*this), arena);
}

void PairSort::run(Gpu device) {
  if (n == 0) return;
  Arena arena(scratch);
  const KeyTiles tiles(digits(*this), arena);
  for (int shift = 0; shift < key_bits; shift += digit_bits(key_bits)) {
    rank_keys(device, tiles, Pass{*this, shift, digit_bits(key_bits)});
    std::swap(keys[0], keys[1]);
    std::swap(values[0], values[1]);
  }
}

}  // namespace pco::gpu
