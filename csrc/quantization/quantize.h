// Group-wise quantization. docs/quantization.md specifies the arithmetic.
#pragma once

#include "quantization/layout.h"

namespace pco::quantization {

// A group that is not finite gets zero codes and a NaN scale.
struct Quantize {
  Layout layout;
  Codec codec;
  FloatType type;
  const void* x;
  bool stochastic;
  RandomBits random;
  FirstInvalid invalid;  // Gets the index of each such group.
};

int64_t scratch_bytes(Cpu, const Quantize&);
int64_t scratch_bytes(Gpu, const Quantize&);

void quantize(Cpu, const Quantize&, void* scratch);
void quantize(Gpu, const Quantize&, void* scratch);

}  // namespace pco::quantization
