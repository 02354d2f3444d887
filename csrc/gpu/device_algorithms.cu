#include "gpu/device_algorithms.cuh"

#include <utility>

#include "gpu/launch.cuh"

#ifdef __HIPCC__
#include <rocprim/device/device_radix_sort.hpp>
#include <rocprim/device/device_scan.hpp>
#else
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#endif

namespace pco::gpu {
namespace {

// In both libraries, a call with null scratch does nothing but set the size that it needs.
void scan(Gpu device, int64_t* numbers, int n, void* scratch, size_t& bytes) {
#ifdef __HIPCC__
  check(rocprim::exclusive_scan(scratch, bytes, numbers, numbers, int64_t{0}, n,
                                rocprim::plus<int64_t>(), stream(device)));
#else
  check(cub::DeviceScan::ExclusiveSum(scratch, bytes, numbers, numbers, n, stream(device)));
#endif
}

void sort(Gpu device, PairSort& work) {
#ifdef __HIPCC__
  rocprim::double_buffer<uint32_t> keys(work.keys[0], work.keys[1]);
  rocprim::double_buffer<int64_t> values(work.values[0], work.values[1]);
  check(rocprim::radix_sort_pairs(work.scratch, work.scratch_bytes, keys, values, work.n, 0,
                                  work.key_bits, stream(device)));
  const bool swapped = keys.current() != work.keys[0];
#else
  cub::DoubleBuffer<uint32_t> keys(work.keys[0], work.keys[1]);
  cub::DoubleBuffer<int64_t> values(work.values[0], work.values[1]);
  check(cub::DeviceRadixSort::SortPairs(work.scratch, work.scratch_bytes, keys, values, work.n, 0,
                                        work.key_bits, stream(device)));
  const bool swapped = keys.Current() != work.keys[0];
#endif
  if (!swapped) return;
  std::swap(work.keys[0], work.keys[1]);
  std::swap(work.values[0], work.values[1]);
}

}  // namespace

size_t exclusive_sum_scratch_bytes(int n) {
  size_t bytes = 0;
  scan(Gpu{}, nullptr, n, nullptr, bytes);
  return bytes;
}

void exclusive_sum(Gpu device, int64_t* numbers, int n, void* scratch, size_t scratch_bytes) {
  scan(device, numbers, n, scratch, scratch_bytes);
}

PairSort::PairSort(int64_t n, int key_bits, Arena& arena)
    : n(n),
      key_bits(key_bits),
      keys{arena.take<uint32_t>(n), arena.take<uint32_t>(n)},
      values{arena.take<int64_t>(n), arena.take<int64_t>(n)} {
  sort(Gpu{}, *this);
  scratch = arena.take<char>(scratch_bytes);
}

void PairSort::run(Gpu device) {
  if (n > 0) sort(device, *this);
}

}  // namespace pco::gpu
