#include <algorithm>

#include "cpu/threads.h"
#include "penalties/scaling.h"

namespace pco::penalties {
namespace {

template <typename T, typename P>
PCO_CPU_CLONES void scale_range(const Scaling& work, int64_t begin, int64_t end) {
  const T* values = static_cast<const T*>(work.values);
  const T* logits = work.logits ? static_cast<const T*>(work.logits) : values;
  const P* penalties = static_cast<const P*>(work.penalties.data);
  T* out = static_cast<T*>(work.out);
  while (begin < end) {
    const IndexMap::Segment segment = work.penalties.map.segment(begin);
    const int64_t stop = std::min(end, begin + segment.length);
    if (penalties && work.penalties.map.strides[0] != 0) {
      const P* own = penalties + segment.offset;
#pragma omp simd
      for (int64_t i = begin; i < stop; ++i) {
        out[i] = static_cast<T>(scale(static_cast<float>(values[i]), static_cast<float>(logits[i]),
                                      static_cast<float>(own[i - begin])));
      }
    } else {
      const float penalty = penalties ? static_cast<float>(penalties[segment.offset]) : work.number;
#pragma omp simd
      for (int64_t i = begin; i < stop; ++i) {
        out[i] = static_cast<T>(
            scale(static_cast<float>(values[i]), static_cast<float>(logits[i]), penalty));
      }
    }
    begin = stop;
  }
}

// The first loop vectorizes. The search runs only if that loop has found something.
template <typename P>
PCO_CPU_CLONES int64_t first_bad(const P* penalties, int64_t begin, int64_t end) {
  const auto is_good = [](P penalty) { return is_scaling_penalty(static_cast<float>(penalty)); };
  int any_bad = 0;
  for (int64_t i = begin; i < end; ++i) any_bad |= !is_good(penalties[i]);
  return any_bad ? std::find_if_not(penalties + begin, penalties + end, is_good) - penalties : -1;
}

}  // namespace

void scale_all(Cpu device, const Scaling& work) {
  if (work.invalid) {
    const FloatType type = work.float32_penalties ? FloatType::kFloat32 : work.type;
    check_all(device, {const_cast<void*>(work.penalties.data), type}, work.size, work.invalid);
  }
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    cpu::parallel_for(work.size, 2 * sizeof(T), [&](int64_t begin, int64_t end) {
      work.float32_penalties ? scale_range<T, float>(work, begin, end)
                             : scale_range<T, T>(work, begin, end);
    });
  });
}

void check_all(Cpu, Floats penalties, int64_t size, FirstInvalid invalid) {
  visit_up_to_float32(penalties.type, [&](auto element) {
    cpu::parallel_for(size, sizeof(element), [&](int64_t begin, int64_t end) {
      const int64_t bad =
          first_bad(static_cast<const decltype(element)*>(penalties.data), begin, end);
      if (bad >= 0) invalid.report(bad);
    });
  });
}

}  // namespace pco::penalties
