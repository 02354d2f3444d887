#include "core/memory.h"

#include <sys/mman.h>

#include <cstring>

#include "cpu/threads.h"

namespace pco {

void fill_zero(Cpu, void* memory, int64_t bytes) {
  if (bytes == 0) return;
  cpu::parallel_for(bytes, 1, [&](int64_t begin, int64_t end) {
    std::memset(static_cast<char*>(memory) + begin, 0, end - begin);
  });
}

void copy_bytes(Cpu, void* to, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void copy_to_host(Cpu cpu, void* to, const void* from, int64_t bytes) {
  copy_bytes(cpu, to, from, bytes);
}

void copy_to_host(Cpu cpu, void* to, const void* from, int64_t bytes,
                  const std::function<void()>& meanwhile) {
  copy_bytes(cpu, to, from, bytes);
  meanwhile();
}

void prefer_huge_pages(void* memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  // Only advice: a system that refuses it keeps small pages.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace pco
