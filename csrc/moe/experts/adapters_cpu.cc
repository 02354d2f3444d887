#include "moe/experts/adapters.h"

#include "cpu/threads.h"

namespace pco::moe {
namespace {

template <typename T, bool kPacks>
PCO_CPU_CLONES void move_matrix(const Placement& work, int expert) {
  float* own = work.own.of<float>(expert);
  T* const matrix = static_cast<T*>(work.stack.data) + expert * work.stack_step();
  const auto move = [scale = work.scale](float& element, T& placed) {
    if (kPacks) placed = static_cast<T>(element * scale);
    if (!kPacks) element = static_cast<Accumulator<T>>(placed) * scale;
  };
  for (int row = 0; row < work.height; ++row, own += work.width) {
    if (work.interleaves) {
      for (int i = 0; i < work.width; ++i) move(own[i], matrix[work.offset(row, i)]);
    } else {
      T* const placed = matrix + work.offset(row, 0);
      for (int i = 0; i < work.width; ++i) move(own[i], placed[i]);
    }
  }
}

template <bool kPacks>
void move(const Placement& work, Integers counts) {
  visit_float(work.stack.type, [&](auto element) {
    const int64_t bytes = int64_t{work.height} * work.width * sizeof(float);
    cpu::parallel_for(work.n_expert, bytes, [&](int first, int end) {
      for (int expert = first; expert < end; ++expert) {
        if (!kPacks || counts[expert] > 0) move_matrix<decltype(element), kPacks>(work, expert);
      }
    });
  });
}

}  // namespace

void pack(Cpu, const Placement& work, Integers counts) { move<true>(work, counts); }
void unpack(Cpu, const Placement& work) { move<false>(work, {}); }

void drop(Cpu, const Dropout& work) {
  const RandomBits random = work.bits();
  visit_float(work.type, [&](auto element) {
    using T = decltype(element);
    const T* from = static_cast<const T*>(work.from);
    cpu::parallel_for(work.count, 2 * sizeof(T), [&](int64_t first, int64_t end) {
      for (int64_t i = first; i < end; ++i)
        static_cast<T*>(work.to)[i] = work.apply(random, i & ~1, i & 1, from[i]);
    });
  });
}

}  // namespace pco::moe
