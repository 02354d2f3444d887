// For the bindings: the quantized weight of a product, and its products without experts.
#pragma once

#include "binding/products.h"
#include "quantization/product.h"
#include "quantization/stored.h"

namespace pco::quantization {

// A matrix, a tensor that stacks one for each expert, or a list of matrices that share their
// description. In `tensors`, each has its codes, and then those of its scales and outer scales that
// the description calls for.
class Operand {
 public:
  // Checks the shapes, and returns that of each quantized tensor.
  static Shapes check_shapes(const Op&, const char* name, const std::string& description,
                             Stack<Shape> tensors);

  // It also checks the dtypes, and that the tensors are on the device of `like`.
  Operand(const Op&, const char* name, const std::string& description, Stack<Tensor> tensors,
          const Argument& like);

  const std::vector<Stored>& tensors() const { return tensors_; }
  int64_t height() const { return tensors_[0].height(); }
  int64_t width() const { return tensors_[0].width(); }

  // Whether `Weights` can describe it.
  bool fits_kernels() const;
  // With the addresses of the first matrix.
  Weights weights() const;

  // An expert's matrix, in the `blas_dtype` of `like`. It must not be empty.
  template <typename Device>
  Tensor dequantized(Device device, int expert) const {
    Tensor out = allocate({height(), width()}, blas_dtype(like_), like_.place());
    const bool is_list = tensors_.size() > 1;
    const FloatType type = op_.float_type({"x", out});
    dequantize(device, tensors_[is_list ? expert : 0].rows(is_list ? 0 : expert * height(),
                                                           height(), type, out.data()));
    return out;
  }

 private:
  const Op& op_;
  const Tensor& like_;
  std::vector<Stored> tensors_;
};

// The `result` of a `CpuProduct` whose other fields are given.
Tensor multiply(Cpu, CpuProduct);

// Copies `a` to `scratch` first if it is not aligned.
void multiply(Gpu, GpuProduct, Method, Scratch& scratch);

}  // namespace pco::quantization
