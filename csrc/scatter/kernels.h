// masked_scatter: the selected positions of the output, in row-major order, take successive
// elements of `value`. The others, and those that `value` does not reach, take x.
#pragma once

#include "common/numbers.h"
#include "scatter/selection.h"

namespace pco::scatter {

struct Problem {
  int64_t size;  // Of the output, and not 0.
  int element_bytes;
  Broadcast mask;
  int64_t n_value;
};

// Chooses between rows and single elements, and lays the selection out in scratch.
Selection plan(Cpu, const Problem&, Arena&);
Selection plan(Gpu, const Problem&, Arena&);

// Fills the selection for the functions below, which do not read the mask again.
void select(Cpu, const Selection&);
void select(Gpu, const Selection&);

// `out` may be x itself. It must not overlap `value`.
void scatter(Cpu, const Problem&, const Selection&, const Broadcast& x, const void* value,
             void* out);
void scatter(Gpu, const Problem&, const Selection&, const Broadcast& x, const void* value,
             void* out);

// The gradients. Writes all of `value_grad`, and `x_grad`, of the output's size, unless it is null.
// Both must be aligned to 16 bytes.
void gather(Cpu, const Problem&, const Selection&, const void* grad, void* x_grad,
            void* value_grad);
void gather(Gpu, const Problem&, const Selection&, const void* grad, void* x_grad,
            void* value_grad);

// The gradients for a broadcast x. Its own is `grad` where it was kept, summed in an order that the
// shapes fix.
struct KeptSum {
  Reduction axes;
  FloatType type;
  const void* grad;
  void* x_grad;
  void* value_grad;
};

int64_t scratch_bytes(Cpu, const KeptSum&);
int64_t scratch_bytes(Gpu, const KeptSum&);

void gather_and_sum(Cpu, const Problem&, const Selection&, const KeptSum&, void* scratch);
void gather_and_sum(Gpu, const Problem&, const Selection&, const KeptSum&, void* scratch);

}  // namespace pco::scatter
