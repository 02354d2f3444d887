#include "common/cpu.h"

#include <algorithm>

#include "capacity/kernels.h"

namespace pco::capacity {
namespace {

// Experts whose remaining capacities a thread keeps on its stack at a time.
constexpr int kColumns = 512;

template <typename T>
PCO_CPU_CLONES void limit_columns(const Limit& work, const T* requests, int64_t first, int n) {
  int64_t left[kColumns];
  for (int e = 0; e < n; ++e) left[e] = std::max<int64_t>(work.capacity[first + e], 0);
  T* granted = static_cast<T*>(work.granted);
  const int64_t stride = work.n_expert, end = work.n_worker * stride;
  for (int64_t row = first; row < end; row += stride) {
    for (int e = 0; e < n; ++e) {
      const int64_t grant = clamp<int64_t>(requests[row + e], 0, left[e]);
      left[e] -= grant;
      granted[row + e] = grant;
    }
  }
}

// Each part of the tokens needs a table of budgets, so there are only as many as the tokens repay.
int part_count(const Prune& work) {
  const int threads = cpu::threads_for(work.n_token * 2 * sizeof(int32_t));
  return clamp<int64_t>(work.n_token / (4 * (work.n_expert + 1)), 1, threads);
}

// One entry more than there are experts takes the other ids. Tables share no cache line.
int64_t table_size(const Prune& work) { return ceil_div(work.n_expert + 1, 16) * 16; }

// Pass 1 counts each part's tokens, which gives the budgets that the next part starts with.
// Pass 2 spends them. One part needs no first pass.
template <typename T>
void prune_typed(const Prune& work, const T* ids, int64_t* tables) {
  const int n_part = part_count(work);
  const int64_t n_token = work.n_token, n_expert = work.n_expert, stride = table_size(work);
  const auto entry = [n_expert](T id) { return is_expert(id, n_expert) ? id : n_expert; };
  const auto start = [&](int64_t part) { return n_token * part / n_part; };

  // A part is counted into the table of the next.
  std::fill_n(tables, n_part * stride, 0);
  cpu::parallel_for(n_part - 1, cpu::kBytesPerThread, [&](int64_t first, int64_t past) {
    for (int64_t part = first; part < past; ++part) {
      int64_t* counts = tables + (part + 1) * stride;
      for (int64_t i = start(part), end = start(part + 1); i < end; ++i) ++counts[entry(ids[i])];
    }
  });
  for (int64_t e = 0; e < n_expert; ++e) tables[e] = std::max<int64_t>(work.budgets[e], 0);
  for (int64_t i = stride; i < n_part * stride; ++i) tables[i] = tables[i - stride] - tables[i];

  T* kept = static_cast<T*>(work.kept);
  bool any_bad = false;
  cpu::parallel_for(n_part, cpu::kBytesPerThread, [&](int64_t first, int64_t past) {
    int64_t* left = tables + first * stride;
    bool bad = false;
    for (int64_t i = start(first), end = start(past); i < end; ++i) {
      const T id = ids[i];
      kept[i] = id | -static_cast<T>(left[entry(id)]-- <= 0);
      bad |= is_bad_id(id, n_expert);
    }
    if (bad) __atomic_store_n(&any_bad, true, __ATOMIC_RELAXED);
  });
  if (any_bad && work.bad_from_end) {
    const auto is_bad = [&](T id) { return is_bad_id(id, n_expert); };
    *work.bad_from_end = ids + n_token - std::find_if(ids, ids + n_token, is_bad);
  }
}

}  // namespace

int64_t scratch_bytes(Cpu, const Limit&) { return 0; }

void limit(Cpu, const Limit& work, void*) {
  work.requests.visit([&](auto* requests) {
    const int64_t column_bytes = 2 * work.n_worker * sizeof(*requests);
    cpu::parallel_for(work.n_expert, column_bytes, [&](int64_t first, int64_t past) {
      for (; first < past; first += kColumns) {
        limit_columns(work, requests, first, std::min<int64_t>(kColumns, past - first));
      }
    });
  });
}

int64_t scratch_bytes(Cpu, const Prune& work) {
  return part_count(work) * table_size(work) * sizeof(int64_t);
}

void prune(Cpu, const Prune& work, void* scratch) {
  work.ids.visit([&](auto* ids) { prune_typed(work, ids, static_cast<int64_t*>(scratch)); });
}

}  // namespace pco::capacity
