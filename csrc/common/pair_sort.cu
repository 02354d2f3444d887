// The platform's radix sort, which is slow to compile and so is compiled once, here.
#define PCO_WANTS_SORT
#include "common/pair_sort.h"

#include <utility>

#include "common/gpu.cuh"

namespace pco::gpu {
namespace {

// With null scratch, it only sets `bytes`.
void sort(Gpu device, PairSort& work) {
  DoubleBuffer<uint32_t> keys(work.keys[0], work.keys[1]);
  DoubleBuffer<int64_t> values(work.values[0], work.values[1]);
  check(
      sort_pairs(work.scratch, work.bytes, keys, values, work.n, 0, work.key_bits, stream(device)));
  if (current(keys) != work.keys[0]) std::swap(work.keys[0], work.keys[1]);
  if (current(values) != work.values[0]) std::swap(work.values[0], work.values[1]);
}

}  // namespace

PairSort::PairSort(int64_t n, int key_bits, Arena& arena)
    : n(n),
      key_bits(key_bits),
      keys{arena.take<uint32_t>(n), arena.take<uint32_t>(n)},
      values{arena.take<int64_t>(n), arena.take<int64_t>(n)} {
  sort(Gpu{}, *this);
  scratch = arena.take<char>(bytes);
}

void PairSort::run(Gpu device) {
  if (n > 0) sort(device, *this);
}

}  // namespace pco::gpu
