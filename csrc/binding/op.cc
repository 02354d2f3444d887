#include "binding/op.h"

#include <algorithm>

#include "paddle/phi/core/enforce.h"

namespace pco {
namespace {

#ifdef PCO_WITH_GPU
constexpr bool kHasGpu = true;
#else
constexpr bool kHasGpu = false;
#endif

constexpr char kMissing[] = " is missing. If a PyLayer returned None for it, return zeros instead.";

}  // namespace

void Op::check_shape(const char* name, const Shape& shape, const Shape& expected) const {
  if (!std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), may_equal)) {
    fail(name, " must have shape ", expected, ", but has ", shape);
  }
}

void Op::check_gradient(const Tensor& grad, const Shape& shape, DataType dtype) const {
  if (!grad.defined()) fail("the output gradient", kMissing);
  check_shape("the output gradient", grad.shape(), shape);
  check_dtype({"the output gradient", grad}, dtype);
}

void Op::check_rank(const char* name, const Shape& shape) const {
  if (shape.size() > kMaxRank) {
    fail(name, " must have at most ", kMaxRank, " axes, but has ", shape.size());
  }
}

void Op::check_size(const char* name, const Shape& shape) const {
  if (is_too_large(shape)) fail(name, " must have at most 2^40 elements, but has shape ", shape);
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
    if (!tensor.defined()) fail(name, kMissing);
    if (!tensor.is_dense_tensor()) fail(name, " must be a dense tensor");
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

}  // namespace pco
