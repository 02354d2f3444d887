#include "binding/quantized_tensor.h"

#include <algorithm>

namespace pco {
namespace {

// The rows that share one of `outer`, or 0 if that does not split each matrix into equal parts.
int64_t rows_per_part(const Shape& outer, int64_t length, int64_t n_matrix, int64_t height) {
  if (outer.size() != 2 || !may_equal(outer[1], length)) return 0;
  if (outer[0] < 0 || n_matrix < 0 || height < 0) return 1;
  const int64_t parts = n_matrix > 0 ? max<int64_t>(outer[0] / n_matrix, 1) : 1;
  return outer[0] == n_matrix * parts && height % parts == 0 ? max<int64_t>(height / parts, 1) : 0;
}

}  // namespace

void QuantizedTensor::fill_open_sizes(const Shape& codes) {
  const auto open = std::find_if(shape.begin(), shape.end(), [](int64_t size) { return size < 0; });
  if (open == shape.end()) return;
  if (!packed) {
    for (size_t axis = 0; axis + 1 < std::min(shape.size(), codes.size()); ++axis) {
      if (shape[axis] < 0) shape[axis] = codes[axis];
    }
  } else if (!codes.empty() && codes[0] >= 0) {
    *open = 1;
    const int64_t groups = count_of(Shape(shape.begin(), shape.end() - 1)) * row_groups();
    *open = groups > 0 ? codes[0] / groups : kUnknown;
  }
  update_sizes();
}

void QuantizedTensor::check_field(const Op& op, const std::string& name, Field field,
                                  const Shape& given) {
  if (formats::kFields[field].per != formats::Per::kPart) {
    return op.check_shape(name.c_str(), given, shape_of(field));
  }
  const int64_t length = shape_of(field)[1];
  outer_rows = rows_per_part(given, length, n_matrix, height);
  if (outer_rows > 0) return;
  op.fail(name, " must have shape [", n_matrix, " * parts, ", length, "], where parts divides ",
          height, ", but has ", given);
}

template <typename T>
QuantizedTensor::QuantizedTensor(const Op& op, const char* name, Description description,
                                 Span<T> given)
    : Description(std::move(description)) {
  if (given.size != fields().size()) {
    op.fail(name, " must have ", fields().size(), " tensors for this format and layout, but has ",
            given.size);
  }
  fill_open_sizes(pco::shape_of(given[0]));
  op.check_size(name, shape);
  const std::string prefix = std::string(name) + ".", codes_name = prefix + "codes";
  const T* next = given.begin();
  for (const Field field : fields()) {
    const std::string own_name = prefix + formats::kFields[field].name;
    const T& own = *next++;
    check_field(op, own_name, field, pco::shape_of(own));
    if constexpr (std::is_same_v<T, Tensor>) {
      op.check_placement({{codes_name.c_str(), given[0]}, {own_name.c_str(), own}});
      if (field == formats::kScales && scheme.is_integer()) {
        scheme.scale_type = formats::scale_type_of(op.up_to_float32({own_name.c_str(), own}));
      }
      op.check_dtype({own_name.c_str(), own}, dtype_of(scheme, field));
      data[field] = static_cast<uint8_t*>(const_cast<void*>(data_of(own)));
    }
  }
  if (std::is_same_v<T, Tensor> && count_of(shape) < 0) {
    op.fail(name, ".shape must have at most one open size, but is ", shape);
  }
}

template QuantizedTensor::QuantizedTensor(const Op&, const char*, Description, Span<Shape>);
template QuantizedTensor::QuantizedTensor(const Op&, const char*, Description, Span<Tensor>);

}  // namespace pco
