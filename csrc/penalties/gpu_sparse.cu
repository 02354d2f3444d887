// A block finds a row's distinct tokens in shared memory, and one thread updates the logit of each.
// Which thread that is changes no bit. There is no scratch. The limit is the memory's rate of
// scattered accesses: each token reads and writes one 32-byte sector.
//
// A short history goes through a hash table. A long one has an entry for each id in a slice of the
// vocabulary, and a block for each slice, which all read the whole history twice.
#include "common/for_each.cuh"
#include "penalties/kernels.h"

namespace pco::penalties {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kTokensInFlight = 4;
constexpr int kTableWords = gpu::kSharedBytes / sizeof(uint32_t);
constexpr int kShortTokens = 2;  // For each thread, in a short history.
constexpr int kLongestShort = kShortTokens * kMostThreads;

// The logits are on their way while the table is built. The first thread to enter a token owns it.
template <typename T, typename Id>
__global__ void __launch_bounds__(kMostThreads)
    penalize_short_kernel(Sparse work, const Id* all_ids, int hash_bits) {
  gpu::begin_kernel();
  extern __shared__ uint32_t words[];
  uint32_t *keys = words, *counts = words + (1 << hash_bits);
  const Id* ids = all_ids + blockIdx.x * work.length;
  T* logits = static_cast<T*>(work.logits.data) + blockIdx.x * work.vocabulary;
  const auto place = [](int j) { return j * blockDim.x + threadIdx.x; };
  Id own[kShortTokens];
  T old[kShortTokens] = {};
#pragma unroll
  for (int j = 0; j < kShortTokens; ++j) own[j] = place(j) < work.length ? ids[place(j)] : -1;
  for (int i = threadIdx.x; i < 2 << hash_bits; i += blockDim.x) words[i] = 0;
#pragma unroll
  for (int j = 0; j < kShortTokens; ++j) {
    if (work.is_token(own[j])) old[j] = logits[own[j]];
  }
  const Sparse::Row row = work.row(blockIdx.x);
  __syncthreads();

  int owned_slots[kShortTokens];
#pragma unroll
  for (int j = 0; j < kShortTokens; ++j) {
    owned_slots[j] = -1;
    if (!work.is_token(own[j])) continue;
    const uint32_t key = own[j] + 1;
    uint32_t slot = first_slot(own[j], hash_bits), found;
    while ((found = atomicCAS(keys + slot, 0u, key)) != 0 && found != key)
      slot = (slot + 1) & low_bits(hash_bits);
    if (found == 0) {
      owned_slots[j] = slot;
    } else if (place(j) >= row.prompt_length) {
      atomicAdd(counts + slot, 1u);
    }
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kShortTokens; ++j) {
    if (owned_slots[j] < 0) continue;
    const uint32_t count = counts[owned_slots[j]] + (place(j) >= row.prompt_length);
    logits[own[j]] = static_cast<T>(work.penalize(row, static_cast<float>(old[j]), count));
  }
}

// An entry is twice the token's count after the prompt, plus 1 if it is in the prompt. Where no
// count is needed, kFlags keeps two bits of it: one for each.
enum class Table { kCounts, kFlags };

template <Table kTable>
struct Entries {
  static constexpr int kIdsPerWord = kTable == Table::kFlags ? 16 : 1;
  static constexpr int kSliceIds = kTableWords * kIdsPerWord;
  uint32_t* words;
  int64_t first_id;

  __device__ bool holds(int64_t id) const { return id >= first_id && id < first_id + kSliceIds; }

  __device__ uint32_t* word(int id) const {
    return words + static_cast<uint32_t>(id - first_id) / kIdsPerWord;
  }

  __device__ static int shift(uint32_t id) { return id % kIdsPerWord * 2; }

  __device__ void note(int id, bool in_prompt) const {
    if (in_prompt || kTable == Table::kFlags) {
      atomicOr(word(id), (in_prompt ? 1u : 2u) << shift(id));
    } else {
      atomicAdd(word(id), 2u);
    }
  }

  // The entry for the first to ask, and 0 for the others.
  __device__ uint32_t take(int id) const {
    const uint32_t mask = kTable == Table::kFlags ? 3u << shift(id) : ~0u;
    return (atomicAnd(word(id), ~mask) & mask) >> shift(id);
  }
};

template <typename T, typename Id, Table kTable>
__global__ void __launch_bounds__(kMostThreads)
    penalize_long_kernel(Sparse work, const Id* all_ids, int n_slice, int n_word) {
  gpu::begin_kernel();
  extern __shared__ uint32_t words[];
  const int64_t r = blockIdx.x / n_slice;
  const Entries<kTable> entries{words, int64_t{blockIdx.x % n_slice} * Entries<kTable>::kSliceIds};
  const Sparse::Row row = work.row(r);
  const Id* ids = all_ids + r * work.length;
  T* logits = static_cast<T*>(work.logits.data) + r * work.vocabulary;
  const int64_t stride = kTokensInFlight * blockDim.x;
  // This thread's next tokens, or -1 for each that is none or is another block's.
  const auto load = [&](int64_t first, int (&own)[kTokensInFlight]) {
    Id given[kTokensInFlight];
#pragma unroll
    for (int j = 0; j < kTokensInFlight; ++j)
      given[j] = first + j * blockDim.x < work.length ? ids[first + j * blockDim.x] : -1;
#pragma unroll
    for (int j = 0; j < kTokensInFlight; ++j)
      own[j] = work.is_token(given[j]) && entries.holds(given[j]) ? given[j] : -1;
  };

  for (int i = threadIdx.x; i < n_word; i += blockDim.x) words[i] = 0;
  __syncthreads();
  int own[kTokensInFlight];
  for (int64_t first = threadIdx.x; first < work.length; first += stride) {
    load(first, own);
#pragma unroll
    for (int j = 0; j < kTokensInFlight; ++j) {
      if (own[j] >= 0) entries.note(own[j], first + j * blockDim.x < row.prompt_length);
    }
  }
  __syncthreads();
  for (int64_t first = threadIdx.x; first < work.length; first += stride) {
    load(first, own);
    uint32_t taken[kTokensInFlight];
    T old[kTokensInFlight] = {};
#pragma unroll
    for (int j = 0; j < kTokensInFlight; ++j) {
      taken[j] = own[j] >= 0 ? entries.take(own[j]) : 0;
      if (taken[j]) old[j] = logits[own[j]];
    }
#pragma unroll
    for (int j = 0; j < kTokensInFlight; ++j) {
      if (taken[j])
        logits[own[j]] =
            static_cast<T>(work.penalize(row, static_cast<float>(old[j]), taken[j] / 2));
    }
  }
}

int threads_for(int64_t count) {
  return lesser<int64_t>(ceil_div(count, gpu::kWarp) * gpu::kWarp, kMostThreads);
}

template <typename T, typename Id>
void launch_short(Gpu device, const Sparse& work, const Id* ids) {
  const int hash_bits = bit_width(work.length - 1) + 1;  // At most half full.
  const gpu::Grid grid{work.n_row, threads_for(ceil_div(work.length, kShortTokens)),
                       8 << hash_bits};
  gpu::launch(device, grid, penalize_short_kernel<T, Id>, work, ids, hash_bits);
}

template <typename T, Table kTable, typename Id>
void launch_long(Gpu device, const Sparse& work, const Id* ids) {
  using E = Entries<kTable>;
  const int n_slice = ceil_div(work.vocabulary, E::kSliceIds);
  const int n_word = lesser<int64_t>(ceil_div(work.vocabulary, E::kIdsPerWord), kTableWords);
  gpu::launch(device, {work.n_row * n_slice, kMostThreads, n_word * 4},
              penalize_long_kernel<T, Id, kTable>, work, ids, n_slice, n_word);
}

}  // namespace

void penalize_history(Gpu device, const Sparse& work) {
  const bool needs_counts = work.frequency.values.data || work.frequency.number != 0;
  visit_up_to_float32(work.logits.type, [&](auto element) {
    using T = decltype(element);
    work.ids.visit([&](auto* ids) {
      if (work.length <= kLongestShort) return launch_short<T>(device, work, ids);
      if (needs_counts) return launch_long<T, Table::kCounts>(device, work, ids);
      launch_long<T, Table::kFlags>(device, work, ids);
    });
  });
}

}  // namespace pco::penalties

template void pco::for_each(Gpu, int64_t, const penalties::CheckSparse&);
