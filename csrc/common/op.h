// What the op.cc files share: errors, argument checks, allocation and the choice of device.
// Kernels never include this.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>

#include "common/broadcast.h"
#include "common/memory.h"
#include "common/numbers.h"
// Not paddle/extension.h, which takes twice as long to compile.
#include "paddle/phi/api/ext/op_meta_info.h"

namespace pco {

using paddle::DataType;
using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using Shapes = std::vector<Shape>;
using Dtypes = std::vector<DataType>;
using MaybeShape = paddle::optional<Shape>;
using MaybeTensor = paddle::optional<Tensor>;

// While a static program is built, a size that is not yet known.
constexpr int64_t kUnknown = -1;

// The number of elements, or kUnknown.
int64_t count_of(const Shape& shape);

inline bool may_equal(int64_t a, int64_t b) { return a == b || a < 0 || b < 0; }

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

// An uninitialized tensor, which may be empty.
Tensor allocate(const Shape& shape, DataType dtype, const paddle::Place& place);

Tensors allocate(const Shapes& shapes, const Dtypes& dtypes, const paddle::Place& place);

// Memory from Paddle's allocator for the length of a call.
class Scratch {
 public:
  explicit Scratch(const paddle::Place& place) : place_(place) {}

  void* take(int64_t bytes) {
    if (bytes == 0) return nullptr;
    return blocks_.emplace_back(allocate({bytes}, DataType::UINT8, place_)).data();
  }

  // Calls `plan(arena)` once to measure, and again with that much memory.
  template <typename Plan>
  auto lay_out(Plan plan) {
    Arena measure;
    plan(measure);
    Arena arena(take(measure.used()));
    return plan(arena);
  }

 private:
  paddle::Place place_;
  Tensors blocks_;
};

// Null for an empty tensor, which may have no memory to ask about.
inline const void* data_of(const Tensor& t) { return t.numel() == 0 ? nullptr : t.data(); }
inline void* data_of(Tensor& t) { return t.numel() == 0 ? nullptr : t.data(); }

inline const int64_t* int64s(const Tensor& t) { return static_cast<const int64_t*>(data_of(t)); }
inline int64_t* int64s(Tensor& t) { return static_cast<int64_t*>(data_of(t)); }

inline int64_t bytes_of(const Tensor& t) { return t.numel() * phi::SizeOf(t.dtype()); }

bool overlap(const Tensor& a, const Tensor& b);

template <typename Device>
Tensor copy_of(Device device, const Tensor& tensor) {
  Tensor copy = allocate(tensor.shape(), tensor.dtype(), tensor.place());
  copy_bytes(device, data_of(copy), data_of(tensor), bytes_of(tensor));
  return copy;
}

// An input, or a copy of it if writing `out` would change it.
template <typename Device>
Tensor apart_from(Device device, const Tensor& input, const Tensor& out) {
  return overlap(input, out) ? copy_of(device, input) : input;
}

// The shape `[0, *shape]`. An empty tensor of it hands a shape to the backward pass without keeping
// the data alive. An attribute could not, since a static program may learn sizes only as it runs.
Shape shape_token(const Shape& shape);
Shape shape_from_token(const Shape& token);

// Paddle's stream on the current GPU.
void* current_stream(const Tensor& tensor);

// One value from the device's memory. Waits for the device.
template <typename T, typename Device>
T fetch(Device device, const T* address) {
  T value;
  copy_to_host(device, &value, address, sizeof(T));
  return value;
}

template <typename Device>
int64_t fetch(Device device, Integers array, int64_t index) {
  int64_t value;
  array.visit([&](auto* data) { value = fetch(device, data + index); });
  return value;
}

// Expert ids are ranked as 32-bit keys.
constexpr int64_t kMostExperts = INT32_MAX;

struct Argument {
  const char* name;
  const Tensor& tensor;
};

// An op as its error messages name it.
class Op {
 public:
  constexpr explicit Op(const char* name) : name_(name) {}

  // Raises ValueError in every mode. Paddle's PD_CHECK and standard exceptions can abort.
  template <typename... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    (message << ... << parts);
    raise_value_error(message.str());
  }

  void check_shape(const char* name, const Shape& shape, const Shape& expected) const;
  void check_gradient(const Tensor& grad, const Shape& shape, DataType dtype) const;
  void check_rank(const char* name, const Shape& shape) const;
  Shape broadcast(const char* a_name, const Shape& a, const char* b_name, const Shape& b) const;

  // Python has raised TypeError by now. These guard the kernels against any other caller.
  void check_dtype(const Argument& argument, DataType expected) const;
  FloatType float_type(const Argument& argument) const;
  FloatType up_to_float32(const Argument& argument) const;
  Floats floats(const Argument& argument) const;
  Integers integers(const Argument& argument) const;

  // The position of `value` in `names`.
  int choose(const char* name, const std::string& value,
             std::initializer_list<const char*> names) const;

  // Checks that the arguments are dense and share a device, then calls `body` with its tag.
  template <typename Body>
  void run(std::initializer_list<Argument> arguments, Body body) const {
    check_placement(arguments);
    const Tensor& first = arguments.begin()->tensor;
    if (first.is_cpu()) return body(Cpu{});
#ifdef PCO_WITH_GPU
    try {
      const GpuScope scope(first.place().GetDeviceId());
      body(Gpu{current_stream(first)});
    } catch (const DeviceError& error) {
      raise_device_error(error.what());
    }
#endif
  }

  // To call before the first launch of an op that will wait for the device to validate.
  template <typename Device>
  void check_can_wait(Device device) const {
    if (is_capturing(device)) fail("pass validate=False while a CUDA graph is being captured");
  }

  // Calls `body(bad_from_end)`, and returns the first of `count` positions that it reported there
  // as bad, by an `atomic_max` of `count - position`, or -1. Unless it validates, that is a null
  // pointer.
  template <typename Device, typename Body>
  int64_t find_bad(Device device, bool validate, const paddle::Place& place, int64_t count,
                   Body body) const {
    if (!validate) return body(nullptr), -1;
    check_can_wait(device);
    Scratch scratch(place);
    auto* bad_from_end = static_cast<int64_t*>(scratch.take(sizeof(int64_t)));
    fill_zero(device, bad_from_end, sizeof(int64_t));
    body(bad_from_end);
    const int64_t from_end = fetch(device, bad_from_end);
    return from_end > 0 ? count - from_end : -1;
  }

  // The same for a body that ranks expert ids, and raises for a bad one. `index_of` maps its
  // position to its index in `ids`.
  template <typename Device, typename Body, typename IndexOf>
  void validate_ids(Device device, bool validate, const Argument& ids, int64_t n_expert, Body body,
                    IndexOf index_of) const {
    const int64_t bad = find_bad(device, validate, ids.tensor.place(), ids.tensor.numel(), body);
    if (bad < 0) return;
    const int64_t index = index_of(bad);
    fail(ids.name, " must hold ids from -1 to ", n_expert - 1, ", but element ", index, " is ",
         fetch(device, integers(ids), index));
  }

  template <typename Device, typename Body>
  void validate_ids(Device device, bool validate, const Argument& ids, int64_t n_expert,
                    Body body) const {
    validate_ids(device, validate, ids, n_expert, body, [](int64_t position) { return position; });
  }

 private:
  [[noreturn]] void raise_value_error(const std::string& message) const;
  [[noreturn]] void raise_device_error(const char* message) const;
  void check_placement(std::initializer_list<Argument> arguments) const;

  const char* name_;
};

// Notes why the op that is being added to a static program is wrong, for Python to raise.
void defer_error(const char* message);

// The shape inference of an op with `kOutputs` outputs. An exception that left it would abort
// Paddle 3 while it builds a program, so it is deferred. The kernel meets the same one when it
// runs.
template <auto kInfer, int kOutputs>
struct Inference;

template <typename... Arguments, Shapes (*kInfer)(Arguments...), int kOutputs>
struct Inference<kInfer, kOutputs> {
  static Shapes shapes(Arguments... arguments) {
    try {
      return kInfer(arguments...);
    } catch (const std::exception& error) {
      defer_error(error.what());
      return Shapes(kOutputs, Shape{0});
    }
  }
};

template <const Op& kOp>
Tensors refuse_double_grad(const Tensor&) {
  kOp.fail("second derivatives are not implemented");
}

inline Shapes same_shape(const Shape& shape) { return {shape}; }

}  // namespace pco

// Without a double grad op, Paddle silently takes a second derivative for zero.
#define PCO_REFUSE_DOUBLE_GRAD(name, op, input, output)    \
  PD_BUILD_DOUBLE_GRAD_OP(name)                            \
      .Inputs({paddle::Grad(paddle::Grad(input))})         \
      .Outputs({paddle::Grad(paddle::Grad(output))})       \
      .SetKernelFn(PD_KERNEL(pco::refuse_double_grad<op>)) \
      .SetInferShapeFn(PD_INFER_SHAPE(pco::same_shape))

#define PCO_INFER_SHAPES(function, n_output) \
  PD_INFER_SHAPE(pco::Inference<function, n_output>::shapes)
