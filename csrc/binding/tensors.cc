#include "binding/tensors.h"

#include <algorithm>

#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"

// Paddle exports this, but ships no header for it.
namespace paddle::experimental {
phi::DenseTensor* SetKernelOutput(Tensor*);
}

namespace pco {

int64_t count_of(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) return kUnknown;
    count *= size;
  }
  return count;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) stream << (axis ? ", " : "") << shape[axis];
  return stream << ']';
}

bool has_place(const Tensor& tensor) {
  try {
    return tensor.place(), true;
  } catch (const std::exception&) {
    return false;
  }
}

// Only Paddle may construct a DenseTensor: in 2.6 its size depends on macros that we do not see.
Tensor blank_tensor() {
  Tensor tensor;
  paddle::experimental::SetKernelOutput(&tensor);
  return tensor;
}

Tensor reshaped(Tensor tensor, const Shape& shape) {
  static_cast<phi::DenseTensor&>(*tensor.impl()).Resize(common::make_ddim(shape));
  return tensor;
}

Glance::Glance(const Tensor& tensor) {
  struct Exposed : phi::DenseTensor {
    using DenseTensor::holder_;
  };
  static const auto kDense = blank_tensor().impl()->type_info();
  const phi::TensorBase* impl = tensor.impl().get();
  if (!impl || impl->type_info() != kDense) return;
  const auto* dense = static_cast<const phi::DenseTensor*>(impl);
  const phi::Allocation* memory = (dense->*&Exposed::holder_).get();
  meta = &dense->meta();
  const int64_t *sizes = meta->dims.Get(), *end = sizes + max(meta->dims.size(), 0);
  if (!memory || !memory->ptr() || std::find(sizes, end, 0) != end) return;
  data = static_cast<const char*>(memory->ptr()) + meta->offset;
  place = &memory->place();
}

// The same as `paddle::empty`, without the microsecond in which that looks up its kernel.
Tensor allocate(const Shape& shape, DataType dtype, const paddle::Place& place) {
  // Paddle 2.6 takes an output without memory for a missing one.
  if (count_of(shape) == 0) return reshaped(allocate({1}, dtype, place), shape);
  Tensor tensor = reshaped(blank_tensor(), shape);
  const auto* context = paddle::experimental::DeviceContextPool::Instance().Get(place);
  void* data = context->phi::DeviceContext::Alloc(tensor.impl().get(), dtype);
  if (place.GetType() == phi::AllocationType::CPU) prefer_huge_pages(data, bytes_of(tensor));
  return tensor;
}

Tensors allocate(const Shapes& shapes, const Dtypes& dtypes, const paddle::Place& place) {
  Tensors tensors;
  for (size_t i = 0; i < shapes.size(); ++i)
    tensors.push_back(allocate(shapes[i], dtypes[i], place));
  return tensors;
}

bool overlap(const Tensor& a, const Tensor& b) {
  const auto a_begin = reinterpret_cast<uintptr_t>(data_of(a));
  const auto b_begin = reinterpret_cast<uintptr_t>(data_of(b));
  return a_begin < b_begin + bytes_of(b) && b_begin < a_begin + bytes_of(a);
}

Shape shape_token(const Shape& shape) {
  Shape token(shape.size() + 1, 0);
  std::copy(shape.begin(), shape.end(), token.begin() + 1);
  return token;
}

Shape shape_from_token(const Shape& token) { return Shape(token.begin() + 1, token.end()); }

bool is_too_large(const Shape& shape) {
  double count = 1;
  for (const int64_t size : shape) count *= max<int64_t>(size, 1);
  return count > int64_t{1} << 40;
}

}  // namespace pco
