// Runs matrix products for the ops, with float or quantized weights. It takes the kernel that
// gemm/dispatch.h chooses. Without one, it dequantizes first, or calls Paddle's BLAS for each
// expert that has rows.
#pragma once

#include <list>

#include "binding/weight.h"
#include "gemm/dispatch.h"

namespace pco {

// The shape of a product's result, from that of its rows.
inline Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// A product whose `b` is a weight, which must outlive it.
struct WeightProduct : gemm::Product {
  const Weight<Tensor>* weights[2] = {};
  bool rounds_a = false;  // Whether `a` is still to be rounded to FP8.
};

// The products of one call of an op. They share their rows, and the dtype and device of `like`.
template <typename Device>
class Products {
 public:
  Products(const Op&, Device, const Argument& like, const gemm::Groups&, FirstInvalid = {});
  // Without groups: all the rows meet one matrix.
  Products(const Op&, Device, const Argument& like, int64_t n_row);

  // These two check a weight's dtype and device, and find its arrays. Its `shape` must be set. Call
  // them for all weights before multiplying, so that their addresses reach the GPU in one launch.
  // On the CPU, float32 rows may meet matrices of 16 bits.
  WeightProduct with(gemm::Form, const Weight<Tensor>&, const Weight<Tensor>& second_part = {});
  gemm::Arrays arrays(const Weight<Tensor>& biases);

  // For a kernel of the caller's: the arrays of float32 tensors, with a list's addresses on the
  // device.
  gemm::Arrays float32_arrays(const Weight<Tensor>&);

  bool has_gpu_kernel(const WeightProduct&) const;
  // Whether it runs on FP8 tensor cores. Its `a` may then be the result of an epilogue that
  // `may_be_fp8`.
  bool takes_fp8(const WeightProduct& product) const { return fp8_kernel(product); }

  // Whether the product may be given `sources`.
  bool can_gather(const WeightProduct&) const;
  // Whether it may be given a `low_rank`, with this `a`.
  bool can_add_low_rank(const Tensor& a, WeightProduct) const;

  // Returns the epilogue's output. With groups, Paddle's BLAS on a GPU waits for the counts.
  Tensor multiply(const Tensor& a, WeightProduct);

  // The same with groups, for a product whose `a` and `epilogue.out` have been set.
  void run(const WeightProduct&);

  // The product of `weight_grad`, without its `epilogue.out`. The matrices have these widths.
  WeightProduct transposed_times(const void* a, int64_t a_width, const void* b,
                                 int64_t b_width) const;

  // Gives each expert the transpose of its rows of `a` times its rows of `b`. If the gradients
  // are of `rank` 1, only the first column of `a` counts.
  void weight_grad(const Tensor& a, const void* b, Span<Tensor> grads, int rank = 2);

  // Without groups: the sum of the rows of `a`, as one row.
  Tensor sum_of_rows(const Tensor& a);

  // Zeroes the rows that belong to no expert. It also reports a count that does not fit, if no
  // product has.
  void zero_rest(Tensor& matrix);

  // An uninitialized matrix with a row for each row of the groups.
  Tensor new_rows(int64_t n_column) const;

 private:
  static constexpr bool kIsGpu = std::is_same_v<Device, Gpu>;

  // An `Arrays::index` on the host, and its copy on the GPU once a kernel has needed one.
  struct Table {
    std::vector<int64_t> steps;
    const int64_t* on_gpu = nullptr;
  };

  // Memory that one expert leaves to the next. On the CPU, allocating it shows in a decoding step.
  struct Spare {
    Tensor sums[2], scratch;
  };

  WeightProduct new_product(gemm::Form, int64_t m, int64_t n, int64_t k) const;
  gemm::Operand operand(const Weight<Tensor>&);
  gemm::Arrays arrays(const Weight<Tensor>&, DataType);
  gemm::Arrays locate(const Weight<Tensor>&, int position);
  const gemm::Plan& plan(int tile_m);
  const gemm::Plan& any_plan();
  gemm::Plan plan_for(const gemm::GpuKernel&, const gemm::Product&);

  const gemm::GpuKernel* fp8_kernel(WeightProduct) const;
  Tensor multiply_rounded(const Tensor& a, WeightProduct);

  // The GPU kernel for the product, or else for its dequantized weights, or null.
  const gemm::GpuKernel* final_kernel(WeightProduct) const;
  // Launches that, if there is one.
  bool launch(WeightProduct);
  void launch_dequantized(WeightProduct, const gemm::GpuKernel&);
  void dequantize_experts(const Weight<Tensor>&, int first, int end, const gemm::Arrays& to) const;
  void use_gpu_table(gemm::Arrays&);
  std::optional<WeightProduct> without_order(const WeightProduct&) const;

  // Whether a dequantized product without groups runs as one group, on the dense kernels. Paddle's
  // BLAS is faster in float32, but in 16 bits it rounds partial sums.
  bool has_dense_kernels() const;
  Products as_one_group() const;

  void multiply_each(const WeightProduct&);
  Tensor sums(const WeightProduct&, int expert, gemm::Rows, int part, Spare&) const;
  Tensor dequantized(const Weight<Tensor>&, int expert, DataType) const;
  Tensor finished(gemm::Product, const Tensor& sums) const;
  Tensor blas(const Tensor& a, const Tensor& b, bool transposes_a, bool transposes_b) const;
  Tensor cast(const Tensor&, DataType) const;
  Tensor for_blas(const void* matrix, DataType, int64_t n_row, int64_t n_column) const;

  const Op& op_;
  Device device_;
  Argument like_;
  FloatType type_;
  DataType blas_dtype_;  // Float32, where Paddle's BLAS does not take the 16-bit type.
  gemm::Groups groups_;
  bool is_grouped_ = true;
  FirstInvalid invalid_;
  Scratch scratch_;
  std::list<gemm::Plan> plans_;
  std::list<Table> tables_;
  std::vector<gemm::Rows> rows_;  // Each expert's, once they have been fetched for BLAS.
  bool follows_product_ = false;  // See `Product::follows_product`.
};

}  // namespace pco
