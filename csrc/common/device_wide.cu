#include "common/device_wide.h"

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "common/gpu.cuh"

namespace pco::gpu {
namespace {

// With null scratch, these two only set `bytes`.
void scan(Gpu device, int64_t* in_place, int64_t n, void* scratch, size_t& bytes) {
  check(cub::DeviceScan::ExclusiveSum(scratch, bytes, in_place, in_place, n, stream(device)));
}

void sort(Gpu device, PairSort& work) {
  cub::DoubleBuffer<uint32_t> keys(work.keys[0], work.keys[1]);
  cub::DoubleBuffer<int64_t> values(work.values[0], work.values[1]);
  check(cub::DeviceRadixSort::SortPairs(work.scratch, work.bytes, keys, values, work.n, 0,
                                        work.key_bits, stream(device)));
  work.keys[0] = keys.Current(), work.keys[1] = keys.Alternate();
  work.values[0] = values.Current(), work.values[1] = values.Alternate();
}

}  // namespace

size_t exclusive_sum_bytes(int64_t n) {
  size_t bytes = 0;
  scan(Gpu{}, nullptr, n, nullptr, bytes);
  return bytes;
}

void exclusive_sum(Gpu device, int64_t* in_place, int64_t n, void* scratch, size_t bytes) {
  scan(device, in_place, n, scratch, bytes);
}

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
