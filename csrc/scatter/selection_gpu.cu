// Pass 1 packs the mask to one bit a cell and counts each tile. cub's exclusive scan of the counts
// then gives each tile its first index in `value`, so that pass 2 reads `value` in whole cache
// lines. Scratch: 1 bit an element and 8 bytes a tile of 1024, or 3 bits a row, and a little for
// the scan.
#include "gpu/device_algorithms.cuh"
#include "gpu/vector_access.cuh"
#include "gpu/warp.cuh"
#include "scatter/scatter.h"

namespace pco::scatter {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / gpu::kWarp;
// A warp packs two tiles, to keep 64 bytes a thread in flight.
constexpr int kWarpTiles = 2;

// One bit for each byte that is not zero.
__device__ inline uint32_t pack_bytes(const gpu::Vector<uint8_t>& bytes) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t word = bytes.words[i];
    const uint32_t top_bits = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
    // The product moves bits 7, 15, 23 and 31 to the top four, with no carries.
    bits |= top_bits * 0x00204081 >> 28 << 4 * i;
  }
  return bits;
}

// Also zeroes the entry after the last tile's, where the scan leaves the total.
__device__ inline void store_count(const Selection& selection, int64_t tile, int count) {
  selection.offsets[tile] = count;
  if (tile == selection.n_tile - 1) selection.offsets[tile + 1] = 0;
}

__global__ void __launch_bounds__(kThreads) pack_elements_kernel(Selection selection) {
  gpu::wait_for_previous_kernel();
  constexpr int kLaneCells = gpu::kVectorBytes, kWarpCells = kLaneCells * gpu::kWarp;
  constexpr int kTileLoads = Selection::kElementTileCells / kWarpCells;
  const int64_t first_tile = gpu::warp_in_grid() * kWarpTiles;
  const int64_t first = first_tile * Selection::kElementTileCells + gpu::lane() * kLaneCells;
  gpu::Vector<uint8_t> bytes[kWarpTiles * kTileLoads];
  gpu::load<false>(bytes, selection.mask, selection.n_cell,
                   [&](int i) { return first + i * kWarpCells; });
  uint16_t* half_words = reinterpret_cast<uint16_t*>(selection.words) + first / kLaneCells;
#pragma unroll
  for (int t = 0; t < kWarpTiles; ++t) {
    if (first_tile + t >= selection.n_tile) break;
    int count = 0;
#pragma unroll
    for (int i = t * kTileLoads; i < (t + 1) * kTileLoads; ++i) {
      const uint32_t bits = pack_bytes(bytes[i]);
      half_words[i * gpu::kWarp] = bits;
      count += popcount(bits);
    }
    count = gpu::warp_sum(count);
    if (gpu::lane() == 0) store_count(selection, first_tile + t, count);
  }
}

__global__ void __launch_bounds__(kThreads) pack_rows_kernel(Selection selection) {
  gpu::wait_for_previous_kernel();
  const int64_t row = gpu::thread_in_grid(), tile = gpu::warp_in_grid();
  const auto* mask = static_cast<const uint8_t*>(selection.mask.data);
  const uint32_t word = gpu::ballot(row < selection.n_cell && mask[selection.mask.map(row)] != 0);
  if (gpu::lane() == 0 && tile < selection.n_tile) {
    selection.words[tile] = word;
    store_count(selection, tile, popcount(word));
  }
}

}  // namespace

Selection plan(Gpu, const Problem& problem, Arena& arena) {
  const int64_t row = row_length(problem.mask);
  const bool by_rows =
      problem.vector_aligned && row * problem.element_bytes % gpu::kVectorBytes == 0;
  Selection selection(problem.mask, problem.size, by_rows ? row : 1, arena);
  selection.scan_bytes = gpu::exclusive_sum_scratch_bytes(selection.n_tile + 1);
  selection.scan_scratch = arena.take<char>(selection.scan_bytes);
  return selection;
}

void select(Gpu device, const Selection& selection) {
  if (selection.by_rows()) {
    gpu::launch(device, {ceil_div(selection.n_tile, kWarps), kThreads}, pack_rows_kernel,
                selection);
  } else {
    gpu::launch(device, {ceil_div(selection.n_tile, kWarps * kWarpTiles), kThreads},
                pack_elements_kernel, selection);
  }
  gpu::exclusive_sum(device, selection.offsets, selection.n_tile + 1, selection.scan_scratch,
                     selection.scan_bytes);
}

}  // namespace pco::scatter
