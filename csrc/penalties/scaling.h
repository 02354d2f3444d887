// sampling_scaling_penalties. All arithmetic is in float32, and each result is rounded once.
#pragma once

#include <cfloat>

#include "core/broadcast.h"
#include "core/numbers.h"

namespace pco::penalties {

// Pass the logit as `value` for the forward pass, or the output's gradient for the backward pass.
PCO_HOST_DEVICE float scale(float value, float logit, float penalty) {
  return logit > 0 ? value / penalty : value * penalty;
}

PCO_HOST_DEVICE bool is_scaling_penalty(float penalty) { return penalty > 0 && penalty <= FLT_MAX; }

// out[i] = scale(values[i], logits[i], penalties[i]). `out` may be `values`.
struct Scaling {
  FloatType type;
  int64_t size;  // Not 0.
  const void* values;
  const void* logits;      // Null if they are the values.
  Broadcast penalties;     // With no data, each is `number`.
  bool float32_penalties;  // If false, they are of `type`.
  float number;
  void* out;
  // If set, the same pass does `check_all`. That needs penalties of the logits' size, and no
  // gradient.
  FirstInvalid invalid;
};

void scale_all(Cpu, const Scaling&);
void scale_all(Gpu, const Scaling&);

// Reports each penalty that is not finite and positive.
void check_all(Cpu, Floats penalties, int64_t size, FirstInvalid invalid);
void check_all(Gpu, Floats penalties, int64_t size, FirstInvalid invalid);

}  // namespace pco::penalties
