// limit_by_capacity is a scan down each expert's column of requests.
//
// prune_gate_by_capacity treats tiles of tokens as workers. Pass 1 counts each tile's tokens by
// expert, the same scan grants the counts, and pass 2 keeps the tokens whose rank in their tile is
// below its grant. At these sizes three launches cost more than the memory traffic.
// Scratch: 4 bytes for each tile and expert, at most 4 bytes a token.
//
// More experts than fit in shared memory take a stable sort instead. Scratch: 24 bytes a token.
#include "capacity/kernels.h"
#include "common/column_scan.cuh"
#include "common/device_wide.h"
#include "common/tile_rank.cuh"

namespace pco::capacity {
namespace {

using gpu::KeyTile;
constexpr int kThreads = 256;

template <typename T>
struct LoadRequest {
  const T* requests;
  int64_t n_expert;

  __device__ uint64_t operator()(int64_t worker, int64_t expert) const {
    return greater<T>(requests[worker * n_expert + expert], 0);
  }
};

template <typename T>
struct StoreGrant {
  T* granted;
  int64_t n_expert;
  Integers capacity;

  __device__ void operator()(int64_t worker, int64_t expert, int64_t before, int64_t asked) const {
    const int64_t left = greater<int64_t>(capacity[expert], 0) - before;
    granted[worker * n_expert + expert] = clamp<int64_t>(left, 0, asked);
  }
};

template <typename T>
void grant(Gpu device, const gpu::ColumnScan& scan, const T* requests, Integers capacity,
           void* granted) {
  gpu::scan_columns(device, scan, LoadRequest<T>{requests, scan.n_column},
                    StoreGrant<T>{static_cast<T*>(granted), scan.n_column, capacity});
}

__device__ inline void report_if_bad(const Prune& work, int64_t id, int64_t token) {
  if (work.bad_from_end && is_bad_id(id, work.n_expert)) {
    atomicMax(reinterpret_cast<unsigned long long*>(work.bad_from_end), work.n_token - token);
  }
}

template <typename T>
__device__ inline void load_keys(const Prune& work, const T* ids, bool report,
                                 int (&keys)[KeyTile::kItems]) {
  T loaded[KeyTile::kItems];
#pragma unroll
  for (int item = 0; item < KeyTile::kItems; ++item) {
    const int64_t token = KeyTile::position(item);
    loaded[item] = token < work.n_token ? ids[token] : -1;
  }
#pragma unroll
  for (int item = 0; item < KeyTile::kItems; ++item) {
    keys[item] = is_expert(loaded[item], work.n_expert) ? loaded[item] : KeyTile::kNone;
    if (report) report_if_bad(work, loaded[item], KeyTile::position(item));
  }
}

template <typename T>
__global__ void __launch_bounds__(KeyTile::kThreads)
    count_kernel(Prune work, const T* ids, int* counts) {
  gpu::begin_kernel();
  extern __shared__ int shared[];
  int keys[KeyTile::kItems];
  load_keys(work, ids, false, keys);
  KeyTile::count(keys, work.n_expert, shared, counts + blockIdx.x * work.n_expert);
}

// `grants` has a row for each tile.
template <typename T>
__global__ void __launch_bounds__(KeyTile::kThreads)
    keep_kernel(Prune work, const T* ids, Integers grants) {
  gpu::begin_kernel();
  extern __shared__ int shared[];
  int keys[KeyTile::kItems], ranks[KeyTile::kItems];
  int64_t allowed[KeyTile::kItems];
  load_keys(work, ids, true, keys);
#pragma unroll
  for (int item = 0; item < KeyTile::kItems; ++item) {
    const int key = keys[item];
    allowed[item] = key == KeyTile::kNone ? 0 : grants[blockIdx.x * work.n_expert + key];
  }
  KeyTile::rank(keys, work.n_expert, reinterpret_cast<uint16_t*>(shared), ranks);
#pragma unroll
  for (int item = 0; item < KeyTile::kItems; ++item) {
    const int64_t token = KeyTile::position(item);
    if (token < work.n_token) {
      static_cast<T*>(work.kept)[token] = ranks[item] < allowed[item] ? keys[item] : -1;
    }
  }
}

struct ByTiles {
  int64_t n_tile;
  int* counts;
  gpu::ColumnScan scan;

  ByTiles(const Prune& work, Arena& arena)
      : n_tile(ceil_div(work.n_token, KeyTile::kSize)),
        counts(arena.take<int>(n_tile * work.n_expert)),
        scan(n_tile, work.n_expert, arena) {}

  template <typename T>
  void run(Gpu device, const Prune& work, const T* ids) {
    Integers grants = work.budgets;  // A single tile is granted all there is.
    if (n_tile > 1 && work.n_expert > 0) {
      gpu::launch(device, {n_tile, KeyTile::kThreads, KeyTile::count_bytes(work.n_expert)},
                  count_kernel<T>, work, ids, counts);
      grant(device, scan, counts, work.budgets, counts);
      grants = {counts, /*wide=*/false};
    }
    gpu::launch(device, {n_tile, KeyTile::kThreads, KeyTile::rank_bytes(work.n_expert)},
                keep_kernel<T>, work, ids, grants);
  }
};

template <typename T>
__global__ void sort_input_kernel(Prune work, const T* ids, uint32_t* keys, int64_t* tokens) {
  gpu::begin_kernel();
  const int64_t token = gpu::thread_in_grid();
  if (token >= work.n_token) return;
  const T id = ids[token];
  report_if_bad(work, id, token);
  keys[token] = is_expert(id, work.n_expert) ? id : work.n_expert;
  tokens[token] = token;
  static_cast<T*>(work.kept)[token] = -1;
}

// A token is over budget if the token `budget` places before it has the same expert.
template <typename T>
__global__ void keep_sorted_kernel(Prune work, const uint32_t* keys, const int64_t* tokens) {
  gpu::begin_kernel();
  const int64_t place = gpu::thread_in_grid();
  if (place >= work.n_token) return;
  const uint32_t key = keys[place];
  if (key == work.n_expert) return;
  const int64_t budget = greater<int64_t>(work.budgets[key], 0);
  if (budget > place || keys[place - budget] != key)
    static_cast<T*>(work.kept)[tokens[place]] = key;
}

struct BySort {
  int key_bits;
  gpu::SortBuffers buffers;
  size_t bytes;
  void* scratch;

  BySort(const Prune& work, Arena& arena)
      : key_bits(bit_width(work.n_expert)),
        buffers{{arena.take<uint32_t>(work.n_token), arena.take<uint32_t>(work.n_token)},
                {arena.take<int64_t>(work.n_token), arena.take<int64_t>(work.n_token)}},
        bytes(gpu::sort_pairs_bytes(work.n_token, key_bits)),
        scratch(arena.take<char>(bytes)) {}

  template <typename T>
  void run(Gpu device, const Prune& work, const T* ids) {
    const gpu::Grid grid{ceil_div(work.n_token, kThreads), kThreads};
    gpu::launch(device, grid, sort_input_kernel<T>, work, ids, buffers.keys[0], buffers.values[0]);
    gpu::sort_pairs(device, buffers, work.n_token, key_bits, scratch, bytes);
    gpu::launch(device, grid, keep_sorted_kernel<T>, work, buffers.keys[0], buffers.values[0]);
  }
};

template <typename Function>
void visit_method(const Prune& work, Arena& arena, Function function) {
  if (work.n_expert <= KeyTile::kMostKeys) return function(ByTiles(work, arena));
  function(BySort(work, arena));
}

}  // namespace

int64_t scratch_bytes(Gpu, const Limit& work) {
  Arena arena;
  const gpu::ColumnScan scan(work.n_worker, work.n_expert, arena);
  return arena.used();
}

void limit(Gpu device, const Limit& work, void* scratch) {
  Arena arena(scratch);
  const gpu::ColumnScan scan(work.n_worker, work.n_expert, arena);
  work.requests.visit(
      [&](auto* requests) { grant(device, scan, requests, work.capacity, work.granted); });
}

int64_t scratch_bytes(Gpu, const Prune& work) {
  Arena arena;
  visit_method(work, arena, [](auto) {});
  return arena.used();
}

void prune(Gpu device, const Prune& work, void* scratch) {
  Arena arena(scratch);
  visit_method(work, arena, [&](auto method) {
    work.ids.visit([&](auto* ids) { method.run(device, work, ids); });
  });
}

}  // namespace pco::capacity
