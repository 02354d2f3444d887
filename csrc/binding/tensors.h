// Allocating Paddle tensors, and getting at their shapes and memory.
#pragma once

#include <ostream>

#include "core/broadcast.h"
#include "core/memory.h"
#include "core/numbers.h"
// Not paddle/extension.h, which takes twice as long to compile.
#include "paddle/phi/api/ext/op_meta_info.h"

namespace phi {
struct DenseTensorMeta;
}

namespace pco {

using paddle::DataType;
using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using Shapes = std::vector<Shape>;
using Dtypes = std::vector<DataType>;
using MaybeShape = paddle::optional<Shape>;
using MaybeDtype = paddle::optional<DataType>;
using MaybeTensor = paddle::optional<Tensor>;

// Some of the tensors of an op's list, or of their shapes.
template <typename T>
struct Span {
  const T* data = nullptr;
  int64_t size = 0;

  Span() = default;
  Span(const T* data, int64_t size) : data(data), size(size) {}
  Span(const std::vector<T>& list) : Span(list.data(), list.size()) {}

  explicit operator bool() const { return size > 0; }
  const T& operator[](int64_t i) const { return data[i]; }
  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  Span first(int64_t count) const { return {data, count}; }
  Span after(int64_t count) const { return {data + count, size - count}; }
};

// For checks that serve both shape inference and the op itself.
inline const Shape& shape_of(const Shape& shape) { return shape; }
inline Shape shape_of(const Tensor& tensor) { return tensor.shape(); }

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

// Paddle leaves a gradient undefined where nothing flowed into it.
inline bool is_given(const Tensor& grad) { return grad.defined() && grad.initialized(); }

bool overlap(const Tensor& a, const Tensor& b);

template <typename Device>
Tensor copy_of(Device device, const Tensor& tensor) {
  Tensor copy = allocate(tensor.shape(), tensor.dtype(), tensor.place());
  copy_bytes(device, data_of(copy), data_of(tensor), bytes_of(tensor));
  return copy;
}

// With the dtype and device of `like`.
template <typename Device>
Tensor zeros(Device device, const Shape& shape, const Tensor& like) {
  Tensor out = allocate(shape, like.dtype(), like.place());
  fill_zero(device, data_of(out), bytes_of(out));
  return out;
}

// A dense tensor without a shape or memory.
Tensor blank_tensor();

// Changes the shape of a tensor that nothing else refers to.
Tensor reshaped(Tensor tensor, const Shape& shape);

// A quick look at a tensor, for lists of hundreds. Paddle's accessors take several times as long.
struct Glance {
  explicit Glance(const Tensor&);
  explicit operator bool() const { return data; }

  const char* data = nullptr;  // Null unless the tensor is dense and has elements in memory.
  const phi::DenseTensorMeta* meta;
  const paddle::Place* place;
};

// In Paddle 2.6, asking a tensor that was never filled for its place throws.
bool has_place(const Tensor& tensor);

// The shape `[0, *shape]`. An empty tensor of it hands a shape to the backward pass without keeping
// the data alive. An attribute could not, since a static program may learn sizes only as it runs.
Shape shape_token(const Shape& shape);
Shape shape_from_token(const Shape& token);

// Whether a shape has more than 2^40 elements. That bounds the memory that a small input can ask
// for, and keeps counts of bytes from overflowing. Empty and unknown axes count as 1.
bool is_too_large(const Shape& shape);

// Paddle's stream on the current GPU.
void* current_stream(const Tensor& tensor);

// Reads one value from the device's memory, and so waits for the device.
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

}  // namespace pco
