// What the op.cc files share: errors, argument checks, allocation and the choice of device.
// Kernels never include this.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>

#include "common/broadcast.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "paddle/extension.h"

namespace pco {

using paddle::DataType;
using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using Shapes = std::vector<Shape>;
using Dtypes = std::vector<DataType>;

// While a static program is built, a size that is not yet known.
constexpr int64_t kUnknown = -1;

// The number of elements, or kUnknown.
int64_t count_of(const Shape& shape);

inline bool may_equal(int64_t a, int64_t b) { return a == b || a < 0 || b < 0; }

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

// An uninitialized tensor, which may be empty.
Tensor allocate(const Shape& shape, DataType dtype, const paddle::Place& place);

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

inline int64_t bytes_of(const Tensor& t) { return t.numel() * phi::SizeOf(t.dtype()); }

bool overlap(const Tensor& a, const Tensor& b);

// The shape `[0, *shape]`. An empty tensor of it hands a shape to the backward pass without keeping
// the data alive. An attribute could not, since a static program may learn sizes only as it runs.
Shape shape_token(const Shape& shape);
Shape shape_from_token(const Shape& token);

// Paddle's stream on the current GPU.
void* current_stream(const Tensor& tensor);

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

  void check_rank(const char* name, const Shape& shape) const;
  Shape broadcast(const char* a_name, const Shape& a, const char* b_name, const Shape& b) const;

  // Python has raised TypeError by now. These guard the kernels against any other caller.
  void check_dtype(const Argument& argument, DataType expected) const;
  FloatType float_type(const Argument& argument) const;
  Integers integers(const Argument& argument) const;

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

// One value from the device's memory. Waits for the device.
template <typename T, typename Device>
T fetch(Device device, const T* address) {
  T value;
  copy_to_host(device, &value, address, sizeof(T));
  return value;
}

}  // namespace pco

#define PCO_INFER_SHAPES(function, n_output) \
  PD_INFER_SHAPE(pco::Inference<function, n_output>::shapes)
