#include "binding/weight.h"

#include <algorithm>

#include "gemm/product.h"
#include "paddle/phi/core/dense_tensor.h"

namespace pco {
namespace {

bool are_alike(const Shape& a, const Shape& b) { return a == b; }

bool are_alike(const Glance& a, const Glance& b) {
  return a && b && a.meta->dims == b.meta->dims && a.meta->dtype == b.meta->dtype &&
         *a.place == *b.place;
}

}  // namespace

template <typename T>
Weight<T>::Weight(const Op& op, const char* name, Span<T> tensors, const std::string& description)
    : name(name), tensors(tensors), op_(&op) {
  if (!description.empty()) {
    description_ = &description;
    Description parsed = Description::parse(op, name, description);
    n_field = parsed.fields().size();
    if (!tensors || tensors.size % n_field != 0) {
      op.fail(name, " must have ", n_field, " tensors for each matrix, but has ", tensors.size);
    }
    quantized.emplace(op, name, std::move(parsed), tensors.first(n_field));
    shape = {quantized->width, quantized->height};
  }
  if (!tensors) return;
  distinct = {0};
  for (int field = 0; field < n_field; ++field) {
    using Compared = std::conditional_t<std::is_same_v<T, Tensor>, Glance, const Shape&>;
    const Compared first(tensors[field]);
    for (int64_t i = 1; i < size(); ++i) {
      if (!are_alike(first, Compared(tensors[i * n_field + field]))) distinct.push_back(i);
    }
  }
}

template <typename T>
QuantizedTensor Weight<T>::quantized_at(int64_t i) const {
  if (i == 0) return *quantized;
  return {*op_, name, Description::parse(*op_, name, *description_),
          tensors.after(i * n_field).first(n_field)};
}

template <typename T>
void Weight<T>::check(int64_t n_expert, const Shape& expected, std::vector<const char*> axes) {
  const auto transpose_if_quantized = [&](auto& list) {
    if (quantized) std::reverse(list.begin(), list.end());
  };
  shape = expected;
  transpose_if_quantized(shape);
  for (const int64_t i : distinct) {
    const Shape given = quantized ? quantized_at(i).shape : shape_of(tensors[i]);
    const bool is_list = size() > 1 || given.size() == shape.size();
    bool fits =
        given.size() == shape.size() + !is_list && may_equal(is_list ? size() : given[0], n_expert);
    for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
      const int64_t length = given[axis + !is_list];
      fits = may_equal(length, shape[axis]) && length <= gemm::kMaxSize;
      if (fits) shape[axis] = max(shape[axis], length);
    }
    if (fits) continue;
    transpose_if_quantized(axes);
    std::ostringstream names, came;
    for (size_t axis = 0; axis < axes.size(); ++axis) names << (axis ? ", " : "") << axes[axis];
    if (size() > 1) came << "is a list of " << size() << ", whose element " << i << " ";
    op_->fail(name, " must hold [", names.str(), "] = ", shape, " for each of ", n_expert,
              " experts (-1 is any size up to 2^30), but ", came.str(), "has shape ", given);
  }
  transpose_if_quantized(shape);
}

template class Weight<Shape>;
template class Weight<Tensor>;

}  // namespace pco
