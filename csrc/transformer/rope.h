// Rotary position embedding: each pair of a head's channels turns by its token's position times the
// pair's frequency. The gradient is the same with the opposite angle.
#pragma once

#include <cmath>

#include "core/numbers.h"

namespace pco::transformer {

constexpr int kMaxRopeHeadSize = 4096;

// A rotation, times a scale.
struct Turn {
  float cos, sin;

  PCO_HOST_DEVICE float first(float a, float b) const { return a * cos - b * sin; }
  PCO_HOST_DEVICE float second(float a, float b) const { return b * cos + a * sin; }
};

// Within 1e-7, and with the same bits on every device, which the libraries' functions lack.
PCO_HOST_DEVICE Turn turn_by(float angle) {
  constexpr double kQuarter = 1.5707963267948966;
  const double quarters = angle * (1 / kQuarter), whole = rint(quarters);
  const float x = (quarters - whole) * kQuarter, square = x * x;
  // Taylor's series, for up to an eighth of a turn.
  float sin = 1 / 362880.0f, cos = -1 / 3628800.0f;
  sin = sin * square - 1 / 5040.0f, cos = cos * square + 1 / 40320.0f;
  sin = sin * square + 1 / 120.0f, cos = cos * square - 1 / 720.0f;
  sin = sin * square - 1 / 6.0f, cos = cos * square + 1 / 24.0f;
  sin = sin * square * x + x, cos = (cos * square - 0.5f) * square + 1;
  const float quadrant = whole - 4 * floor(whole * 0.25);
  const bool is_odd = quadrant == 1 || quadrant == 3;
  const float sign = quadrant >= 2 ? -1 : 1;
  return {sign * (is_odd ? -sin : cos), sign * (is_odd ? cos : sin)};
}

// The angle is rounded to float32, as in the models' own code.
PCO_HOST_DEVICE Turn turn_at(float position, float frequency, float scale) {
  const Turn plain = turn_by(position * frequency);
  return {plain.cos * scale, plain.sin * scale};
}

// Both arrays are [n_token, n_head, size] of `type`, which is not float64, and are not empty.
struct Rope {
  FloatType type;
  int64_t n_token, n_head;
  int size, n_pair;  // The channels from 2 * n_pair on are copied.
  bool is_interleaved;
  Integers positions;        // [n_token]
  const float* frequencies;  // [n_pair]
  float scale, direction;    // The direction is 1, or -1 for the gradient.
  const void* x;
  void* out;

  PCO_HOST_DEVICE Turn turn(float position, int pair) const {
    const Turn forward = turn_at(position, frequencies[pair], scale);
    return {forward.cos, forward.sin * direction};
  }
};

void rotate(Cpu, const Rope&);
void rotate(Gpu, const Rope&);

}  // namespace pco::transformer
