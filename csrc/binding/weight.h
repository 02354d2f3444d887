// A product's matrices or biases, as an op gets them: one tensor, which may have the experts on its
// first axis, or a list with a tensor for each expert. Matrices may be quantized.
#pragma once

#include <optional>

#include "binding/quantized_tensor.h"

namespace pco {

// T is Tensor, or Shape for shape inference. It refers to the op's own list.
template <typename T>
class Weight {
 public:
  Weight() = default;  // An omitted one.

  // With a description, `tensors` are the fields of one quantized tensor after another.
  Weight(const Op&, const char* name, Span<T> tensors, const std::string& description = "");

  explicit operator bool() const { return size() > 0; }
  int64_t size() const { return tensors.size / n_field; }  // The length of the list, or 1.

  // Checks that each of `n_expert` experts has an array of this shape, and sets `shape` to it, with
  // the kUnknown sizes filled in. `axes` names the sizes for the message. An omitted weight passes.
  void check(int64_t n_expert, const Shape& expected, std::vector<const char*> axes);

  // The i-th of the list.
  QuantizedTensor quantized_at(int64_t i) const;

  const char* name = "";
  Span<T> tensors;
  int n_field = 1;
  std::optional<QuantizedTensor> quantized;  // The first of the list.
  Shape shape;  // Of one expert's array. A quantized matrix is stored as the transpose of it.
  // The first of the list, and any whose tensors differ from the first's in shape, dtype or device.
  // Only these need checking, which keeps a list of hundreds cheap.
  std::vector<int64_t> distinct;

 private:
  const Op* op_ = nullptr;
  const std::string* description_ = nullptr;
};

}  // namespace pco
