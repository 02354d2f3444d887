// The epilogue by itself, for a product that Paddle's BLAS has computed. Memory is the limit.
#include "gemm/epilogue/rounded_gpu.cuh"
#include "gpu/for_each.cuh"

namespace pco::gemm {
namespace {

constexpr int kThreads = 256, kRows = 32;

template <typename T, Form kForm>
__global__ void __launch_bounds__(kThreads) finish_kernel(Finish work, int n_column) {
  gpu::wait_for_previous_kernel();
  constexpr int kColumns = kWarpColumns<T>;
  const Product& product = work.product;
  const int top = blockIdx.x / n_column * kRows;
  const Tile tile{work.expert,
                  {work.rows.first + top, min(work.rows.count - top, int{kRows})},
                  static_cast<int>(blockIdx.x % n_column)};
  const TileEpilogue<T, kColumns, kThreads, false> epilogue(product.epilogue, tile, threadIdx.x);
  epilogue.template run<kForm>([&](int row, int v) {
    const auto load = [&](const void* const(&parts)[2], int first) {
      gpu::Vector<T> vector[1];
      gpu::load<false>(
          vector, [&](int) { return span_in<T>(parts, product, tile, kColumns, first, row, v); });
      return vector[0];
    };
    const auto& addends = product.epilogue.addends;
    const gpu::Vector<T> result = load(work.results, top);
    return addends[0] ? add(result, load(addends, tile.rows.first)) : result;
  });
}

struct Convert {
  Floats from, to;

  __device__ void operator()(int64_t i) const { to.set(i, from.get<float>(i)); }
};

}  // namespace

void convert(Gpu device, Floats from, Floats to, int64_t count) {
  for_each(device, count, Convert{from, to});
}

void finish(Gpu device, const Finish& work) {
  const Product& product = work.product;
  visit_float(product.type, [&](auto element) {
    using T = decltype(element);
    const int n_column =
        ceil_div(product.epilogue.n_out, kWarpColumns<T> / (product.activates() ? 2 : 1));
    gpu::launch(device, {ceil_div(work.rows.count, kRows) * n_column, kThreads},
                product.form == Form::kTransposed ? finish_kernel<T, Form::kTransposed>
                                                  : finish_kernel<T, Form::kPlain>,
                work, n_column);
  });
}

}  // namespace pco::gemm
