// The checks that the bindings of attention and of its cache share.
#pragma once

#include "binding/op.h"
#include "core/for_each.h"
#include "transformer/heads.h"

namespace pco::transformer {

// The sizes of an array of heads, whichever way its axes are ordered.
struct HeadsShape {
  int64_t batch, tokens, heads, size;

  HeadsShape(const Op& op, const char* name, const Shape& shape, bool heads_first) {
    if (shape.size() != 4) {
      op.fail(name, " must have shape [batch, ", heads_first ? "heads, tokens" : "tokens, heads",
              ", size], but has ", shape);
    }
    batch = shape[0], tokens = shape[1 + heads_first], heads = shape[2 - heads_first];
    size = shape[3];
    if (heads == 0 || size == 0 || size > kMaxAttentionHeadSize) {
      op.fail(name, " must have at least one head, of a size from 1 to ", kMaxAttentionHeadSize,
              ", but has shape ", shape);
    }
    if (std::max({batch, tokens, heads}) >= kMaxPositions) {
      op.fail("each axis of ", name, " must be shorter than 2^30, but its shape is ", shape);
    }
  }

  Shape shape(bool heads_first) const {
    return heads_first ? Shape{batch, heads, tokens, size} : Shape{batch, tokens, heads, size};
  }
};

inline Heads heads_of(const Op& op, const Argument& given, bool heads_first) {
  const HeadsShape shape(op, given.name, given.tensor.shape(), heads_first);
  op.up_to_float32(given);
  return {op.floats(given), static_cast<int>(shape.size), shape.tokens * shape.heads * shape.size,
          (heads_first ? 1 : shape.heads) * shape.size,
          (heads_first ? shape.tokens : 1) * shape.size};
}

template <typename Device>
void check_lengths(const Op& op, Device device, const Tensor& given, Lengths lengths,
                   bool validate) {
  const int64_t bad = op.find_invalid(device, validate, given.place(), [&](FirstInvalid invalid) {
    if (invalid) for_each(device, given.numel(), CheckLengths{lengths, invalid});
  });
  if (bad < 0) return;
  const int64_t length = fetch(device, lengths.given, bad);
  if (length < 0) op.fail("lengths must not be negative, but element ", bad, " is ", length);
  op.fail("the cache is full: it holds ", lengths.capacity,
          " tokens of each sequence, but element ", bad, " of lengths is ", length);
}

}  // namespace pco::transformer
