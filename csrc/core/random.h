// The random bits of stochastic rounding and of dropout.
#pragma once

#include "core/base.h"

namespace pco {

// Counter-based: an element's bits depend on the seed, on where its group starts and on its place
// there. The seed goes through SplitMix64, and the index of a pair of elements through two rounds
// of keyed multiply-xorshift.
class RandomBits {
 public:
  PCO_HOST_DEVICE explicit RandomBits(uint64_t seed) {
    seed += 0x9e3779b97f4a7c15;
    seed = (seed ^ seed >> 30) * 0xbf58476d1ce4e5b9;
    seed = (seed ^ seed >> 27) * 0x94d049bb133111eb;
    seed ^= seed >> 31;
    keys_[0] = seed, keys_[1] = seed >> 32;
  }

  // In the low half, 16 bits for element `start + i` of a group. `start` is even.
  PCO_HOST_DEVICE uint32_t operator()(uint64_t group_first, uint32_t start, int i) const {
    const uint32_t index = static_cast<uint32_t>(group_first) + start + (i & ~1);
    uint32_t bits = index * 0x9e3779b9 + keys_[0];
    bits = (bits ^ bits >> 16) * 0x21f0aaad + static_cast<uint32_t>(group_first >> 32);
    bits = (bits ^ bits >> 15 ^ keys_[1]) * 0x735a2d97;
    return i & 1 ? bits >> 16 : bits;
  }

 private:
  uint32_t keys_[2];
};

}  // namespace pco
