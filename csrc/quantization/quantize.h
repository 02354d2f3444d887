// Group-wise quantization. docs/storage.md specifies the arithmetic.
#pragma once

#include "core/for_each.h"
#include "core/random.h"
#include "formats/layout.h"

namespace pco::quantization {

using namespace formats;

// A group or block that is not finite gets zero codes and a NaN scale. If the scheme has outer
// scales, there is one for each matrix, and `ResetOuterScale` has been run on them.
struct Quantize {
  Layout layout;
  Codec codec;
  FloatType type;
  const void* x;
  bool stochastic;
  RandomBits random;
  FirstInvalid invalid;  // Gets the index of the first element of each such group.
};

// For `for_each`. The kernels then raise each multiplier to what its matrix needs.
struct ResetOuterScale {
  OuterScale* outer_scales;

  PCO_HOST_DEVICE void operator()(int64_t matrix) const {
    outer_scales[matrix] = {kMinOuterScale, 1};
  }
};

int64_t scratch_bytes(Cpu, const Quantize&);
int64_t scratch_bytes(Gpu, const Quantize&);

void quantize(Cpu, const Quantize&, void* scratch);
void quantize(Gpu, const Quantize&, void* scratch);

}  // namespace pco::quantization
