// For the bindings: the experts' matrices, float or quantized, and the grouped products with them.
#pragma once

#include "quantization/operand.h"

namespace pco::moe {

// As an op gets them. Quantized ones have a description, and are stored transposed.
template <typename Element>
struct GivenWeight {
  Stack<Element> tensors;
  const std::string* description = nullptr;
};

// As `check_stack` for matrices, whose `sizes` are always those of a float one.
Shape check_weight(const Op&, const char* name, GivenWeight<Shape>, int64_t n_expert,
                   const Shape& sizes, const std::string& rows, const std::string& columns);

// The `b` of a product, in one part or two.
struct Weight {
  gemm::Matrices floats[2];
  std::vector<quantization::Operand> quantized;
  int n_part = 0;
};

template <typename Device>
class WeightProducts : public Products<Device> {
 public:
  using Products<Device>::Products;
  using Products<Device>::multiply;

  // The second part may be absent.
  Weight weight(const char* name, GivenWeight<Tensor> first, GivenWeight<Tensor> second = {});

  // Whether a product of Form::kPlain with this weight may use `Product::sources`.
  bool can_gather(const Weight&) const;

  // For the epilogue of a product of Form::kPlain with this weight.
  gemm::Matrices bias(const char* name, Stack<Tensor> stack, const Weight& weight) {
    return this->matrices(name, stack, static_cast<bool>(method_for(weight)));
  }

  // With the weight in place of `Product::b`.
  void multiply(gemm::Product, const Weight&);

 private:
  static constexpr bool kIsGpu = std::is_same_v<Device, Gpu>;

  quantization::Method method_for(const Weight&) const;
  quantization::Weights locate_all(const quantization::Operand&);
  gemm::Matrices expand(const quantization::Operand&, Scratch&) const;
};

}  // namespace pco::moe
