// Memory is the limit. A row is read once, into an array of float32 that stays in the cache.
#include <algorithm>
#include <vector>

#include "cpu/threads.h"
#include "transformer/norm.h"
#include "transformer/rows_cpu.h"

namespace pco::transformer {
namespace {

constexpr int64_t kMaxParts = 64, kMinPartRows = 16;

// In float32. `copy` holds it if it has another type.
const float* weight_of(const NormRows& work, std::vector<float>& copy) {
  if (work.weight.type == FloatType::kFloat32) return static_cast<const float*>(work.weight.data);
  copy.resize(work.width);
  widen(work.weight, 0, work.width, copy.data());
  return copy.data();
}

template <typename T>
PCO_CPU_CLONES void normalize_rows(const Norm& work, const float* weight, int64_t first,
                                   int64_t end) {
  const int n = work.width;
  float row[kMaxNormWidth];
  for (int64_t at = first * n; at < end * n; at += n) {
    const T* x = static_cast<const T*>(work.x) + at;
    if (work.residual) {
      const T* residual = static_cast<const T*>(work.residual) + at;
      T* sum = static_cast<T*>(work.sum) + at;
      for (int i = 0; i < n; ++i) sum[i] = T(float(x[i]) + float(residual[i]));
      x = sum;
    }
    for (int i = 0; i < n; ++i) row[i] = float(x[i]);
    const float r = work.factor(dot(row, row, n));
    T* out = static_cast<T*>(work.out) + at;
    for (int i = 0; i < n; ++i) out[i] = T(row[i] * r * weight[i]);
  }
}

template <typename T>
PCO_CPU_CLONES void differentiate_part(const NormGrad& work, const float* weight, int64_t part) {
  const int n = work.width;
  const int64_t n_row = ceil_div(work.n_row, work.n_part);
  float* share = work.parts ? work.parts + part * n : nullptr;
  float x[kMaxNormWidth], grad[kMaxNormWidth];
  if (share) std::fill_n(share, n, 0.0f);
  for (int64_t row = part * n_row; row < min((part + 1) * n_row, work.n_row); ++row) {
    const T* sum = static_cast<const T*>(work.sum) + row * n;
    const T* out_grad = static_cast<const T*>(work.out_grad) + row * n;
    for (int i = 0; i < n; ++i) x[i] = float(sum[i]), grad[i] = float(out_grad[i]) * weight[i];
    const float r = work.factor(dot(x, x, n)), pull = dot(grad, x, n) * r / n;
    for (int i = 0; i < n; ++i) x[i] *= r, grad[i] = r * (grad[i] - x[i] * pull);
    if (share) {
      for (int i = 0; i < n; ++i) share[i] += float(out_grad[i]) * x[i];
    }
    if (work.sum_grad) {
      const T* added = static_cast<const T*>(work.sum_grad) + row * n;
      for (int i = 0; i < n; ++i) grad[i] += float(added[i]);
    }
    T* x_grad = static_cast<T*>(work.grads[0]) + row * n;
    for (int i = 0; i < n; ++i) x_grad[i] = T(grad[i]);
    if (work.grads[1]) std::copy_n(x_grad, n, static_cast<T*>(work.grads[1]) + row * n);
  }
}

}  // namespace

void normalize(Cpu, const Norm& work) {
  std::vector<float> copy;
  const float* weight = weight_of(work, copy);
  visit_up_to_float32(work.type, [&](auto element) {
    cpu::parallel_for(work.n_row, 2 * work.width * sizeof(element),
                      [&](int64_t first, int64_t end) {
                        normalize_rows<decltype(element)>(work, weight, first, end);
                      });
  });
}

int64_t parts_for(Cpu, const NormRows& work) {
  return min(ceil_div(work.n_row, kMinPartRows), kMaxParts);
}

void normalize_grad(Cpu, const NormGrad& work) {
  std::vector<float> copy;
  const float* weight = weight_of(work, copy);
  const int64_t part_bytes = 3 * work.n_row / work.n_part * work.width * size_of(work.type);
  visit_up_to_float32(work.type, [&](auto element) {
    cpu::parallel_for(work.n_part, part_bytes, [&](int64_t first, int64_t end) {
      for (int64_t part = first; part < end; ++part) {
        differentiate_part<decltype(element)>(work, weight, part);
      }
    });
  });
  if (!work.parts) return;
  for (int64_t part = 1; part < work.n_part; ++part) {
    for (int i = 0; i < work.width; ++i) work.parts[i] += work.parts[part * work.width + i];
  }
  for (int i = 0; i < work.width; ++i) work.weight_grad.set(i, work.parts[i]);
}

}  // namespace pco::transformer
