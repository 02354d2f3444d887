#include "quantization/operand.h"

namespace pco::quantization {
namespace {

template <typename Element>
std::vector<Stored> split(const Op& op, const std::string& name, const std::string& text,
                          Stack<Element> tensors) {
  const Description description = parse_description(op, text);
  const Storage storage(op, name, description);
  const int n_part = 1 + !storage.packed + storage.scheme.has_outer_scale;
  if (!tensors || tensors.n_tensor % n_part != 0) {
    op.fail(name, " must have ", n_part, " tensors for each matrix, but has ", tensors.n_tensor);
  }
  std::vector<Stored> found;
  found.reserve(tensors.n_tensor / n_part);
  for (const Element* own = tensors.first; own < tensors.first + tensors.n_tensor; own += n_part) {
    found.emplace_back(op, name, description, own[0], n_part > 1 ? own + 1 : nullptr,
                       n_part > 2 ? own + 2 : nullptr);
  }
  return found;
}

bool is_aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

gemm::Matrices one(const void* data) { return {static_cast<char*>(const_cast<void*>(data))}; }

}  // namespace

Shapes Operand::check_shapes(const Op& op, const char* name, const std::string& description,
                             Stack<Shape> tensors) {
  Shapes shapes;
  for (const Stored& stored : split(op, name, description, tensors)) shapes.push_back(stored.shape);
  return shapes;
}

Operand::Operand(const Op& op, const char* name, const std::string& description,
                 Stack<Tensor> tensors, const Argument& like)
    : op_(op), like_(like.tensor), tensors_(split(op, name, description, tensors)) {
  op.up_to_float32(like);
  for (int64_t i = 0; i < tensors.n_tensor; ++i)
    op.check_placement({like, {name, tensors.first[i]}});
}

bool Operand::fits_kernels() const {
  const Stored& first = tensors_[0];
  const ScaleType type = first.scheme.scale_type;
  const int scale_alignment = type == ScaleType::kE4M3 ? 2 : size_of(type);
  for (const Stored& stored : tensors_) {
    if (!stored.codes || !is_aligned(stored.codes, 16) ||
        !is_aligned(stored.scales, scale_alignment) || stored.outer_rows != first.outer_rows) {
      return false;
    }
  }
  return !first.packed && (width() | first.group_size) % kRun == 0;
}

Weights Operand::weights() const {
  const Stored& first = tensors_[0];
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  return {first.scheme.format,        first.scheme.scale_type,
          narrow(height()),           narrow(width()),
          narrow(first.group_size),   narrow(first.block_rows),
          narrow(first.row_groups()), narrow(first.outer_rows),
          one(first.codes),           one(first.scales),
          one(first.outer_scales)};
}

Tensor multiply(Cpu device, CpuProduct work) {
  Tensor result = allocate({work.n_row, work.weights.n_row}, DataType::FLOAT32, phi::CPUPlace());
  work.result = result.data<float>();
  Scratch scratch(result.place());
  multiply(device, work, scratch.take(scratch_bytes(device, work)));
  return result;
}

#ifdef PCO_WITH_GPU
void multiply(Gpu device, GpuProduct work, Method method, Scratch& scratch) {
  if (!is_aligned(work.a, 16)) {
    const int64_t n_row = work.sources ? work.n_token : work.epilogue.n_row;
    const int64_t bytes = n_row * work.depth * size_of(work.type);
    void* copy = scratch.take(bytes);
    copy_bytes(device, copy, work.a, bytes);
    work.a = copy;
  }
  multiply(device, work, method);
}
#endif

}  // namespace pco::quantization
