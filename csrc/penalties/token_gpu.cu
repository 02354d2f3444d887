// A block finds a row's distinct tokens in shared memory, and then updates the logit of each once.
// The result does not depend on which thread does so. There is no scratch.
//
// A short history goes through a hash table, and the limit is the memory's rate of scattered
// accesses. For a long one, a block has an entry for each id in a slice of the vocabulary. It reads
// the whole history, and then sweeps those vectors of its slice that hold a token.
#include "gpu/for_each.cuh"
#include "gpu/vector.cuh"
#include "penalties/token.h"

namespace pco::penalties {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kShortTokens = 2;  // For each thread, in a short history.
constexpr int kMaxShortHistory = kShortTokens * kMaxThreads;
constexpr int kLongThreads = 512;
constexpr int kTokensInFlight = 8;
constexpr int kVectorsInFlight = 4;
// A small batch gets more slices than its tables need, to keep more of the GPU busy.
constexpr int kBlocksToFillGpu = 128, kMaxSpareSlices = 16;

// The logits' loads are in flight while the table is built. The thread that inserts a token updates
// its logit.
template <typename T, typename Id>
__global__ void __launch_bounds__(kMaxThreads)
    penalize_short_kernel(TokenPenalties work, const Id* all_ids, int hash_bits) {
  gpu::wait_for_previous_kernel();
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
  const TokenPenalties::Row row = work.row(blockIdx.x);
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

// For each id of a slice, a bit for the prompt and a count of `kCountBits` for the tokens after it.
// A count of one bit saturates. A wider one must be able to hold the history's length.
template <int kCountBits>
struct Table {
  static constexpr int kWordCounts = 32 / kCountBits;
  static constexpr uint32_t kFullCount = ~0u >> (32 - kCountBits);
  uint32_t *in_prompt, *counts;

  // `slice_size` is a multiple of 128, which keeps the counts aligned as vectors.
  PCO_HOST_DEVICE static int words(int slice_size) { return slice_size / 32 * (1 + kCountBits); }

  __device__ void insert(uint32_t place, bool is_prompt) const {
    if (is_prompt || kCountBits == 1) {
      atomicOr((is_prompt ? in_prompt : counts) + place / 32, 1u << place % 32);
    } else {
      atomicAdd(counts + place / kWordCounts, 1u << place % kWordCounts * kCountBits);
    }
  }

  // Gets the counts of kWidth entries from `first`, a multiple of kWidth. Returns a bit for each
  // entry that was inserted.
  template <int kWidth>
  __device__ uint32_t read(uint32_t first, uint32_t (&own)[kWidth]) const {
    constexpr int kWords = max(kWidth / kWordCounts, 1);
    struct alignas(min(4 * kWords, 16)) Words {
      uint32_t at[kWords];
    };
    const Words words = *reinterpret_cast<const Words*>(counts + first / kWordCounts);
    const int skipped = kCountBits == 1 ? first % 32 : 0;
    uint32_t present = in_prompt[first / 32] >> first % 32 & low_bits(kWidth);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      own[i] = words.at[i / kWordCounts] >> skipped >> i % kWordCounts * kCountBits & kFullCount;
      present |= (own[i] != 0) << i;
    }
    return present;
  }
};

// Inserts those tokens of the history whose ids are in the slice, which starts at `first_id`.
template <typename Id, int kCountBits>
__device__ inline void insert_history(const TokenPenalties& work, const Id* ids,
                                      int64_t prompt_length, int64_t first_id, int slice_size,
                                      const Table<kCountBits>& table) {
  const int64_t begin = max<int64_t>(first_id, 0);
  const uint32_t n_id = max<int64_t>(min(first_id + slice_size, work.vocabulary) - begin, 0);
  const uint32_t length = work.length, n_prompt = clamp<int64_t>(prompt_length, 0, length);
  for (uint32_t first = threadIdx.x; first < length; first += kTokensInFlight * kLongThreads) {
    Id own[kTokensInFlight];
#pragma unroll
    for (int j = 0; j < kTokensInFlight; ++j) {
      own[j] = first + j * kLongThreads < length ? ids[first + j * kLongThreads] : -1;
    }
#pragma unroll
    for (int j = 0; j < kTokensInFlight; ++j) {
      if (static_cast<uint64_t>(own[j]) - begin >= n_id) continue;
      table.insert(own[j] - first_id, first + j * kLongThreads < n_prompt);
    }
  }
}

template <typename T, int kCountBits>
__global__ void PCO_LAUNCH_BOUNDS(kLongThreads, 2)
    penalize_long_kernel(TokenPenalties work, int n_slice, int slice_size) {
  gpu::wait_for_previous_kernel();
  constexpr int kWidth = gpu::Vector<T>::kSize;
  extern __shared__ uint4 table_memory[];
  uint32_t* words = reinterpret_cast<uint32_t*>(table_memory);
  const Table<kCountBits> table{words, words + slice_size / 32};
  const int64_t r = blockIdx.x / n_slice;
  const TokenPenalties::Row row = work.row(r);
  T* logits = static_cast<T*>(work.logits.data) + r * work.vocabulary;
  // Slices start at aligned vectors, so the first one may start before the row.
  const int64_t first_id =
      int64_t{blockIdx.x % n_slice} * slice_size - gpu::misalignment(logits) / int{sizeof(T)};

  for (int i = threadIdx.x; i < table.words(slice_size); i += kLongThreads) words[i] = 0;
  __syncthreads();
  const auto insert = [&](auto* ids) {
    insert_history(work, ids + r * work.length, row.prompt_length, first_id, slice_size, table);
  };
  work.ids.wide ? insert(static_cast<const int64_t*>(work.ids.data))
                : insert(static_cast<const int32_t*>(work.ids.data));
  __syncthreads();

  constexpr int kStride = kLongThreads * kWidth;
  for (int first = threadIdx.x * kWidth; first < slice_size; first += kVectorsInFlight * kStride) {
    gpu::Vector<T> vectors[kVectorsInFlight] = {};
    uint32_t present[kVectorsInFlight], counts[kWidth];
    const auto id = [&](int v) { return first_id + first + v * kStride; };
    const auto is_inside = [&](int v) { return id(v) >= 0 && id(v) + kWidth <= work.vocabulary; };
#pragma unroll
    for (int v = 0; v < kVectorsInFlight; ++v) {
      present[v] = first + v * kStride < slice_size ? table.read(first + v * kStride, counts) : 0;
      if (present[v] && is_inside(v)) vectors[v] = gpu::load_aligned(logits + id(v));
    }
#pragma unroll
    for (int v = 0; v < kVectorsInFlight; ++v) {
      if (present[v] == 0) continue;
      table.read(first + v * kStride, counts);
      const auto penalized = [&](T logit, int i) {
        return work.penalize(row, static_cast<float>(logit), counts[i]);
      };
      if (!is_inside(v)) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          T& logit = logits[id(v) + i];
          if (present[v] >> i & 1) logit = static_cast<T>(penalized(logit, i));
        }
        continue;
      }
      // Computing all and then choosing takes fewer instructions than a branch for each.
      float results[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) results[i] = penalized(vectors[v].get(i), i);
      const gpu::Vector<T> rounded = gpu::round_to<T>(results);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (present[v] >> i & 1) vectors[v].set(i, rounded.get(i));
      }
      gpu::store_aligned(logits + id(v), vectors[v]);
    }
  }
}

int threads_for(int64_t count) {
  return min<int64_t>(ceil_div(count, gpu::kWarp) * gpu::kWarp, kMaxThreads);
}

template <typename T, typename Id>
void launch_short(Gpu device, const TokenPenalties& work, const Id* ids) {
  const int hash_bits = bit_width(work.length - 1) + 1;  // At most half full.
  const gpu::Grid grid{work.n_row, threads_for(ceil_div(work.length, kShortTokens)),
                       8 << hash_bits};
  gpu::launch(device, grid, penalize_short_kernel<T, Id>, work, ids, hash_bits);
}

template <typename T, int kCountBits>
void launch_long(Gpu device, const TokenPenalties& work) {
  constexpr int kUnit = 128;
  const auto kernel = penalize_long_kernel<T, kCountBits>;
  const int unit_bytes = Table<kCountBits>::words(kUnit) * sizeof(uint32_t);
  const int64_t n_unit = ceil_div(work.vocabulary + gpu::Vector<T>::kSize, kUnit);
  const int64_t n_slice = max(ceil_div(n_unit, gpu::raise_shared_memory_limit(kernel) / unit_bytes),
                              min<int64_t>(kBlocksToFillGpu / work.n_row, kMaxSpareSlices));
  const int slice_units = ceil_div(n_unit, n_slice);
  gpu::launch(device, {work.n_row * n_slice, kLongThreads, slice_units * unit_bytes}, kernel, work,
              n_slice, slice_units * kUnit);
}

}  // namespace

void penalize_history(Gpu device, const TokenPenalties& work, void*) {
  const bool needs_counts = work.frequency.values.data || work.frequency.number != 0;
  visit_up_to_float32(work.logits.type, [&](auto element) {
    using T = decltype(element);
    if (work.length <= kMaxShortHistory) {
      return work.ids.visit([&](auto* ids) { launch_short<T>(device, work, ids); });
    }
    if (!needs_counts) return launch_long<T, 1>(device, work);
    work.length <= UINT16_MAX ? launch_long<T, 16>(device, work) : launch_long<T, 32>(device, work);
  });
}

}  // namespace pco::penalties

template void pco::for_each(Gpu, int64_t, const penalties::CheckTokenPenalties&);
