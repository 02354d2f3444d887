#include "quantization/stored.h"

#include <algorithm>
#include <cstdlib>
#include <optional>

namespace pco::quantization {
namespace {

// Fills in the sizes that a static program left open, where the codes tell them.
Description resolve(const Op& op, const std::string& name, Description description,
                    const Shape& codes) {
  Shape& shape = description.shape;
  const auto open = std::find_if(shape.begin(), shape.end(), [](int64_t size) { return size < 0; });
  if (open == shape.end()) return description;
  const Storage storage(op, name, description);
  if (!storage.packed) {
    for (size_t axis = 0; axis + 1 < std::min(shape.size(), codes.size()); ++axis) {
      if (shape[axis] < 0) shape[axis] = codes[axis];
    }
  } else if (!codes.empty() && codes[0] >= 0) {
    *open = 1;
    const int64_t groups = count_of(Shape(shape.begin(), shape.end() - 1)) * storage.row_groups();
    *open = groups > 0 ? codes[0] / groups : kUnknown;
  }
  return description;
}

// Holds a tensor's shape to the end of the expression, so that it can be passed by pointer.
struct ShapeOf {
  std::optional<Shape> shape;

  explicit ShapeOf(const Tensor* tensor) {
    if (tensor) shape = tensor->shape();
  }
  const Shape* get() const { return shape ? &*shape : nullptr; }
};

// The rows that share an outer scale, or 0 if `outer` does not split each matrix into equal parts.
int64_t rows_per_part(const Shape& outer, int64_t n_matrix, int64_t height) {
  if (outer.size() != 2 || !may_equal(outer[1], 2)) return 0;
  if (outer[0] < 0 || n_matrix < 0 || height < 0) return 1;
  const int64_t parts = n_matrix > 0 ? max<int64_t>(outer[0] / n_matrix, 1) : 1;
  return outer[0] == n_matrix * parts && height % parts == 0 ? max<int64_t>(height / parts, 1) : 0;
}

}  // namespace

Shape parse_shape(const char* sizes) {
  Shape shape;
  for (char* end;; sizes = end) {
    const int64_t size = std::strtoll(sizes, &end, 10);
    if (end == sizes) return shape;
    shape.push_back(size);
  }
}

Description parse_description(const Op& op, const std::string& text) {
  const size_t first = text.find(' '), second = text.find(' ', first + 1);
  const Shape numbers = second == text.npos ? Shape{} : parse_shape(text.c_str() + second);
  if (numbers.size() < 2) op.fail("'", text, "' does not describe a quantized tensor");
  return {text.substr(0, first), text.substr(first + 1, second - first - 1), numbers[0], numbers[1],
          Shape(numbers.begin() + 2, numbers.end())};
}

Stored::Stored(const Op& op, const std::string& name, const Description& description,
               const Shape& codes, const Shape* scales, const Shape* outer_scales)
    : Storage(op, name, resolve(op, name, description, codes)) {
  op.check_shape((name + ".codes").c_str(), codes, codes_shape());
  // Paddle passes an empty optional tensor as none.
  if (packed ? scales != nullptr : !scales && scales_shape()[0] != 0) {
    op.fail(name, ".scales must be given in the planar layout, and only there");
  }
  if (scales) op.check_shape((name + ".scales").c_str(), *scales, scales_shape());
  if (outer_scales ? !scheme.has_outer_scale : outer_scales_shape()[0] != 0) {
    op.fail(name, ".outer_scales must be ", outer_scales ? "None" : "given", " for ", scheme.name);
  }
  if (outer_scales) outer_rows = rows_per_part(*outer_scales, n_matrix(), height());
  if (outer_rows == 0) {
    op.fail(name, ".outer_scales must have shape [", n_matrix(), " * parts, 2], where parts ",
            "divides ", height(), ", but has ", *outer_scales);
  }
}

Stored::Stored(const Op& op, const std::string& name, const Description& description,
               const Tensor& codes, const Tensor* scales, const Tensor* outer_scales)
    : Stored(op, name, description, codes.shape(), ShapeOf(scales).get(),
             ShapeOf(outer_scales).get()) {
  if (count_of(shape) < 0) {
    op.fail(name, ".shape must have at most one open size, but is ", description.shape);
  }
  const std::string codes_name = name + ".codes";
  const auto checked = [&](const char* field, const Tensor* tensor, DataType dtype) -> const void* {
    if (!tensor) return nullptr;
    const std::string own_name = name + field;
    op.check_placement({{codes_name.c_str(), codes}, {own_name.c_str(), *tensor}});
    op.check_dtype({own_name.c_str(), *tensor}, dtype);
    return data_of(*tensor);
  };
  this->codes = checked(".codes", &codes, DataType::UINT8);
  this->scales = checked(".scales", scales, scales_dtype());
  this->outer_scales = checked(".outer_scales", outer_scales, DataType::FLOAT32);
}

}  // namespace pco::quantization
