#include "common/op.h"

#include <algorithm>
#include <utility>

#include "common/op_limits.h"
#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"

namespace pco {
namespace {

#ifdef PCO_WITH_GPU
constexpr bool kHasGpu = true;
#else
constexpr bool kHasGpu = false;
#endif

thread_local std::string deferred_error;

phi::DenseTensor& dense(const Tensor& tensor) {
  return static_cast<phi::DenseTensor&>(*tensor.impl());
}

// In Paddle 2.6, a tensor that was never filled has none.
bool has_place(const Tensor& tensor) {
  try {
    return tensor.place(), true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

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

Tensor allocate(const Shape& shape, DataType dtype, const paddle::Place& place) {
  if (count_of(shape) == 0) {
    // Paddle 2.6 takes an output without memory for a missing one.
    Tensor tensor = paddle::empty({1}, dtype, place);
    dense(tensor).Resize(common::make_ddim(shape));
    return tensor;
  }
  Tensor tensor = paddle::empty(shape, dtype, place);
  if (tensor.is_cpu()) prefer_huge_pages(tensor.data(), bytes_of(tensor));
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

void Op::check_shape(const char* name, const Shape& shape, const Shape& expected) const {
  if (!std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), may_equal)) {
    fail(name, " must have shape ", expected, ", but has ", shape);
  }
}

void Op::check_gradient(const Tensor& grad, const Shape& shape, DataType dtype) const {
  check_shape("the output gradient", grad.shape(), shape);
  check_dtype({"the output gradient", grad}, dtype);
}

void Op::check_rank(const char* name, const Shape& shape) const {
  if (shape.size() > kMaxRank) {
    fail(name, " must have at most ", kMaxRank, " axes, but has ", shape.size());
  }
}

Shape Op::broadcast(const char* a_name, const Shape& a, const char* b_name, const Shape& b) const {
  check_rank(a_name, a);
  check_rank(b_name, b);
  Shape shape(std::max(a.size(), b.size()));
  for (size_t back = 0; back < shape.size(); ++back) {
    const int64_t p = size_from_end(a, back), q = size_from_end(b, back);
    if (p != 1 && q != 1 && !may_equal(p, q)) {
      fail(a_name, " and ", b_name, " must broadcast, but have shapes ", a, " and ", b);
    }
    shape[shape.size() - 1 - back] = p == 1 ? q : q == 1 ? p : std::max(p, q);
  }
  if (is_too_large(shape)) {
    fail(a_name, " and ", b_name, " must broadcast to at most 2^40 elements, but have shapes ", a,
         " and ", b);
  }
  return shape;
}

void Op::check_dtype(const Argument& argument, DataType expected) const {
  if (argument.tensor.dtype() != expected) {
    fail(argument.name, " must be ", expected, ", but is ", argument.tensor.dtype());
  }
}

FloatType Op::float_type(const Argument& argument) const {
  switch (argument.tensor.dtype()) {
    case DataType::FLOAT16:
      return FloatType::kFloat16;
    case DataType::BFLOAT16:
      return FloatType::kBFloat16;
    case DataType::FLOAT32:
      return FloatType::kFloat32;
    case DataType::FLOAT64:
      return FloatType::kFloat64;
    default:
      fail(argument.name, " must be a float tensor, but is ", argument.tensor.dtype());
  }
}

FloatType Op::up_to_float32(const Argument& argument) const {
  const FloatType type = float_type(argument);
  if (type == FloatType::kFloat64) fail(argument.name, " cannot be float64");
  return type;
}

Floats Op::floats(const Argument& argument) const {
  return {const_cast<void*>(data_of(argument.tensor)), float_type(argument)};
}

int Op::choose(const char* name, const std::string& value,
               std::initializer_list<const char*> names) const {
  const auto found = std::find(names.begin(), names.end(), value);
  if (found == names.end()) fail(name, " cannot be '", value, "'");
  return found - names.begin();
}

Integers Op::integers(const Argument& argument) const {
  const DataType dtype = argument.tensor.dtype();
  if (dtype != DataType::INT32 && dtype != DataType::INT64) {
    fail(argument.name, " must be int32 or int64, but is ", dtype);
  }
  return {data_of(argument.tensor), dtype == DataType::INT64};
}

void Op::raise_value_error(const std::string& message) const {
  PADDLE_THROW(phi::errors::InvalidArgument("%s: %s", name_, message));
}

void Op::raise_device_error(const char* message) const {
  PADDLE_THROW(phi::errors::External("%s: the GPU reported: %s", name_, message));
}

void Op::check_placement(std::initializer_list<Argument> arguments) const {
  const Argument& first = *arguments.begin();
  for (const auto& [name, tensor] : arguments) {
    if (!tensor.defined() || !tensor.is_dense_tensor()) fail(name, " must be a dense tensor");
    const bool is_first = &tensor == &first.tensor;
    if (tensor.numel() != 0 ? !tensor.initialized() : is_first && !has_place(tensor)) {
      fail(name, " holds no data");
    }
    // Paddle gives an empty tensor no memory in some modes, and so no reliable place.
    if (tensor.numel() == 0 && !is_first) continue;
    if (tensor.place() != first.tensor.place()) {
      fail(name, " must be on ", first.tensor.place(), " like ", first.name, ", but is on ",
           tensor.place());
    }
  }
  if (!first.tensor.is_cpu() && !(kHasGpu && first.tensor.is_gpu())) {
    fail(first.name, " must be on ",
         kHasGpu ? "the CPU or a GPU" : "the CPU in this CPU-only build", ", but is on ",
         first.tensor.place());
  }
}

void defer_error(const char* message) { deferred_error = message; }

}  // namespace pco

// For _ops.py: this thread's deferred error, or an empty string. Taking it clears it.
extern "C" const char* pco_take_deferred_error() {
  thread_local std::string taken;
  taken = std::exchange(pco::deferred_error, "");
  return taken.c_str();
}
