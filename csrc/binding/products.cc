#include "binding/products.h"

#include <numeric>

#include "paddle/extension.h"

namespace pco {

using gemm::Form;

Shape check_stack(const Op& op, const char* name, Stack<Shape> stack, int64_t n_expert,
                  const Shape& shape, const char* expected) {
  Shape found = shape;
  const bool is_list = stack.n_tensor > 1 || stack.first->size() == shape.size();
  for (int64_t i = 0; i < stack.n_tensor; ++i) {
    const Shape& given = stack.first[i];
    bool fits = given.size() == shape.size() + !is_list &&
                may_equal(is_list ? stack.n_tensor : given[0], n_expert);
    for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
      const int64_t size = given[axis + !is_list];
      fits = may_equal(size, found[axis]) && size <= gemm::kMaxSize;
      if (fits) found[axis] = max(found[axis], size);
    }
    if (fits) continue;
    std::ostringstream came;
    if (stack.n_tensor > 1)
      came << "is a list of " << stack.n_tensor << ", whose element " << i << " ";
    op.fail(name, " must hold [", expected, "] = ", found, " for each of ", n_expert,
            " experts (-1 is any size up to 2^30), but ", came.str(), "has shape ", given);
  }
  return found;
}

Shapes shapes_of(const Tensors& tensors) {
  Shapes shapes;
  shapes.reserve(tensors.size());
  for (const Tensor& tensor : tensors) shapes.push_back(tensor.shape());
  return shapes;
}

template <typename Device>
Products<Device>::Products(const Op& op, Device device, const Argument& like,
                           const gemm::Groups& groups, bool only_plain, FirstInvalid invalid)
    : op_(op),
      device_(device),
      like_(like),
      type_(op.float_type(like)),
      n_row_(groups.n_row),
      scratch_(like.tensor.place()) {
  if constexpr (std::is_same_v<Device, Gpu>)
    on_tensor_cores_ = gemm::has_tensor_cores(device, type_);
  if (!on_tensor_cores_ && is_capturing(device)) {
    op.fail("a CUDA graph can capture it only on Ampere and later GPUs, and not in float64");
  }
  plan_ = scratch_.lay_out([&](Arena& arena) { return gemm::Plan(groups, only_plain, arena); });
  gemm::plan(device, groups, plan_, invalid);
  if (on_tensor_cores_ || groups.n_expert == 0) return;
  rows_.resize(groups.n_expert);
  copy_to_host(device, rows_.data(), plan_.rows, rows_.size() * sizeof(gemm::Rows));
}

// The arrays of a list may lie anywhere. They are taken as slices of one huge tensor, whose step is
// the greatest common divisor of their distances.
template <typename Device>
gemm::Matrices Products<Device>::matrices(const char* name, Stack<Tensor> stack) {
  std::vector<int64_t> index(stack.n_tensor);
  for (int64_t i = 0; i < stack.n_tensor; ++i) {
    op_.check_placement({like_, {name, stack.first[i]}});
    op_.check_dtype({name, stack.first[i]}, like_.tensor.dtype());
    index[i] = reinterpret_cast<intptr_t>(data_of(stack.first[i]));
  }
  if (!stack || stack.first->numel() == 0) return {};
  const int64_t base = *std::min_element(index.begin(), index.end());
  gemm::Matrices result{reinterpret_cast<char*>(base)};
  if (stack.n_tensor == 1) {
    result.step = bytes_of(*stack.first) / plan_.n_expert;
    result.max_index = plan_.n_expert - 1;
    return result;
  }
  result.step = 256;  // What Paddle aligns tensors to. It also serves if all distances are 0.
  for (const int64_t address : index) result.step = std::gcd(result.step, address - base);
  for (int64_t& entry : index) {
    entry = (entry - base) / result.step;
    result.max_index = max(result.max_index, entry);
  }
  if constexpr (std::is_same_v<Device, Gpu>) {
    if (on_tensor_cores_) {
      auto* table = static_cast<int64_t*>(scratch_.take(index.size() * sizeof(int64_t)));
      copy_from_host(device_, table, index.data(), index.size());
      return result.index = table, result;
    }
  }
  result.index = indices_.emplace_back(std::move(index)).data();
  return result;
}

template <typename Device>
gemm::Product Products<Device>::product(Form form, const Tensor& a, const gemm::Matrices& b,
                                        Tensor& out) const {
  gemm::Product work{type_, form, static_cast<int>(a.shape().back()), 0, data_of(a), {b}};
  work.epilogue.out.base = static_cast<char*>(data_of(out));
  work.epilogue.width = out.shape().back();
  work.epilogue.n_row = n_row_;
  return work;
}

template <typename Device>
void Products<Device>::multiply(const gemm::Product& work) const {
  if (!work.epilogue.out.base) return;  // The result is empty.
  if constexpr (std::is_same_v<Device, Gpu>) {
    if (on_tensor_cores_) return gemm::multiply(device_, work, plan_);
  }
  for (int expert = 0; expert < plan_.n_expert; ++expert) multiply_by_blas(work, expert);
}

template <typename Device>
void Products<Device>::multiply_by_blas(const gemm::Product& work, int expert) const {
  const gemm::Rows rows = rows_[expert];
  const bool is_weight_grad = work.form == Form::kWeightGrad;
  const int64_t width = work.width(), depth = work.depth, size = size_of(type_);
  if (rows.count == 0) {
    if (is_weight_grad)
      fill_zero(device_, work.epilogue.out.of<char>(expert), work.height * width * size);
    return;
  }
  const paddle::Place place = like_.tensor.place();
  // Paddle's CPU matmul takes no 16-bit floats.
  const DataType dtype = like_.tensor.dtype();
  const DataType wide = like_.tensor.is_cpu() && size == 2 ? DataType::FLOAT32 : dtype;
  const auto view = [&](const void* matrix, int64_t first, int64_t n_row, int64_t n_column) {
    void* data = static_cast<char*>(const_cast<void*>(matrix)) + first * n_column * size;
    const Tensor tensor =
        paddle::from_blob(data, {n_row, n_column}, dtype, phi::DataLayout::NCHW, place);
    return wide == dtype ? tensor : paddle::experimental::cast(tensor, wide);
  };
  const auto multiply_part = [&](int part) {
    if (depth == 0) return paddle::full({rows.count, width}, 0, wide, place);
    if constexpr (std::is_same_v<Device, Cpu>) {
      if (work.form == Form::kPlain && rows.count <= gemm::kMaxFewCpuRows) {
        Tensor result = allocate({rows.count, width}, wide, place);
        gemm::multiply_few_rows(device_, work, expert, rows, part, data_of(result));
        return result;
      }
    }
    const bool is_transposed = work.form == Form::kTransposed;
    const void* b = work.b[part].of<char>(expert);
    return paddle::matmul(
        view(work.a, rows.first + is_transposed * part * n_row_, rows.count, depth),
        is_weight_grad  ? view(b, rows.first, rows.count, width)
        : is_transposed ? view(b, 0, width, depth)
                        : view(b, 0, depth, width),
        is_weight_grad, is_transposed);
  };
  Tensor results[2];
  for (int part = 0; part < work.n_part; ++part) results[part] = multiply_part(part);
  if (work.n_part == 2 && work.form == Form::kTransposed)
    results[0] = paddle::add(results[0], results[1]);

  gemm::Finish finish{work, expert, is_weight_grad ? gemm::Rows{0, work.height} : rows};
  for (int part = 0; part < work.n_part; ++part) finish.results[part] = results[part].data();
  gemm::Epilogue& epilogue = finish.product.epilogue;  // A GPU could not read the indices.
  for (gemm::Matrices* arrays : {&epilogue.out, &epilogue.bias[0], &epilogue.bias[1]}) {
    *arrays = {arrays->of<char>(expert)};
  }
  gemm::finish(device_, finish);
}

template <typename Device>
void Products<Device>::weight_grad(const Tensor& a, const void* b, Stack<Tensor> grads, int rank) {
  Tensor first = *grads.first;
  gemm::Product work =
      product(Form::kWeightGrad, a, {static_cast<char*>(const_cast<void*>(b))}, first);
  work.height = rank == 1 ? 1 : work.depth;
  work.epilogue.out = matrices("a gradient", grads);
  multiply(work);
}

template <typename Device>
void Products<Device>::zero_rest(Tensor& matrix) const {
  gemm::zero_rest(device_, plan_, data_of(matrix), n_row_, matrix.shape()[1] * size_of(type_));
}

template <typename Device>
Tensor Products<Device>::new_rows(int64_t width) const {
  return allocate({n_row_, width}, like_.tensor.dtype(), like_.tensor.place());
}

template class Products<Cpu>;
#ifdef PCO_WITH_GPU
template class Products<Gpu>;
#endif

}  // namespace pco
