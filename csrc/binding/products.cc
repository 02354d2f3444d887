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

DataType blas_dtype(const Tensor& tensor) {
  return tensor.is_cpu() && phi::SizeOf(tensor.dtype()) == 2 ? DataType::FLOAT32 : tensor.dtype();
}

Tensor blas_operand(const Tensor& like, const void* data, int64_t n_row, int64_t n_column) {
  const Tensor view = paddle::from_blob(const_cast<void*>(data), {n_row, n_column}, like.dtype(),
                                        phi::DataLayout::NCHW, like.place());
  return blas_dtype(like) == like.dtype() ? view
                                          : paddle::experimental::cast(view, blas_dtype(like));
}

template <typename Device>
Products<Device>::Products(const Op& op, Device device, const Argument& like,
                           const gemm::Groups& groups, bool only_plain, FirstInvalid invalid)
    : op_(op),
      device_(device),
      like_(like),
      type_(op.float_type(like)),
      groups_(groups),
      scratch_(like.tensor.place()),
      tile_rows_(gemm::Plan::rows_for(groups, only_plain)),
      invalid_(invalid) {
  if constexpr (std::is_same_v<Device, Gpu>)
    on_tensor_cores_ = gemm::has_tensor_cores(device, type_);
}

template <typename Device>
const gemm::Plan& Products<Device>::plan(int tile_rows) {
  for (const gemm::Plan& made : plans_) {
    if (made.tile_rows == tile_rows) return made;
  }
  plans_.push_back(
      scratch_.lay_out([&](Arena& arena) { return gemm::Plan(groups_, tile_rows, arena); }));
  gemm::plan(device_, groups_, plans_.back(), invalid_);
  return plans_.back();
}

template <typename Device>
gemm::Matrices Products<Device>::matrices(const char* name, Stack<Tensor> stack,
                                          bool for_gpu_kernel) {
  std::vector<int64_t> addresses(stack.n_tensor);
  for (int64_t i = 0; i < stack.n_tensor; ++i) {
    op_.check_placement({like_, {name, stack.first[i]}});
    op_.check_dtype({name, stack.first[i]}, like_.tensor.dtype());
    addresses[i] = reinterpret_cast<intptr_t>(data_of(stack.first[i]));
  }
  if (!stack || stack.first->numel() == 0) return {};
  return locate(std::move(addresses), bytes_of(*stack.first), on_tensor_cores_ || for_gpu_kernel);
}

// The arrays of a list may lie anywhere. They are taken as slices of one huge tensor, whose step is
// the greatest common divisor of their distances.
template <typename Device>
gemm::Matrices Products<Device>::locate(std::vector<int64_t> index, int64_t bytes,
                                        bool for_gpu_kernel) {
  const int64_t base = *std::min_element(index.begin(), index.end());
  gemm::Matrices result{reinterpret_cast<char*>(base)};
  if (index.size() == 1) {
    result.step = bytes / groups_.n_expert;
    result.max_index = groups_.n_expert - 1;
    return result;
  }
  result.step = 256;  // What Paddle aligns tensors to. It also serves if all distances are 0.
  for (const int64_t address : index) result.step = std::gcd(result.step, address - base);
  for (int64_t& entry : index) {
    entry = (entry - base) / result.step;
    result.max_index = max(result.max_index, entry);
  }
  if constexpr (std::is_same_v<Device, Gpu>) {
    if (for_gpu_kernel) return result.index = add_table(index), result;
  }
  result.index = indices_.emplace_back(std::move(index)).data();
  return result;
}

template <typename Device>
const int64_t* Products<Device>::add_table(const std::vector<int64_t>& index) {
  if (unsent_.size() + index.size() > room_) {
    send_tables();
    room_ = kTablesInABlock * index.size();
    tables_ = static_cast<int64_t*>(scratch_.take(room_ * sizeof(int64_t)));
  }
  const int64_t* table = tables_ + unsent_.size();
  unsent_.insert(unsent_.end(), index.begin(), index.end());
  return table;
}

template <typename Device>
void Products<Device>::send_tables() {
  if constexpr (std::is_same_v<Device, Gpu>) {
    copy_from_host(device_, tables_, unsent_.data(), unsent_.size());
    tables_ += unsent_.size();
    room_ -= unsent_.size();
    unsent_.clear();
  }
}

template <typename Device>
gemm::Product Products<Device>::product(Form form, const Tensor& a, const gemm::Matrices& b,
                                        Tensor& out) const {
  gemm::Product work{type_, form, static_cast<int>(a.shape().back()), 0, data_of(a), {b}};
  work.epilogue.out.base = static_cast<char*>(data_of(out));
  work.epilogue.width = out.shape().back();
  work.epilogue.n_row = groups_.n_row;
  return work;
}

template <typename Device>
void Products<Device>::multiply(const gemm::Product& work) {
  if (!work.epilogue.out.base) return;  // The result is empty.
  send_tables();
  if constexpr (std::is_same_v<Device, Gpu>) {
    if (on_tensor_cores_) return gemm::multiply(device_, work, plan(tile_rows_));
  }
  multiply_each(work, [&](int expert, gemm::Rows rows, int part) {
    return multiply_one(work, expert, rows, part);
  });
}

template <typename Device>
Tensor Products<Device>::rows_of(const gemm::Product& work, gemm::Rows rows, int part) const {
  const int64_t first = rows.first + (work.form == Form::kTransposed) * part * groups_.n_row;
  const char* a = static_cast<const char*>(work.a) + first * work.depth * size_of(type_);
  return blas_operand(like_.tensor, a, rows.count, work.depth);
}

template <typename Device>
Tensor Products<Device>::multiply_one(const gemm::Product& work, int expert, gemm::Rows rows,
                                      int part) const {
  const Tensor& like = like_.tensor;
  const int64_t width = work.width(), depth = work.depth;
  if constexpr (std::is_same_v<Device, Cpu>) {
    if (work.form == Form::kPlain && rows.count <= gemm::kMaxFewCpuRows) {
      Tensor result = allocate({rows.count, width}, blas_dtype(like), like.place());
      gemm::multiply_few_rows(device_, work, expert, rows, part, data_of(result));
      return result;
    }
  }
  const Tensor a = rows_of(work, rows, part);
  const char* b = work.b[part].of<char>(expert);
  const bool is_weight_grad = work.form == Form::kWeightGrad;
  if (is_weight_grad) b += rows.first * width * size_of(type_);
  if constexpr (std::is_same_v<Device, Cpu>) {
    if (like.dtype() == DataType::FLOAT32 && gemm::multiplies_floats(device_)) {
      Tensor result =
          allocate({is_weight_grad ? depth : rows.count, width}, like.dtype(), like.place());
      gemm::multiply_floats(device_, work.form, a.data<float>(), reinterpret_cast<const float*>(b),
                            rows.count, depth, width, result.data<float>());
      return result;
    }
  }
  if (work.form == Form::kPlain) return paddle::matmul(a, blas_operand(like, b, depth, width));
  if (work.form == Form::kTransposed) {
    return paddle::matmul(a, blas_operand(like, b, width, depth), false, true);
  }
  return paddle::matmul(a, blas_operand(like, b, rows.count, width), true, false);
}

template <typename Device>
void Products<Device>::multiply_each(const gemm::Product& work, const MultiplyPart& multiply_part) {
  if (is_capturing(device_)) {
    op_.fail("a CUDA graph can capture it only on Ampere and later GPUs, and not in float64");
  }
  if (rows_.empty() && groups_.n_expert > 0) {
    rows_.resize(groups_.n_expert);
    copy_to_host(device_, rows_.data(), any_plan().rows, rows_.size() * sizeof(gemm::Rows));
  }
  const Tensor& like = like_.tensor;
  const bool is_weight_grad = work.form == Form::kWeightGrad;
  const int64_t width = work.width();
  for (int expert = 0; expert < groups_.n_expert; ++expert) {
    const gemm::Rows rows = rows_[expert];
    if (rows.count == 0 && is_weight_grad) {
      fill_zero(device_, work.epilogue.out.of<char>(expert), work.height * width * size_of(type_));
    }
    if (rows.count == 0) continue;
    Tensor results[2];
    for (int part = 0; part < work.n_part; ++part) {
      results[part] = work.depth > 0
                          ? multiply_part(expert, rows, part)
                          : paddle::full({rows.count, width}, 0, blas_dtype(like), like.place());
    }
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
void Products<Device>::zero_rest(Tensor& matrix) {
  gemm::zero_rest(device_, any_plan(), data_of(matrix), groups_.n_row,
                  matrix.shape()[1] * size_of(type_));
}

template <typename Device>
Tensor Products<Device>::new_rows(int64_t width) const {
  return allocate({groups_.n_row, width}, like_.tensor.dtype(), like_.tensor.place());
}

template class Products<Cpu>;
#ifdef PCO_WITH_GPU
template class Products<Gpu>;
#endif

}  // namespace pco
