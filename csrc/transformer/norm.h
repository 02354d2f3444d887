// RMS norm of each row, after an optional sum with a residual. Both passes compute in float32.
//
//   sum = x + residual, rounded to the type of x
//   out = sum * r * weight,  where r = 1 / sqrt(mean(sum^2) + epsilon)
#pragma once

#include <cmath>

#include "core/numbers.h"

namespace pco::transformer {

constexpr int kMaxNormWidth = 16384;  // On a GPU, one block holds a row in its registers.

// Every array of rows has `type`, which is not float64. There is at least one row.
struct NormRows {
  FloatType type;
  int64_t n_row;
  int width;
  Floats weight;  // [width]
  float epsilon;

  PCO_HOST_DEVICE float factor(float sum_of_squares) const {
    return 1 / sqrtf(sum_of_squares / width + epsilon);
  }
};

struct Norm : NormRows {
  const void *x, *residual;  // Without a residual, it and `sum` are null.
  void *out, *sum;
};

void normalize(Cpu, const Norm&);
void normalize(Gpu, const Norm&);

// With g = out_grad * weight, the gradient of a row is r * (g - sum * r^2 * mean(g * sum)).
struct NormGrad : NormRows {
  const void *sum, *out_grad;
  const void* sum_grad;  // It is added to that gradient. It may be null.
  void* grads[2];        // Those of x and of the residual, which are equal. The second may be null.
  // Each of `n_part` sets of rows adds up its share of the weight's gradient in a row of `parts`.
  // Both arrays are null if that gradient is not wanted.
  int64_t n_part;
  float* parts;
  Floats weight_grad;
};

// It depends on neither the threads nor the GPU, so neither does the order of the sums.
int64_t parts_for(Cpu, const NormRows&);
int64_t parts_for(Gpu, const NormRows&);

void normalize_grad(Cpu, const NormGrad&);
void normalize_grad(Gpu, const NormGrad&);

}  // namespace pco::transformer
