// Grouped products for the bindings: on tensor cores where the GPU has them, and otherwise by
// Paddle's BLAS or a CPU kernel, with one call for each expert that has rows.
#pragma once

#include <functional>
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

template <typename Element>
Stack<Element> stack_of(const std::vector<Element>& list, int64_t skipped = 0) {
  return {list.data() + skipped, static_cast<int64_t>(list.size()) - skipped};
}

// Checks that a stack has an array of `shape` for each expert, and returns that shape with the
// kUnknown sizes filled in. `expected` is how a message calls it, such as "hidden, width".
Shape check_stack(const Op&, const char* name, Stack<Shape>, int64_t n_expert, const Shape& shape,
                  const char* expected);

Shapes shapes_of(const Tensors&);

// The dtype in which Paddle's BLAS multiplies a tensor. On the CPU it takes no 16-bit floats.
DataType blas_dtype(const Tensor&);

// A matrix of the dtype and device of `like`, as a tensor of its `blas_dtype`.
Tensor blas_operand(const Tensor& like, const void* data, int64_t n_row, int64_t n_column);

// The products of one call of an op, which share their groups, dtype and device.
template <typename Device>
class Products {
 public:
  Products(const Op&, Device, const Argument& like, const gemm::Groups&, bool only_plain,
           FirstInvalid = {});

  // Checks that the arrays have the dtype and device of `like`. They are for `multiply`, or for
  // another kernel that runs on a GPU even without tensor cores.
  gemm::Matrices matrices(const char* name, Stack<Tensor>, bool for_gpu_kernel = false);

  // A product of `a` [rows, depth] and `b`, which writes `out` as it is.
  gemm::Product product(gemm::Form, const Tensor& a, const gemm::Matrices& b, Tensor& out) const;
  // With BLAS on a GPU, the first one waits for the counts.
  void multiply(const gemm::Product&);

  // Gives each expert the transpose of its rows of `a` times its rows of `b`. If the gradients
  // are of `rank` 1, only the first column of `a` counts.
  void weight_grad(const Tensor& a, const void* b, Stack<Tensor> grads, int rank = 2);

  // It also reports a count that does not fit, if no product has.
  void zero_rest(Tensor& matrix);

  // An uninitialized matrix with a row for each row of the groups.
  Tensor new_rows(int64_t width) const;

 protected:
  // The experts' arrays at these addresses. A single one holds them all, `bytes` in sum.
  gemm::Matrices locate(std::vector<int64_t> addresses, int64_t bytes, bool for_gpu_kernel);

  // `locate` only queues a table (a `Matrices::index`), so that several can share one launch. This
  // copies the queued tables to the GPU. Call it before launching a kernel that reads one.
  void send_tables();

  // It is made when it is first needed.
  const gemm::Plan& plan(int tile_rows);

  // For each expert that has rows, gets each part of the result and runs the epilogue on it.
  using MultiplyPart = std::function<Tensor(int expert, gemm::Rows, int part)>;
  void multiply_each(const gemm::Product&, const MultiplyPart&);

  // An expert's rows of `a`, for Paddle's BLAS.
  Tensor rows_of(const gemm::Product&, gemm::Rows, int part) const;

  const Op& op_;
  Device device_;
  Argument like_;
  FloatType type_;
  gemm::Groups groups_;
  bool on_tensor_cores_ = false;
  Scratch scratch_;

 private:
  // How many tables fit in one block of scratch memory. Tables in a block are sent together.
  static constexpr int kTablesInABlock = 8;

  // Queues a table, and returns the GPU address that `send_tables` will copy it to.
  const int64_t* add_table(const std::vector<int64_t>& index);
  const gemm::Plan& any_plan() { return plans_.empty() ? plan(tile_rows_) : plans_.front(); }
  Tensor multiply_one(const gemm::Product&, int expert, gemm::Rows, int part) const;

  int tile_rows_;
  FirstInvalid invalid_;
  std::list<gemm::Plan> plans_;
  // For BLAS: each expert's rows, and each `Matrices::index`, on the host.
  std::vector<gemm::Rows> rows_;
  std::list<std::vector<int64_t>> indices_;
  // For a GPU kernel: the entries to send next, where they go, and how many fit there.
  std::vector<int64_t> unsent_;
  int64_t* tables_ = nullptr;
  size_t room_ = 0;
};

}  // namespace pco
