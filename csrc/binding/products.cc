#include "binding/products.h"

#include "binding/blas_stream.h"
#include "formats/reordered.h"
#include "gemm/fp8/round.h"
#include "paddle/extension.h"

namespace pco {

using gemm::Arrays;
using gemm::Form;

namespace {

bool blas_takes(Cpu, FloatType type) { return size_of(type) > 2; }

#ifdef PCO_WITH_GPU
bool blas_takes(Gpu device, FloatType type) {
  return type != FloatType::kBFloat16 || blas_takes_bfloat16(device);
}
#endif

// The most that a grouped product dequantizes at a time, unless one expert's weights take more.
constexpr int64_t kMaxDequantizedBytes = 1'000'000'000;

// FP8 activations travel as one uint8 tensor: their codes, and then their scales.
Tensor allocate_fp8(int64_t n_row, int64_t width, const paddle::Place& place) {
  const int64_t row_bytes = width + sizeof(float) * ceil_div(width, gemm::fp8::kGroup);
  return allocate({n_row * row_bytes}, DataType::UINT8, place);
}

float* scales_in(Tensor& fp8, int64_t n_code) {
  return reinterpret_cast<float*>(fp8.data<uint8_t>() + n_code);
}

}  // namespace

template <typename Device>
Products<Device>::Products(const Op& op, Device device, const Argument& like,
                           const gemm::Groups& groups, FirstInvalid invalid)
    : op_(op),
      device_(device),
      like_(like),
      type_(op.float_type(like)),
      blas_dtype_(blas_takes(device, type_) ? like.tensor.dtype() : DataType::FLOAT32),
      groups_(groups),
      invalid_(invalid),
      scratch_(like.tensor.place()) {}

template <typename Device>
Products<Device>::Products(const Op& op, Device device, const Argument& like, int64_t n_row)
    : Products(op, device, like, gemm::Groups{{}, 0, n_row}) {
  is_grouped_ = false;
}

template <typename Device>
WeightProduct Products<Device>::new_product(Form form, int64_t m, int64_t n, int64_t k) const {
  WeightProduct product{{type_, form}};
  product.m = m, product.n = product.epilogue.n_out = n, product.k = product.lda = k;
  product.n_expert = groups_.n_expert;
  product.a.element = product.b[0].element = formats::element_of(type_);
  return product;
}

template <typename Device>
WeightProduct Products<Device>::with(Form form, const Weight<Tensor>& weight,
                                     const Weight<Tensor>& second_part) {
  int64_t k = size_from_end(weight.shape, 1), n = size_from_end(weight.shape, 0);
  if (form == Form::kTransposed) std::swap(k, n);
  WeightProduct product = new_product(form, groups_.n_row, n, k);
  product.n_part = second_part ? 2 : 1;
  product.rounds_a =
      form == Form::kPlain && weight.quantized && weight.quantized->has_fp8_activations;
  for (int part = 0; part < product.n_part; ++part) {
    product.weights[part] = part ? &second_part : &weight;
    product.b[part] = operand(*product.weights[part]);
  }
  if (second_part && !weight.quantized) {
    op_.check_dtype({second_part.name, second_part.tensors[0]}, weight.tensors[0].dtype());
  }
  return product;
}

template <typename Device>
Arrays Products<Device>::arrays(const Weight<Tensor>& weight) {
  return arrays(weight, like_.tensor.dtype());
}

template <typename Device>
Arrays Products<Device>::arrays(const Weight<Tensor>& weight, DataType dtype) {
  for (const int64_t i : weight.distinct) {
    op_.check_placement({like_, {weight.name, weight.tensors[i]}});
    op_.check_dtype({weight.name, weight.tensors[i]}, dtype);
  }
  return locate(weight, 0);
}

template <typename Device>
Arrays Products<Device>::float32_arrays(const Weight<Tensor>& weight) {
  Arrays own = arrays(weight, DataType::FLOAT32);
  use_gpu_table(own);
  return own;
}

template <typename Device>
gemm::Operand Products<Device>::operand(const Weight<Tensor>& weight) {
  if (!weight.quantized) {
    const Argument first{weight.name, weight.tensors[0]};
    const bool widens = !kIsGpu && type_ == FloatType::kFloat32 &&
                        phi::SizeOf(first.tensor.dtype()) < sizeof(float);
    const Argument& typed = widens ? first : like_;
    return {formats::element_of(op_.float_type(typed)), {arrays(weight, typed.tensor.dtype())}};
  }
  op_.up_to_float32(like_);
  const QuantizedTensor& first = *weight.quantized;
  gemm::Operand b{first.scheme.element, {}, first.fields(), first.scheme.scale_type};
  b.group_size = first.group_size, b.block_rows = first.block_rows;
  b.row_groups = first.row_groups(), b.outer_rows = first.outer_rows;
  for (const int64_t i : weight.distinct) {
    op_.check_placement({like_, {weight.name, weight.tensors[i * weight.n_field]}});
    if (i == 0) continue;
    const QuantizedTensor own = weight.quantized_at(i);
    if (own.outer_rows != first.outer_rows || own.scheme.scale_type != b.scale_type)
      b.outer_rows = 0;
  }
  int position = 0;
  for (const Field field : b.stored) b.fields[field] = locate(weight, position++);
  return b;
}

// The arrays of each expert's tensor at `position`. Those of a list may lie anywhere. They are
// taken as slices of one huge tensor, whose step is a power of two that divides their distances.
template <typename Device>
Arrays Products<Device>::locate(const Weight<Tensor>& weight, int position) {
  if (!weight || weight.tensors[position].numel() == 0) return {};
  if (weight.size() == 1) {
    const Tensor& all = weight.tensors[position];
    if (!is_grouped_) return Arrays::at(all.data());
    return {Arrays::at(all.data()).base, bytes_of(all) / groups_.n_expert, nullptr,
            groups_.n_expert - 1};
  }
  std::vector<int64_t>& steps = tables_.emplace_back().steps;
  steps.resize(weight.size());
  for (int64_t i = 0; i < weight.size(); ++i) {
    steps[i] = intptr_t(Glance(weight.tensors[i * weight.n_field + position]).data);
  }
  const auto [lowest, highest] = std::minmax_element(steps.begin(), steps.end());
  const int64_t base = *lowest, span = *highest - base;
  int64_t bits = 256;  // What Paddle aligns tensors to. It also serves if all distances are 0.
  for (const int64_t address : steps) bits |= address - base;
  const int shift = __builtin_ctzll(bits);
  for (int64_t& entry : steps) entry = (entry - base) >> shift;
  return {reinterpret_cast<char*>(base), int64_t{1} << shift, steps.data(), span >> shift};
}

template <typename Device>
const gemm::Plan& Products<Device>::plan(int tile_m) {
  for (const gemm::Plan& made : plans_) {
    if (made.tile_m == tile_m) return made;
  }
  plans_.push_back(
      scratch_.lay_out([&](Arena& arena) { return gemm::Plan(groups_, tile_m, arena); }));
  gemm::plan(device_, groups_, plans_.back(), invalid_);
  follows_product_ = false;
  return plans_.back();
}

template <typename Device>
const gemm::Plan& Products<Device>::any_plan() {
  return plans_.empty() ? plan(gemm::dense::kManyRows) : plans_.front();
}

template <typename Device>
gemm::Plan Products<Device>::plan_for(const gemm::GpuKernel& kernel, const gemm::Product& product) {
  // Rows that are not tokens' choices need a written plan anyway, for `zero_rest`.
  const bool is_unwritten = !is_grouped_ || (kernel.finds_tiles && product.n_token > 0 &&
                                             gemm::Plan::can_be_unwritten(groups_));
  return is_unwritten ? gemm::Plan(groups_, kernel.tile_m(product)) : plan(kernel.tile_m(product));
}

template <typename Device>
bool Products<Device>::has_gpu_kernel(const WeightProduct& product) const {
  if constexpr (kIsGpu) return fp8_kernel(product) || gemm::choose_kernel(device_, product);
  return false;
}

template <typename Device>
const gemm::GpuKernel* Products<Device>::fp8_kernel(WeightProduct product) const {
  product.a.element = formats::Element::kE4M3;
  if constexpr (kIsGpu) return product.rounds_a ? gemm::choose_kernel(device_, product) : nullptr;
  return nullptr;
}

template <typename Device>
const gemm::GpuKernel* Products<Device>::final_kernel(WeightProduct product) const {
  if constexpr (kIsGpu) {
    if (const auto* kernel = fp8_kernel(product)) return kernel;
    if (const auto* kernel = gemm::choose_kernel(device_, product)) return kernel;
    if (!formats::is_code(product.b[0].element)) return nullptr;
    product.b[0] = product.b[1] = {product.a.element};
    return gemm::choose_kernel(device_, product);
  }
  return nullptr;
}

template <typename Device>
bool Products<Device>::can_gather(const WeightProduct& product) const {
  const gemm::GpuKernel* kernel = final_kernel(product);
  return kernel && kernel->gathers;
}

template <typename Device>
bool Products<Device>::can_add_low_rank(const Tensor& a, WeightProduct product) const {
  product.a.fields[0] = Arrays::at(data_of(a));
  const gemm::GpuKernel* kernel = final_kernel(product);
  return kernel && kernel->adds == gemm::Adds::kLowRank;
}

template <typename Device>
void Products<Device>::run(const WeightProduct& product) {
  if (!launch(product)) multiply_each(product);
}

template <typename Device>
Tensor Products<Device>::multiply(const Tensor& a, WeightProduct product) {
  const int64_t n_out = product.epilogue.n_out;
  if (product.m == 0 || n_out == 0 || (is_grouped_ && product.n_expert == 0)) {
    return new_rows(n_out);
  }
  if (product.rounds_a && a.numel() > 0) return multiply_rounded(a, product);
  if (const auto plain = without_order(product)) {
    const Tensor gathered = allocate(a.shape(), a.dtype(), a.place());
    const auto* order = product.b[0].fields[formats::kOrder].of<int32_t>(0);
    for_each(device_, a.numel(),
             formats::GatherColumn{op_.floats({"", a}), op_.floats({"", gathered}), order,
                                   Divisor(product.k)});
    follows_product_ = false;
    return multiply(gathered, *plain);
  }
  product.a.fields[0] = Arrays::at(data_of(a));
  const bool has_kernel = has_gpu_kernel(product);
  const bool is_quantized = formats::is_code(product.b[0].element);
  if (!has_kernel && !is_grouped_) {
    if (Spare spare; !is_quantized || !has_dense_kernels()) {
      return finished(product, sums(product, 0, {0, product.m}, 0, spare));
    }
    // Without a transpose, this is faster.
    const Tensor b = dequantized(*product.weights[0], 0, like_.tensor.dtype());
    product.b[0] = {product.a.element, {Arrays::at(data_of(b))}};
    product.b[0].fields[0].step = bytes_of(b);
    product.form = product.form == Form::kPlain ? Form::kTransposed : Form::kPlain;
    product.n_expert = 1;
    return as_one_group().multiply(a, product);
  }
  if (has_kernel && (is_quantized || product.form == Form::kLinear) &&
      !product.a.elements().are_aligned(16)) {
    return multiply(copy_of(device_, a), product);
  }
  Tensor out = new_rows(n_out);
  product.epilogue.out = Arrays::at(out.data());
  run(product);
  return out;
}

template <typename Device>
Tensor Products<Device>::multiply_rounded(const Tensor& a, WeightProduct product) {
  const bool is_rounded = a.dtype() == DataType::UINT8, in_codes = takes_fp8(product);
  const int64_t n_row = is_rounded ? product.m : a.numel() / product.k;
  Tensor rounded = is_rounded ? a
                   : in_codes ? allocate_fp8(n_row, product.k, a.place())
                              : allocate(a.shape(), a.dtype(), a.place());
  float* const scales = in_codes ? scales_in(rounded, n_row * product.k) : nullptr;
  if (!is_rounded)
    gemm::fp8::round(device_, {type_, a.data(), n_row, product.k, rounded.data(), scales});
  if (!in_codes) {
    product.rounds_a = false;
    return multiply(rounded, product);
  }

  product.a.fields[formats::kCodes] = Arrays::at(rounded.data());
  product.a.fields[formats::kScales] = Arrays::at(scales);
  gemm::Epilogue& epilogue = product.epilogue;
  const int64_t n_out = epilogue.n_out;
  Tensor out = epilogue.may_be_fp8 ? allocate_fp8(product.m, n_out, a.place()) : new_rows(n_out);
  if (epilogue.may_be_fp8) epilogue.out_scales = scales_in(out, product.m * n_out);
  epilogue.out = Arrays::at(out.data());
  launch(product);
  return out;
}

// A linear layer with reordered columns, as it multiplies an `a` whose columns are in that order
// too. Only if a kernel then serves it: dequantizing puts the columns back by itself.
template <typename Device>
std::optional<WeightProduct> Products<Device>::without_order(const WeightProduct& product) const {
  const gemm::Operand& b = product.b[0];
  if (!b.stored.contains(formats::kOrder) || is_grouped_ || product.form != Form::kPlain ||
      b.outer_rows != product.n)
    return {};
  WeightProduct plain = product;
  plain.b[0].stored = b.stored.without(formats::kOrder);
  bool is_served = has_gpu_kernel(plain);
  if constexpr (!kIsGpu) is_served = gemm::choose_kernel(device_, plain, plain.m);
  return is_served ? std::optional(plain) : std::nullopt;
}

template <typename Device>
bool Products<Device>::has_dense_kernels() const {
  if constexpr (kIsGpu) {
    WeightProduct product = new_product(Form::kPlain, 1, 1, 1);
    product.n_expert = 1;
    return size_of(type_) == 2 && gemm::choose_kernel(device_, product);
  }
  return false;
}

template <typename Device>
Products<Device> Products<Device>::as_one_group() const {
  return {op_, device_, like_, gemm::Groups{{}, 1, groups_.n_row, gemm::kNoCapacity}};
}

template <typename Device>
bool Products<Device>::launch(WeightProduct product) {
  const gemm::GpuKernel* kernel = final_kernel(product);
  // Paddle's BLAS is several times as fast in float32, and needs no wait for one known group.
  if (!kernel || (is_grouped_ && !groups_.counts.data && size_of(type_) > 2)) return false;
  if constexpr (kIsGpu) {
    for (int part = 0; part < 2; ++part) {
      for (Arrays& field : product.b[part].fields) use_gpu_table(field);
      use_gpu_table(product.epilogue.bias[part]);
    }
    use_gpu_table(product.epilogue.out);
    if (!kernel->serves.b.contains(product.b[0].element))
      return launch_dequantized(product, *kernel), true;
    const gemm::Plan own_plan = plan_for(*kernel, product);
    product.follows_product |= std::exchange(follows_product_, true);
    kernel->run(device_, product, own_plan);
  }
  return true;
}

// A few experts at a time. Their matrices lie where they would in a stack of all.
template <typename Device>
void Products<Device>::launch_dequantized(WeightProduct product, const gemm::GpuKernel& kernel) {
  if constexpr (kIsGpu) {
    const int n_expert = groups_.n_expert;
    const int64_t step = int64_t{product.n} * product.k * size_of(type_);
    const int64_t most =
        max<int64_t>(kMaxDequantizedBytes / max<int64_t>(step * product.n_part, 1), 1);
    const int n_at_once = ceil_div(n_expert, ceil_div(n_expert, most));
    Scratch scratch(like_.tensor.place());
    const auto take = [&] { return reinterpret_cast<uintptr_t>(scratch.take(n_at_once * step)); };
    const uintptr_t buffers[] = {take(), product.n_part == 2 ? take() : 0};
    product.b[0] = product.b[1] = {product.a.element};
    for (int first = 0; first < n_expert; first += n_at_once) {
      const int end = min(first + n_at_once, n_expert);
      for (int part = 0; part < product.n_part; ++part) {
        Arrays& stack = product.b[part].fields[0];
        stack = {reinterpret_cast<char*>(buffers[part] - first * step), step, nullptr, end - 1};
        if (step > 0) dequantize_experts(*product.weights[part], first, end, stack);
      }
      if (n_at_once == n_expert) {
        kernel.run(device_, product, plan_for(kernel, product));
      } else {
        gemm::Plan own = scratch.lay_out(
            [&](Arena& arena) { return gemm::Plan(groups_, kernel.tile_m(product), arena); });
        own.first_expert = first, own.end_expert = end;
        gemm::plan(device_, groups_, own, invalid_);
        kernel.run(device_, product, own);
      }
    }
    follows_product_ = true;
  }
}

template <typename Device>
void Products<Device>::dequantize_experts(const Weight<Tensor>& weight, int first, int end,
                                          const Arrays& to) const {
  if constexpr (kIsGpu) {
    const bool is_list = weight.size() > 1;
    for (int expert = first; expert < (is_list ? end : first + 1); ++expert) {
      const QuantizedTensor q = weight.quantized_at(is_list ? expert : 0);
      const formats::Layout layout =
          is_list ? q.layout() : q.layout().rows(first * q.height, (end - first) * q.height);
      dequantize_transposed(device_, layout, formats::Codec(q.scheme.element), type_,
                            to.of<char>(expert));
    }
  }
}

// The first that is needed sends all tables in one launch.
template <typename Device>
void Products<Device>::use_gpu_table(Arrays& arrays) {
  if constexpr (kIsGpu) {
    if (!arrays.index) return;
    std::vector<int64_t> unsent;
    for (const Table& table : tables_) {
      if (!table.on_gpu) unsent.insert(unsent.end(), table.steps.begin(), table.steps.end());
    }
    auto* next = static_cast<int64_t*>(scratch_.take(unsent.size() * sizeof(int64_t)));
    copy_from_host(device_, next, unsent.data(), unsent.size());
    if (!unsent.empty()) follows_product_ = false;
    for (Table& table : tables_) {
      if (!table.on_gpu) table.on_gpu = std::exchange(next, next + table.steps.size());
      if (arrays.index == table.steps.data()) arrays.index = table.on_gpu;
    }
  }
}

template <typename Device>
void Products<Device>::multiply_each(const WeightProduct& product) {
  if (is_capturing(device_)) {
    op_.fail("a CUDA graph can capture it only on Ampere and later GPUs, and not in float64");
  }
  if (!groups_.counts.data) {
    rows_ = {{0, static_cast<int>(groups_.n_row)}};
  } else if (rows_.empty()) {
    rows_.resize(groups_.n_expert);
    copy_to_host(device_, rows_.data(), any_plan().rows, rows_.size() * sizeof(gemm::Rows));
  }
  const bool is_weight_grad = product.form == Form::kWeightGrad;
  Spare spare;
  for (int expert = 0; expert < groups_.n_expert; ++expert) {
    const gemm::Rows rows = rows_[expert];
    if (rows.count == 0 && is_weight_grad && !product.epilogue.accumulates) {
      fill_zero(device_, product.epilogue.out.of<char>(expert),
                int64_t{product.m} * product.n * size_of(type_));
    }
    if (rows.count == 0) continue;
    Tensor results[2];
    for (int part = 0; part < product.n_part; ++part)
      results[part] = sums(product, expert, rows, part, spare);
    if (product.n_part == 2 && product.form == Form::kTransposed)
      results[0] = paddle::add(results[0], results[1]);

    gemm::Finish finish{product, expert, is_weight_grad ? gemm::Rows{0, product.m} : rows};
    for (int part = 0; part < product.n_part; ++part) finish.results[part] = results[part].data();
    gemm::Epilogue& epilogue = finish.product.epilogue;  // A GPU could not read the host's tables.
    for (Arrays* arrays : {&epilogue.out, &epilogue.bias[0], &epilogue.bias[1]}) {
      *arrays = {arrays->of<char>(expert)};
    }
    gemm::finish(device_, finish);
  }
}

// One expert's result for one part of `b`, before the epilogue: see `gemm::Finish`.
template <typename Device>
Tensor Products<Device>::sums(const WeightProduct& product, int expert, gemm::Rows rows, int part,
                              Spare& spare) const {
  const paddle::Place& place = like_.tensor.place();
  const int64_t n = product.n, k = product.k, bytes = size_of(type_);
  const bool is_weight_grad = product.form == Form::kWeightGrad;
  const Shape shape{is_weight_grad ? product.lda : rows.count, n};
  if (k == 0) return paddle::full(shape, 0, kIsGpu ? like_.tensor.dtype() : blas_dtype_, place);
  if constexpr (!kIsGpu) {
    if (const gemm::CpuKernel* kernel = gemm::choose_kernel(device_, product, rows.count)) {
      Tensor &result = spare.sums[part], &scratch = spare.scratch;
      const int64_t needed = kernel->scratch_bytes ? kernel->scratch_bytes(product, rows.count) : 0;
      if (!result.defined() || result.numel() != shape[0] * n) {
        result = allocate(shape, blas_dtype_, place);
      }
      if (needed > 0 && (!scratch.defined() || scratch.numel() < needed)) {
        scratch = allocate({needed}, DataType::UINT8, place);
      }
      kernel->run(device_, product,
                  {expert, rows, part, result.data(), needed > 0 ? scratch.data() : nullptr});
      return result;
    }
  }
  const Tensor b = formats::is_code(product.b[part].element)
                       ? dequantized(*product.weights[part], expert, blas_dtype_)
                       : Tensor();
  if (!kIsGpu && b.defined() && product.form == Form::kPlain && type_ == FloatType::kFloat32 &&
      rows.count <= gemm::kIndependentRows) {
    WeightProduct floats = product;  // BLAS would make a row's bits depend on the other rows.
    floats.form = Form::kTransposed;
    floats.b[0] = floats.b[1] = {product.a.element, {Arrays::at(b.data())}};
    floats.m = 0;  // Both parts read the same rows.
    return sums(floats, expert, rows, part, spare);
  }
  const int64_t first = rows.first + (product.form == Form::kTransposed ? part * product.m : 0);
  const DataType dtype = like_.tensor.dtype();
  const Tensor a = for_blas(product.a_data<char>() + first * product.lda * bytes, dtype, rows.count,
                            product.lda);
  if (b.defined()) return blas(a, b, false, product.form == Form::kPlain);
  const char* floats = product.b[part].elements().of<char>(expert);
  if (is_weight_grad) {
    return blas(a, for_blas(floats + first * n * bytes, dtype, rows.count, n), true, false);
  }
  const DataType stored = product.weights[part]->tensors[0].dtype();
  if (product.form == Form::kPlain) return blas(a, for_blas(floats, stored, k, n), false, false);
  return blas(a, for_blas(floats, stored, n, k), false, true);
}

// One expert's matrix, as it is stored: [N, K] for Form::kPlain.
template <typename Device>
Tensor Products<Device>::dequantized(const Weight<Tensor>& weight, int expert,
                                     DataType dtype) const {
  const bool is_list = weight.size() > 1;
  const QuantizedTensor q = weight.quantized_at(is_list ? expert : 0);
  Tensor b = allocate({q.height, q.width}, dtype, like_.tensor.place());
  if (b.numel() == 0) return b;
  const FloatType type = op_.float_type({weight.name, b});
  dequantize(device_, q.rows(is_list ? 0 : expert * q.height, q.height, type, b.data()));
  return b;
}

// Runs the epilogue of a product without groups, unless it would only copy.
template <typename Device>
Tensor Products<Device>::finished(gemm::Product product, const Tensor& sums) const {
  const DataType dtype = like_.tensor.dtype();
  if (!product.epilogue.gated && !product.epilogue.bias[0].base && sums.dtype() == dtype)
    return sums;
  Tensor out = allocate({product.m, product.epilogue.n_out}, dtype, like_.tensor.place());
  product.epilogue.out = Arrays::at(out.data());
  gemm::finish(device_, {product, 0, {0, product.m}, {sums.data()}});
  return out;
}

template <typename Device>
Tensor Products<Device>::blas(const Tensor& a, const Tensor& b, bool transposes_a,
                              bool transposes_b) const {
  if constexpr (kIsGpu) {
    if (BlasOnStream::waits() && is_capturing(device_))
      op_.fail("a CUDA graph cannot capture this Paddle's BLAS");
  }
  const BlasOnStream on_stream(device_, a.place());
  const Tensor sums = paddle::matmul(a, b, transposes_a, transposes_b);
  return kIsGpu ? cast(sums, like_.tensor.dtype()) : sums;
}

template <typename Device>
Tensor Products<Device>::cast(const Tensor& x, DataType dtype) const {
  if (x.dtype() == dtype) return x;
  if constexpr (kIsGpu) {
    const Tensor out = allocate(x.shape(), dtype, x.place());
    gemm::convert(device_, op_.floats({"", x}), op_.floats({"", out}), x.numel());
    return out;
  }
  return paddle::experimental::cast(x, dtype);
}

template <typename Device>
Tensor Products<Device>::for_blas(const void* matrix, DataType dtype, int64_t n_row,
                                  int64_t n_column) const {
  const Tensor view = paddle::from_blob(const_cast<void*>(matrix), {n_row, n_column}, dtype,
                                        phi::DataLayout::NCHW, like_.tensor.place());
  return cast(view, blas_dtype_);
}

template <typename Device>
WeightProduct Products<Device>::transposed_times(const void* a, int64_t a_width, const void* b,
                                                 int64_t b_width) const {
  WeightProduct product = new_product(Form::kWeightGrad, a_width, b_width, groups_.n_row);
  product.lda = a_width;
  product.a.fields[0] = Arrays::at(a);
  product.b[0].fields[0] = Arrays::at(b);
  return product;
}

template <typename Device>
void Products<Device>::weight_grad(const Tensor& a, const void* b, Span<Tensor> grads, int rank) {
  WeightProduct product =
      transposed_times(data_of(a), a.shape().back(), b, grads[0].shape().back());
  if (rank == 1) product.m = 1;
  product.epilogue.out = arrays({op_, "a gradient", grads});
  run(product);
}

template <typename Device>
Tensor Products<Device>::sum_of_rows(const Tensor& a) {
  const int64_t n = a.shape().back(), k = groups_.n_row;
  if (a.numel() == 0) return zeros(device_, {1, n}, a);
  if (has_dense_kernels()) {
    Tensor sum = allocate({1, n}, a.dtype(), a.place());
    // Rows of 16 bytes let the fastest kernel run.
    const Tensor ones = paddle::full({k, 8}, 1, a.dtype(), a.place());
    as_one_group().weight_grad(ones, a.data(), {&sum, 1}, 1);
    return sum;
  }
  const Tensor ones = paddle::full({1, k}, 1, blas_dtype_, a.place());
  return finished(new_product(Form::kPlain, 1, n, k),
                  blas(ones, for_blas(a.data(), a.dtype(), k, n), false, false));
}

template <typename Device>
void Products<Device>::zero_rest(Tensor& matrix) {
  gemm::zero_rest(device_, any_plan(), data_of(matrix), groups_.n_row,
                  matrix.shape()[1] * size_of(type_));
}

template <typename Device>
Tensor Products<Device>::new_rows(int64_t n_column) const {
  return allocate({groups_.n_row, n_column}, like_.tensor.dtype(), like_.tensor.place());
}

template class Products<Cpu>;
#ifdef PCO_WITH_GPU
template class Products<Gpu>;
#endif

}  // namespace pco
