// What every *_op.cc includes to register its ops. The wrappers here stand between Paddle and an
// op's functions, and deal with the ways in which Paddle's machinery would break those.
//
// Rules that Paddle imposes on a binding:
// - Raise through `Op::fail`, and register shape functions with PCO_INFER_SHAPES. Other exceptions
//   abort the process in some modes.
// - Register every function with PCO_KERNEL. It converts pinned inputs and oneDNN layouts, copies
//   an input that overlaps one being updated, and raises for a freed graph or a failed allocation.
// - Create outputs with `allocate`: Paddle 2.6 rejects a plain empty tensor.
// - An empty tensor for an optional input may arrive as if it had been omitted.
// - Put the differentiable output first: `paddle.grad` cannot stop at any other.
// - An op with lists takes all its differentiable inputs as one list, because a grad op with a list
//   among several outputs fails in static programs. See moe/experts/experts_inputs.h.
// - A double grad op returns a gradient for each forward output that the grad op takes, or dygraph
//   silently stops there. Register it with PCO_DOUBLE_GRAD_KERNEL, or a third derivative is zero.
// - Launch none of Paddle's kernels, which each add a pass over memory. The exception is `matmul`
//   with its casts, in products.cc, under a `BlasOnStream`.
#pragma once

#include "binding/op.h"

namespace pco {

// Calls an op's function with inputs that it can read as plain arrays, and raises for failures that
// would otherwise end the process. The function updates its first `n_updated` inputs.
void run_kernel(const Op&, paddle::KernelFunc, size_t n_updated, paddle::CustomOpKernelContext*);

template <typename Result, typename... Parameters>
constexpr size_t count_updated(Result (*)(Parameters...)) {
  return (std::is_same_v<Parameters, Tensor&> + ... + 0);
}

template <const Op& kOp, auto kFunction>
void kernel(paddle::CustomOpKernelContext* context) {
  run_kernel(kOp, paddle::KernelFuncImpl<decltype(kFunction), kFunction>::Compute,
             count_updated(kFunction), context);
}

// For a double grad op, whose `count` inputs from `first` on are the gradients that it maps.
void refuse_third_derivative(const Op&, paddle::CustomOpKernelContext&, int first, int count);

template <const Op& kOp, auto kFunction, int kFirst, int kCount>
void double_grad_kernel(paddle::CustomOpKernelContext* context) {
  kernel<kOp, kFunction>(context);
  refuse_third_derivative(kOp, *context, kFirst, kCount);
}

// Stores an error that was met while an op was added to a static program. Python then raises it.
void defer_error(const char* message);
// This thread's deferred error, or an empty string. Taking it clears it.
std::string take_deferred_error();

// The shape inference of an op with `kOutputs` outputs. An exception from it would abort Paddle 3
// while it builds a program, so the error is deferred. The op raises it again if it is run.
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

template <const Op& kOp, typename Input = Tensor>
Tensors refuse_double_grad(const Input&) {
  kOp.fail("second derivatives are not implemented");
}

inline Shapes same_shape(const Shape& shape) { return {shape}; }
inline Shapes first_shape(const Shapes& shapes) { return {shapes.at(0)}; }

}  // namespace pco

#define PCO_KERNEL(op, function) (pco::kernel<op, function>)
#define PCO_DOUBLE_GRAD_KERNEL(op, function, first, count) \
  (pco::double_grad_kernel<op, function, first, count>)

// Without a double grad op, Paddle silently takes a second derivative for zero.
#define PCO_REFUSE_DOUBLE_GRAD(name, op, input, output)         \
  PD_BUILD_DOUBLE_GRAD_OP(name)                                 \
      .Inputs({paddle::Grad(paddle::Grad(input))})              \
      .Outputs({paddle::Grad(paddle::Grad(output))})            \
      .SetKernelFn(PCO_KERNEL(op, pco::refuse_double_grad<op>)) \
      .SetInferShapeFn(PD_INFER_SHAPE(pco::same_shape))

// The same for an op that takes its differentiable inputs as a list named "Operands".
#define PCO_REFUSE_DOUBLE_GRAD_OF_LIST(name, op)                               \
  PD_BUILD_DOUBLE_GRAD_OP(name)                                                \
      .Inputs({paddle::Grad(paddle::Grad(paddle::Vec("Operands")))})           \
      .Outputs({paddle::Grad(paddle::Grad("Out"))})                            \
      .SetKernelFn(pco::kernel<op, pco::refuse_double_grad<op, pco::Tensors>>) \
      .SetInferShapeFn(PD_INFER_SHAPE(pco::first_shape))

#define PCO_INFER_SHAPES(function, n_output) \
  PD_INFER_SHAPE(pco::Inference<function, n_output>::shapes)
