#include "common/cpu.h"

#include <algorithm>
#include <vector>

#include "common/for_each_cpu.h"
#include "penalties/kernels.h"

namespace pco::penalties {
namespace {

// A token costs about as much time as this many bytes of memory traffic.
constexpr int64_t kTokenBytes = 64;

template <typename T, typename P>
PCO_CPU_CLONES void scale_range(const Dense& work, int64_t begin, int64_t end) {
  const T* values = static_cast<const T*>(work.values);
  const T* logits = work.logits ? static_cast<const T*>(work.logits) : values;
  const P* penalties = static_cast<const P*>(work.penalties.data);
  T* out = static_cast<T*>(work.out);
  while (begin < end) {
    const IndexMap::Run run = work.penalties.map.run(begin);
    const int64_t past = std::min(end, begin + run.length);
    if (penalties && work.penalties.map.strides[0] != 0) {
      const P* own = penalties + run.offset;
#pragma omp simd
      for (int64_t i = begin; i < past; ++i) {
        out[i] = static_cast<T>(scale(static_cast<float>(values[i]), static_cast<float>(logits[i]),
                                      static_cast<float>(own[i - begin])));
      }
    } else {
      const float penalty = penalties ? static_cast<float>(penalties[run.offset]) : work.number;
#pragma omp simd
      for (int64_t i = begin; i < past; ++i) {
        out[i] = static_cast<T>(
            scale(static_cast<float>(values[i]), static_cast<float>(logits[i]), penalty));
      }
    }
    begin = past;
  }
}

// Looks for the position only once a loop that vectorizes has found that there is one.
template <typename P>
PCO_CPU_CLONES int64_t first_bad(const P* penalties, int64_t begin, int64_t end) {
  const auto is_good = [](P penalty) { return is_scaling_penalty(static_cast<float>(penalty)); };
  int any_bad = 0;
  for (int64_t i = begin; i < end; ++i) any_bad |= !is_good(penalties[i]);
  return any_bad ? std::find_if_not(penalties + begin, penalties + end, is_good) - penalties : -1;
}

struct Entry {
  int32_t id = -1;
  uint32_t count = 0;
};

constexpr int64_t kBatch = 256;

// Penalizes the tokens in some slots of a table, and empties those. The logits are gathered first,
// so that their loads overlap and the arithmetic vectorizes, with no branch on their signs.
void penalize_batch(const Sparse& work, int64_t r, Entry* table, const uint32_t* slots, int n) {
  const Sparse::Row row = work.row(r);
  float logits[kBatch];
  uint32_t counts[kBatch];
  for (int i = 0; i < n; ++i) {
    logits[i] = work.logits.get<float>(r * work.vocabulary + table[slots[i]].id);
    counts[i] = table[slots[i]].count;
  }
  for (int i = 0; i < n; ++i) logits[i] = work.penalize(row, logits[i], counts[i]);
  for (int i = 0; i < n; ++i) {
    work.logits.set(r * work.vocabulary + table[slots[i]].id, logits[i]);
    table[slots[i]] = {};
  }
}

// Counts a row's tokens in a hash table at most half full, and then goes through those in use.
void penalize_rows(const Sparse& work, int64_t first, int64_t past) {
  const int bits = bit_width(std::min(work.length, work.vocabulary)) + 1;
  std::vector<Entry> table(size_t{1} << bits);
  std::vector<uint32_t> used(table.size() / 2);
  for (int64_t r = first; r < past; ++r) {
    const Sparse::Row row = work.row(r);
    int64_t n_used = 0;
    for (int64_t i = 0; i < work.length; ++i) {
      const int64_t id = work.ids[r * work.length + i];
      if (!work.is_token(id)) continue;
      size_t slot = first_slot(id, bits);
      while (table[slot].id >= 0 && table[slot].id != id) slot = (slot + 1) & (table.size() - 1);
      used[n_used] = slot;
      n_used += table[slot].id < 0;
      table[slot].id = id;
      table[slot].count += i >= row.prompt_length;
    }
    for (int64_t done = 0; done < n_used; done += kBatch) {
      penalize_batch(work, r, table.data(), &used[done], std::min(kBatch, n_used - done));
    }
  }
}

}  // namespace

void scale_all(Cpu device, const Dense& work) {
  if (work.bad_from_end) {
    const FloatType type = work.float32_penalties ? FloatType::kFloat32 : work.type;
    check_all(device, {const_cast<void*>(work.penalties.data), type}, work.size, work.bad_from_end);
  }
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    cpu::parallel_for(work.size, 2 * sizeof(T), [&](int64_t begin, int64_t end) {
      work.float32_penalties ? scale_range<T, float>(work, begin, end)
                             : scale_range<T, T>(work, begin, end);
    });
  });
}

void check_all(Cpu, Floats penalties, int64_t size, int64_t* bad_from_end) {
  visit_up_to_float32(penalties.type, [&](auto element) {
    cpu::parallel_for(size, sizeof(element), [&](int64_t begin, int64_t end) {
      const int64_t bad =
          first_bad(static_cast<const decltype(element)*>(penalties.data), begin, end);
      if (bad >= 0) atomic_max(bad_from_end, size - bad);
    });
  });
}

void penalize_history(Cpu, const Sparse& work) {
  cpu::parallel_for(work.n_row, work.length * kTokenBytes,
                    [&](int64_t first, int64_t past) { penalize_rows(work, first, past); });
}

}  // namespace pco::penalties

template void pco::for_each(Cpu, int64_t, const penalties::CheckSparse&);
