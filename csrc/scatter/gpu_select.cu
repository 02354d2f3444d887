// Pass 1 packs the mask to one bit a cell and counts each tile. An exclusive scan of the counts
// gives each tile its first index in `value`, so that pass 2 reads `value` in whole cache lines.
// Scratch: 1 bit an element and 10 bytes a tile of 1024, or 3.5 bits a row.
#include "common/vector_access.cuh"
#include "common/warp.cuh"
#include "scatter/kernels.h"

namespace pco::scatter {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / gpu::kWarp;
// A warp packs two tiles, to keep 64 bytes a thread in flight.
constexpr int kWarpTiles = 2;
// In shorter rows, too many vectors would lie in two.
constexpr int kLeastOddRowBytes = 128;
constexpr int kScanThreads = gpu::kWarp * gpu::kWarp;
// Bounds how often a count is read.
constexpr int kMostScanBlocks = 128;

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

template <bool kWhole>
__global__ void __launch_bounds__(kThreads) pack_elements_kernel(Selection selection) {
  gpu::begin_kernel();
  constexpr int kLaneCells = gpu::kVectorBytes, kWarpCells = kLaneCells * gpu::kWarp;
  constexpr int kTileLoads = Selection::kElementTileCells / kWarpCells;
  const int64_t first_tile = gpu::warp_in_grid() * kWarpTiles;
  const int64_t first = first_tile * Selection::kElementTileCells + gpu::lane() * kLaneCells;
  gpu::Vector<uint8_t> bytes[kWarpTiles * kTileLoads] = {};
  const auto cell = [&](int i) { return first + i * kWarpCells; };
  if constexpr (kWhole) {
    // The mask streams past the cache, where its bits stay for pass 2.
    const auto* mask = static_cast<const uint4*>(selection.mask.data);
#pragma unroll
    for (int i = 0; i < kWarpTiles * kTileLoads; ++i) {
      if (cell(i) >= selection.n_cell) continue;
      bytes[i] = bit_cast<gpu::Vector<uint8_t>>(gpu::load_streaming(mask + cell(i) / kLaneCells));
    }
  } else {
    gpu::load<false>(bytes, selection.mask, selection.n_cell, cell);
  }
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
    if (gpu::lane() == 0) selection.counts[first_tile + t] = count;
  }
}

__global__ void __launch_bounds__(kThreads) pack_rows_kernel(Selection selection) {
  gpu::begin_kernel();
  const int64_t row = gpu::thread_in_grid(), tile = gpu::warp_in_grid();
  const auto* mask = static_cast<const uint8_t*>(selection.mask.data);
  const uint32_t word = gpu::ballot(row < selection.n_cell && mask[selection.mask.map(row)] != 0);
  if (gpu::lane() == 0 && tile < selection.n_tile) {
    selection.words[tile] = word;
    selection.counts[tile] = popcount(word);
  }
}

// Each block scans a stretch of the counts, and adds up all the earlier ones by itself. They are
// few enough that this is faster than waiting for another block or launch.
__global__ void __launch_bounds__(kScanThreads) scan_kernel(Selection selection, int64_t stretch) {
  gpu::begin_kernel();
  constexpr int kWidth = gpu::Vector<uint16_t>::kSize;
  __shared__ int64_t earlier_by_warp[gpu::kWarp];
  __shared__ int own_by_warp[gpu::kWarp];
  const int64_t first = blockIdx.x * stretch, past = lesser(first + stretch, selection.n_tile + 1);
  const auto count_at = [&](int64_t tile) {
    return tile < selection.n_tile ? selection.counts[tile] : 0;
  };
  int count = count_at(first + threadIdx.x);
  int64_t earlier = 0;
#pragma unroll 8
  for (int64_t tile = threadIdx.x * kWidth; tile < first; tile += kScanThreads * kWidth) {
    const auto [words] = gpu::load_aligned(selection.counts + tile);
    const uint32_t pairs = words[0] + words[1] + words[2] + words[3];
    earlier += (pairs & 0xffff) + (pairs >> 16);
  }
  earlier = gpu::warp_sum(earlier);
  if (gpu::lane() == 0) earlier_by_warp[gpu::warp_in_block()] = earlier;
  __syncthreads();
  earlier = gpu::warp_sum(earlier_by_warp[gpu::lane()]);

  for (int64_t begin = first; begin < past; begin += kScanThreads) {
    const int64_t tile = begin + threadIdx.x;
    const int next_count = count_at(tile + kScanThreads), through = gpu::warp_inclusive_sum(count);
    if (gpu::lane() == gpu::kWarp - 1) own_by_warp[gpu::warp_in_block()] = through;
    __syncthreads();
    const int of_warp = own_by_warp[gpu::lane()];
    const int before_warp = gpu::warp_sum(gpu::lane() < gpu::warp_in_block() ? of_warp : 0);
    if (tile < past) selection.offsets[tile] = earlier + before_warp + through - count;
    earlier += gpu::warp_sum(of_warp);
    count = next_count;
    __syncthreads();
  }
}

}  // namespace

Selection plan(Gpu, const Problem& problem, Arena& arena) {
  const int64_t row = row_length(problem.mask), row_bytes = row * problem.element_bytes;
  const bool by_rows = row_bytes % gpu::kVectorBytes == 0 || row_bytes >= kLeastOddRowBytes;
  Selection selection(problem.mask, problem.size, by_rows ? row : 1, arena);
  selection.counts = arena.take<uint16_t>(selection.n_tile);
  return selection;
}

void select(Gpu device, const Selection& selection) {
  if (selection.by_rows()) {
    gpu::launch(device, {ceil_div(selection.n_tile, kWarps), kThreads}, pack_rows_kernel,
                selection);
  } else {
    const auto* mask = static_cast<const uint8_t*>(selection.mask.data);
    const bool whole = selection.mask.map.is_identity() && gpu::is_whole(mask, selection.n_cell);
    gpu::launch(device, {ceil_div(selection.n_tile, kWarps * kWarpTiles), kThreads},
                whole ? pack_elements_kernel<true> : pack_elements_kernel<false>, selection);
  }
  const int64_t n_offset = selection.n_tile + 1;
  const int64_t stretch = ceil_div(n_offset, kMostScanBlocks * kScanThreads) * kScanThreads;
  gpu::launch(device, {ceil_div(n_offset, stretch), kScanThreads}, scan_kernel, selection, stretch);
}

}  // namespace pco::scatter
