#include "binding/register.h"

#include <new>
#include <utility>

#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"

namespace pco {
namespace {

thread_local std::string deferred_error;

// A backward pass frees the tensors that an op saved. On a second one, Paddle raises for its own
// ops, but calls a custom grad op with those inputs missing and the others moved up.
void check_inputs_are_saved(const Op& op, paddle::CustomOpKernelContext& context) {
  for (const auto& [begin, end] : context.InputRange()) {
    if (begin < end) continue;
    PADDLE_THROW(phi::errors::PreconditionNotMet(
        "%s: an earlier backward pass has freed the tensors that this one needs. To go through a "
        "graph twice, pass retain_graph=True the first time.",
        op.name()));
  }
}

// Where a pinned tensor, such as a DataLoader's batch, is used: on the device of the other inputs.
// If all are pinned, on the current GPU, as in Paddle's own ops.
paddle::Place place_for_pinned(const Tensors& inputs) {
  for (const Tensor& input : inputs) {
    if (Glance(input) && !input.is_gpu_pinned()) return input.place();
  }
#ifdef PCO_WITH_GPU
  return phi::GPUPlace(current_gpu());
#else
  return phi::CPUPlace();
#endif
}

// Puts converted copies in place of an op's inputs for a scope. They must not stay there, because a
// static program uses the same context for every run.
class PlainInputs {
 public:
  explicit PlainInputs(Tensors& inputs) : inputs_(inputs) {}

  ~PlainInputs() {
    for (auto saved = originals_.rbegin(); saved != originals_.rend(); ++saved) {
      inputs_[saved->first].set_impl(saved->second.impl());
    }
  }

  void convert(const Op& op, size_t n_updated) {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Tensor& input = inputs_[i];
      const Glance dense(input);
      if (!dense) continue;
      if (dense.place->GetType() == phi::AllocationType::GPUPINNED) {
        replace(i, input.copy_to(place_for_pinned(inputs_), /*blocking=*/true));
      } else if (dense.meta->layout == phi::DataLayout::ONEDNN) {
        // The CPU predictor hands on oneDNN's blocked layouts. Any built-in op reorders them.
        replace(i, paddle::experimental::assign(input));
      } else if (i >= n_updated && overlaps_any(input, n_updated)) {
        // The op would read some of this input after it has overwritten it.
        op.run({{"an input", input}}, [&](auto device) { replace(i, copy_of(device, input)); });
      }
    }
  }

  // Gives the original of each updated input that was replaced its new values.
  void write_back(size_t n_updated) {
    for (auto& [i, original] : originals_) {
      if (i < n_updated) original.copy_(inputs_[i], original.place(), /*blocking=*/true);
    }
  }

 private:
  bool overlaps_any(const Tensor& input, size_t n_updated) const {
    for (size_t i = 0; i < n_updated; ++i) {
      if (Glance(inputs_[i]) && overlap(input, inputs_[i])) return true;
    }
    return false;
  }

  void replace(size_t i, const Tensor& copy) {
    originals_.emplace_back(i, Tensor(inputs_[i].impl()));
    inputs_[i].set_impl(copy.impl());
  }

  Tensors& inputs_;
  std::vector<std::pair<size_t, Tensor>> originals_;
};

}  // namespace

void run_kernel(const Op& op, paddle::KernelFunc function, size_t n_updated,
                paddle::CustomOpKernelContext* context) {
  check_inputs_are_saved(op, *context);
  try {
    PlainInputs inputs(*context->AllMutableInput());
    inputs.convert(op, n_updated);
    function(context);
    inputs.write_back(n_updated);
  } catch (const std::bad_alloc&) {
    PADDLE_THROW(phi::errors::ResourceExhausted("%s: out of host memory", op.name()));
  }
}

void defer_error(const char* message) { deferred_error = message; }

std::string take_deferred_error() { return std::exchange(deferred_error, ""); }

}  // namespace pco
