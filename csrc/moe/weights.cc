#include "moe/weights.h"

#include "paddle/extension.h"

namespace pco::moe {

using gemm::Form;
using quantization::Method;
using quantization::Operand;
using quantization::Stored;

Shape check_weight(const Op& op, const char* name, GivenWeight<Shape> weight, int64_t n_expert,
                   const Shape& sizes, const std::string& rows, const std::string& columns) {
  if (!weight.description) {
    return check_stack(op, name, weight.tensors, n_expert, sizes, (rows + ", " + columns).c_str());
  }
  const Shapes shapes = Operand::check_shapes(op, name, *weight.description, weight.tensors);
  const Shape found = check_stack(op, name, stack_of(shapes), n_expert, {sizes[1], sizes[0]},
                                  (columns + ", " + rows).c_str());
  return {found[1], found[0]};
}

template <typename Device>
Weight WeightProducts<Device>::weight(const char* name, GivenWeight<Tensor> first,
                                      GivenWeight<Tensor> second) {
  Weight result;
  for (const GivenWeight<Tensor>& part : {first, second}) {
    if (!part.tensors) break;
    if (part.description) {
      result.quantized.emplace_back(this->op_, name, *part.description, part.tensors, this->like_);
    } else {
      result.floats[result.n_part] = this->matrices(name, part.tensors);
    }
    ++result.n_part;
  }
  return result;
}

namespace {

bool fits_kernels(const Weight& weight) {
  const auto& parts = weight.quantized;
  return !parts.empty() && parts.front().fits_kernels() && parts.back().fits_kernels();
}

}  // namespace

template <typename Device>
Method WeightProducts<Device>::method_for(const Weight& weight) const {
  if constexpr (kIsGpu) {
    if (fits_kernels(weight)) {
      return choose_method(this->device_, weight.quantized[0].weights(), this->type_,
                           this->groups_.n_row, this->groups_.n_expert);
    }
  }
  return {};
}

template <typename Device>
bool WeightProducts<Device>::can_gather(const Weight& weight) const {
  const Method method = method_for(weight);
  return method ? method.kernel != Method::kSm90 : this->on_tensor_cores_;
}

template <typename Device>
quantization::Weights WeightProducts<Device>::locate_all(const Operand& operand) {
  const Stored& first = operand.tensors()[0];
  quantization::Weights weights = operand.weights();
  const auto locate = [&](const void* Stored::* field, int64_t bytes) {
    std::vector<int64_t> addresses;
    for (const Stored& own : operand.tensors())
      addresses.push_back(reinterpret_cast<intptr_t>(own.*field));
    return this->locate(std::move(addresses), bytes, /*for_gpu_kernel=*/true);
  };
  weights.codes = locate(&Stored::codes, count_of(first.codes_shape()));
  weights.scales = locate(&Stored::scales, first.scales_shape()[0] * size_of(weights.scale_type));
  if (first.outer_scales) {
    const int64_t count = first.n_matrix() * first.height() / first.outer_rows;
    weights.outer_scales = locate(&Stored::outer_scales, count * sizeof(quantization::OuterScale));
  }
  return weights;
}

// All the matrices, as a stacked float weight.
template <typename Device>
gemm::Matrices WeightProducts<Device>::expand(const Operand& operand, Scratch& scratch) const {
  const int n_expert = this->groups_.n_expert;
  const int64_t step = operand.height() * operand.width() * size_of(this->type_);
  char* const base = static_cast<char*>(scratch.take(n_expert * step));
  if constexpr (kIsGpu) {
    for (size_t i = 0; base && i < operand.tensors().size(); ++i) {
      const Stored& own = operand.tensors()[i];
      dequantize_transposed(this->device_, own.layout(), quantization::Codec(own.scheme.format),
                            this->type_, base + i * step);
    }
  }
  return {base, step, nullptr, n_expert - 1};
}

template <typename Device>
void WeightProducts<Device>::multiply(gemm::Product work, const Weight& weight) {
  work.n_part = weight.n_part;
  if (weight.quantized.empty() || !work.epilogue.out.base) {
    std::copy_n(weight.floats, weight.n_part, work.b);
    return multiply(work);
  }
  work.follows_product = false;
  const Device device = this->device_;
  const bool is_direct = work.form == Form::kPlain && fits_kernels(weight);
  Method method = is_direct ? method_for(weight) : Method{};
  quantization::GpuProduct direct{work};
  for (int part = 0; part < weight.n_part && (method || (is_direct && !kIsGpu)); ++part) {
    direct.weights[part] = locate_all(weight.quantized[part]);
  }
  if constexpr (kIsGpu) {
    Scratch scratch(this->like_.tensor.place());
    if (method) {
      if (method.kernel == Method::kSm90 &&
          !(direct.weights[0].codes.fit_tensor_map() && direct.weights[1].codes.fit_tensor_map())) {
        method = {Method::kMma, gemm::Plan::kFewRows};
      }
      this->send_tables();
      direct.plan = this->plan(method.tile_rows);
      return quantization::multiply(device, direct, method, scratch);
    }
    if (this->on_tensor_cores_) {
      for (int part = 0; part < weight.n_part; ++part)
        work.b[part] = expand(weight.quantized[part], scratch);
      return multiply(work);
    }
  }
  this->multiply_each(work, [&](int expert, gemm::Rows rows, int part) {
    if constexpr (!kIsGpu) {
      if (is_direct && is_worthwhile(device, direct.weights[part], rows.count)) {
        const int64_t offset = int64_t{rows.first} * work.depth * size_of(work.type);
        const char* x = static_cast<const char*>(work.a) + offset;
        return quantization::multiply(device,
                                      {direct.weights[part], expert, work.type, x, rows.count});
      }
    }
    return paddle::matmul(this->rows_of(work, rows, part),
                          weight.quantized[part].dequantized(device, expert), false,
                          work.form == Form::kPlain);
  });
}

template class WeightProducts<Cpu>;
#ifdef PCO_WITH_GPU
template class WeightProducts<Gpu>;
#endif

}  // namespace pco::moe
