// Grouped products for the bindings: on tensor cores where the GPU has them, and otherwise by
// Paddle's BLAS, with one call for each expert that has rows.
#pragma once

#include <list>

#include "binding/op.h"
#include "gemm/product.h"

namespace pco {

// An array for each expert, as part of an op's list of operands: one tensor with the experts on its
// first axis, or a tensor for each expert. It may be absent.
template <typename Element>
struct Stack {
  const Element* first = nullptr;
  int64_t n_tensor = 0;

  explicit operator bool() const { return n_tensor > 0; }
};

// Checks that a stack has an array of `shape` for each expert, and returns that shape with the
// kUnknown sizes filled in. `expected` is how a message calls it, such as "hidden, width".
Shape check_stack(const Op&, const char* name, Stack<Shape>, int64_t n_expert, const Shape& shape,
                  const char* expected);

Shapes shapes_of(const Tensors&);

// The products of one call of an op, which share their groups, dtype and device.
template <typename Device>
class Products {
 public:
  // With BLAS on a GPU, this waits for the counts.
  Products(const Op&, Device, const Argument& like, const gemm::Groups&, bool only_plain,
           FirstInvalid = {});

  // Whether `Product::sources` may be used.
  bool can_gather() const { return on_tensor_cores_; }

  // Checks that the arrays have the dtype and device of `like`.
  gemm::Matrices matrices(const char* name, Stack<Tensor>);

  // A product of `a` [rows, depth] and `b`, which writes `out` as it is.
  gemm::Product product(gemm::Form, const Tensor& a, const gemm::Matrices& b, Tensor& out) const;
  void multiply(const gemm::Product&) const;

  // Gives each expert the transpose of its rows of `a` times its rows of `b`. If the gradients
  // are of `rank` 1, only the first column of `a` counts.
  void weight_grad(const Tensor& a, const void* b, Stack<Tensor> grads, int rank = 2);

  void zero_rest(Tensor& matrix) const;

  // An uninitialized matrix with a row for each row of the groups.
  Tensor new_rows(int64_t width) const;

 private:
  void multiply_by_blas(const gemm::Product&, int expert) const;

  const Op& op_;
  Device device_;
  Argument like_;
  FloatType type_;
  int64_t n_row_;
  bool on_tensor_cores_ = false;
  Scratch scratch_;
  gemm::Plan plan_;
  // For BLAS: each expert's rows, and each `Matrices::index`, on the host.
  std::vector<gemm::Rows> rows_;
  std::list<std::vector<int64_t>> indices_;
};

}  // namespace pco
