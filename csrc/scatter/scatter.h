// masked_scatter: the selected positions of the output, in row-major order, take successive
// elements of `value`. The others, and those that `value` does not reach, take x.
#pragma once

#include "core/numbers.h"
#include "scatter/selection.h"

namespace pco::scatter {

struct Problem {
  int64_t size;  // Of the output, and not 0.
  int element_bytes;
  Broadcast mask;
  int64_t n_value;
  // Whether x and `value` are 16-byte aligned, and `value` and x's innermost axis are multiples of
  // 16 bytes.
  bool vector_aligned;
};

// Chooses between a mask bit for each row and one for each element, and lays out the scratch.
Selection plan(Cpu, const Problem&, Arena&);
Selection plan(Gpu, const Problem&, Arena&);

// Pass 1: packs and scans the mask. The functions below, pass 2, do not read it again.
void select(Cpu, const Selection&);
void select(Gpu, const Selection&);

// `out` may be x itself. It must not overlap `value`.
void scatter(Cpu, const Problem&, const Selection&, const Broadcast& x, const void* value,
             void* out);
void scatter(Gpu, const Problem&, const Selection&, const Broadcast& x, const void* value,
             void* out);

// The gradients. Writes all of `value_grad`, and `x_grad`, which has the output's size. Both
// must be aligned to 16 bytes. Only `gather_and_sum` passes a null `x_grad`, to leave that out.
void gather(Cpu, const Problem&, const Selection&, const void* grad, void* x_grad,
            void* value_grad);
void gather(Gpu, const Problem&, const Selection&, const void* grad, void* x_grad,
            void* value_grad);

// The gradients when x is broadcast. That of x sums `grad` over the positions where x was kept, in
// an order that depends only on the shapes.
struct BroadcastGrad {
  Reduction axes;
  FloatType type;
  const void* grad;
  void* x_grad;
  void* value_grad;
};

int64_t scratch_bytes(Cpu, const BroadcastGrad&);
int64_t scratch_bytes(Gpu, const BroadcastGrad&);

void gather_and_sum(Cpu, const Problem&, const Selection&, const BroadcastGrad&, void* scratch);
void gather_and_sum(Gpu, const Problem&, const Selection&, const BroadcastGrad&, void* scratch);

}  // namespace pco::scatter
