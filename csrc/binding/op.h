// Errors, argument checks and the choice of device. Kernels never include this.
#pragma once

#include <initializer_list>
#include <sstream>
#include <string>

#include "binding/tensors.h"

namespace pco {

struct Argument {
  const char* name;
  const Tensor& tensor;
};

// An op's checks. Each message starts with the name that is given here.
class Op {
 public:
  constexpr explicit Op(const char* name) : name_(name) {}

  const char* name() const { return name_; }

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
  void check_size(const char* name, const Shape& shape) const;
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

  // Checks that the arguments are dense and share a device.
  void check_placement(std::initializer_list<Argument> arguments) const;

  // Does that, and then calls `body` with the device's tag.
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

  // An op that will wait for the device calls this before its first launch.
  template <typename Device>
  void check_can_wait(Device device) const {
    if (is_capturing(device)) fail("pass validate=False while a CUDA graph is being captured");
  }

  // Calls `body(FirstInvalid)`, and returns the lowest index that its kernels reported, or -1.
  // Without `validate` it returns -1 at once, and does not wait for the device.
  template <typename Device, typename Body>
  int64_t find_invalid(Device device, bool validate, const paddle::Place& place, Body body) const {
    if (!validate) return body(FirstInvalid{}), -1;
    check_can_wait(device);
    Scratch scratch(place);
    auto* slot = static_cast<int64_t*>(scratch.take(sizeof(int64_t)));
    fill_zero(device, slot, sizeof(int64_t));
    body(FirstInvalid{slot});
    return FirstInvalid::index_from(fetch(device, slot));
  }

 private:
  [[noreturn]] void raise_value_error(const std::string& message) const;
  [[noreturn]] void raise_device_error(const char* message) const;

  const char* name_;
};

}  // namespace pco
