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

void sort(Gpu device, SortBuffers& buffers, int64_t n, int key_bits, void* scratch, size_t& bytes) {
  cub::DoubleBuffer<uint32_t> keys(buffers.keys[0], buffers.keys[1]);
  cub::DoubleBuffer<int64_t> values(buffers.values[0], buffers.values[1]);
  check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, values, n, 0, key_bits,
                                        stream(device)));
  buffers = {{keys.Current(), keys.Alternate()}, {values.Current(), values.Alternate()}};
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

size_t sort_pairs_bytes(int64_t n, int key_bits) {
  size_t bytes = 0;
  SortBuffers none{};
  sort(Gpu{}, none, n, key_bits, nullptr, bytes);
  return bytes;
}

void sort_pairs(Gpu device, SortBuffers& buffers, int64_t n, int key_bits, void* scratch,
                size_t bytes) {
  sort(device, buffers, n, key_bits, scratch, bytes);
}

}  // namespace pco::gpu
