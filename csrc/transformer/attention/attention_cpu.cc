// Chooses the instruction set, shares the tasks among threads, and merges the parts.
#include <atomic>

#include "cpu/for_each.h"
#include "cpu/vectors.h"
#include "gemm/kernels.h"
#include "transformer/attention/few_rows_cpu.h"
#include "transformer/attention/many_rows_cpu.h"

namespace pco::transformer {
namespace {

CpuKernel* choose_kernel(const Attention& work) {
#ifdef __x86_64__
  if (const gemm::Isa isa = gemm::allowed_isa(); isa != gemm::Isa::kBaseline) {
    return isa == gemm::Isa::kAvx512 ? attend_avx512 : attend_avx2;
  }
#endif
  return work.n_row() <= kFewRows ? attend_few_rows<cpu::Baseline>
                                  : attend_many_rows<cpu::Baseline>;
}

// `task` is the first part of one row.
PCO_CPU_CLONES void merge(const Attention& work, const Splits& splits, const Task& task) {
  const int64_t slot = task.slot(work, splits, 0);
  const Splits::Softmax* parts = splits.softmaxes + slot;
  float top = kHidden, total = 0, sums[kMaxAttentionHeadSize] = {};
  for (int part = 0; part < task.n_part; ++part) top = max(top, parts[part].top);
  for (int part = 0; part < task.n_part; ++part) {
    const float weight = exp2f(parts[part].top - shift_for(top));
    const float* own = splits.sums + (slot + part) * work.v.size;
    total += weight * parts[part].total;
    for (int i = 0; i < work.v.size; ++i) sums[i] += weight * own[i];
  }
  const float factor = work.normalizer(top, total, task.head(work, 0));
  for (int i = 0; i < work.v.size; ++i) sums[i] *= factor;
  narrow(sums, work.v.size, work.out.values, task.offset(work, work.out, 0));
}

int64_t count_queries(const Attention& work) {
  return int64_t{work.n_batch} * work.n_kv_head * work.n_row();
}

int count_threads(const Attention& work) {
  // A product of a query and a key takes about as long as reading a byte for each channel.
  return cpu::threads_for(count_queries(work) * min(work.lengths.capacity, 1 << 20) * work.k.size);
}

// As many as still leave each thread two tasks.
int heads_together(const Attention& work, int64_t n_task, int n_thread) {
  int count = work.n_row() <= kFewRows ? kMaxHeadsTogether : 1;
  while (count > 1 &&
         (work.n_kv_head % count != 0 || (n_thread > 1 && n_task < 2 * count * n_thread)))
    --count;
  return count;
}

}  // namespace

Splits plan_splits(Cpu, const Attention& work, Arena& arena) {
  Splits splits = Splits::plan(work, /*ratio=*/2, arena);
  splits.scratch = arena.take<char>(int64_t{count_threads(work)} * kCpuScratchBytes + 63);
  return splits;
}

void attend(Cpu, const Attention& work, const Splits& splits) {
  CpuKernel* kernel = choose_kernel(work);
  const int64_t n_task = Task::count(work, splits, kCpuTileRows), n_query = count_queries(work);
  const int n_thread = min<int64_t>(count_threads(work), n_task);
  const int n_head = heads_together(work, n_task, n_thread);
  char* scratch =
      static_cast<char*>(splits.scratch) + -reinterpret_cast<uintptr_t>(splits.scratch) % 64;
  // Paddle's OpenMP library leaks memory in every loop with a dynamic schedule.
  std::atomic<int64_t> next = 0;
  cpu::parallel_for(n_thread, cpu::kBytesPerThread, [&](int64_t thread, int64_t) {
    for (int64_t index; (index = next.fetch_add(n_head)) < n_task;) {
      const Task task = Task::at(work, splits, kCpuTileRows, index);
      if (task.part >= task.n_part) continue;
      kernel(work, splits, task, n_head, scratch + thread * kCpuScratchBytes);
    }
  });
  if (splits.most == 1) return;
  cpu::parallel_for(n_query, splits.most * work.v.size * sizeof(float),
                    [&](int64_t first, int64_t end) {
                      for (int64_t index = first; index < end; ++index) {
                        const Task task = Task::at(work, splits, 1, index);
                        if (task.n_part > 1) merge(work, splits, task);
                      }
                    });
}

}  // namespace pco::transformer

template void pco::for_each(Cpu, int64_t, const transformer::CheckLengths&);
