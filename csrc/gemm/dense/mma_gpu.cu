// Grouped products with mma.sync, for Ampere and later, in three shapes of tile. With many rows the
// tensor cores are the limit. With few, as in decoding, memory is: the tiles are then narrow, so
// that even one token's experts keep every multiprocessor reading. Idle experts are never read.
// With few columns, as in an adapter, reading `a` is the limit.
//
// A block takes one tile. All its threads copy the operands through a ring of stages with cp.async,
// and then run the epilogue from the same shared memory.
#include "gemm/kernels.h"

#ifdef PCO_NVIDIA

#include "gemm/dense/fragments_gpu.cuh"
#include "gemm/epilogue/rounded_gpu.cuh"

namespace pco::gemm::dense {
namespace {

// `kStages` hide the memory's latency. GPUs with 99 KiB of shared memory may fit only the fewer.
template <typename T>
struct ManyRows {
  static constexpr int kTileM = kManyRows, kTileN = kWarpColumns<T>, kTileK = 128 / sizeof(T);
  static constexpr int kWarpsDown = 2, kWarpsAcross = 4, kStages = 3, kFewerStages = 2;
};

// In narrower tiles, the gate's and up's pieces of a row would be too short for the memory.
template <typename T>
struct FewRows {
  static constexpr int kTileM = kFewRows, kTileN = 128, kTileK = 128 / sizeof(T);
  static constexpr int kWarpsDown = 1, kWarpsAcross = 4, kStages = 5, kFewerStages = 3;
};

template <typename T>
struct FewColumns {
  static constexpr int kTileM = kManyRows, kTileN = kFewColumns, kTileK = 128 / sizeof(T);
  static constexpr int kWarpsDown = 4, kWarpsAcross = 1, kStages = 4, kFewerStages = 3;
};

template <typename T, Form kForm, typename Shape>
struct Block : Shape {
  static constexpr int kThreads = Shape::kWarpsDown * Shape::kWarpsAcross * gpu::kWarp;
  // A warp's part of the tile, in fragments of 16 by 16.
  static constexpr int kDown = Shape::kTileM / Shape::kWarpsDown / 16;
  static constexpr int kAcross = Shape::kTileN / Shape::kWarpsAcross / 16;
  static constexpr int kSlices = Shape::kTileK / kFragmentK<T>;

  using A = SharedTile<T, Shape::kTileM, Shape::kTileK, kForm != Form::kWeightGrad, kThreads>;
  using B = SharedTile<T, Shape::kTileN, Shape::kTileK, kForm == Form::kTransposed, kThreads>;

  struct Stage {
    A a;
    B b;
  };

  using ResultRow = T[Shape::kTileN + 8];  // Padded against bank conflicts.
};

// Knows where a thread's vectors of both operands come from, and copies them one stage at a time.
template <typename T, Form kForm, typename Block>
class Loader {
 public:
  __device__ Loader(const Product& product, const Tile& tile) : product_(product), tile_(tile) {
    const auto [part, column] = weight_column(product, tile, Block::kTileN, B::column());
    b_ = (part ? product.b[1].elements() : product.b[0].elements()).template of<T>(tile.expert);
    second_b_ = product.b[1].elements().template of<T>(tile.expert);
    b_column_ = column;
  }

  // Call it before copying any of `a`.
  __device__ void find_rows() {
    if constexpr (kForm != Form::kWeightGrad) {
#pragma unroll
      for (int i = 0; i < A::kCopies; ++i) {
        const int row = tile_.rows.first + A::row(i);
        a_rows_[i] = A::row(i) >= tile_.rows.count ? -1
                     : product_.sources            ? product_.token_of(row)
                                                   : row;
      }
    }
  }

  __device__ int n_step() const {
    const int n_part = kForm == Form::kTransposed ? product_.n_part : 1;
    return n_part * ((tile_.k_range.count + Block::kTileK - 1) / Block::kTileK);
  }

  // After the last step it copies zeros.
  template <bool kAligned, bool kWithA = true, bool kWithB = true>
  __device__ void copy_next(typename Block::Stage& stage) {
    if (kWithB) copy_b<kAligned>(stage);
    if (kWithA) copy_a<kAligned>(stage), cute::cp_async_fence();
    done_ += Block::kTileK;
    if (kForm == Form::kTransposed && done_ >= product_.k && ++part_ < product_.n_part) {
      done_ = 0;
      a_ += int64_t{product_.m} * product_.k;
      b_ = second_b_;
    }
  }

  // The same, with the weights in the step's first slice, and the rest in its second.
  template <bool kAligned>
  __device__ void copy_slice(typename Block::Stage& stage, int slice) {
    if (slice == 0) copy_b<kAligned>(stage);
    if (slice == 1) copy_next<kAligned, true, false>(stage);
  }

  template <bool kWithA, bool kWithB>
  __device__ void fill(typename Block::Stage* stages, int n_stage, bool aligned) {
#pragma unroll 1
    for (int stage = 0; stage < n_stage; ++stage) {
      aligned ? copy_next<true, kWithA, kWithB>(stages[stage])
              : copy_next<false, kWithA, kWithB>(stages[stage]);
    }
  }

 private:
  using A = typename Block::A;
  using B = typename Block::B;

  __device__ static gpu::Span<T> span(const T* matrix, int width, int row, int column,
                                      bool exists) {
    return {matrix + int64_t{row} * width + column, exists ? width - column : 0};
  }

  template <bool kAligned>
  __device__ void copy_b(typename Block::Stage& stage) const {
    const int first = tile_.k_range.first + done_, left = tile_.k_range.count - done_;
    stage.b.template copy<kAligned>([&](int i) {
      if (kForm != Form::kTransposed) {
        return span(b_, product_.n, first + B::row(i), b_column_, B::row(i) < left);
      }
      const int row = tile_.column * Block::kTileN + B::row(i);
      return span(b_, product_.k, row, first + B::column(), row < product_.n);
    });
  }

  template <bool kAligned>
  __device__ void copy_a(typename Block::Stage& stage) const {
    const int first = tile_.k_range.first + done_, left = tile_.k_range.count - done_;
    stage.a.template copy<kAligned>([&](int i) {
      if (kForm != Form::kWeightGrad) {
        return span(a_, product_.k, a_rows_[i], first + A::column(), a_rows_[i] >= 0);
      }
      return span(a_, product_.lda, first + A::row(i), tile_.rows.first + A::column(),
                  A::row(i) < left);
    });
  }

  const Product& product_;
  const Tile& tile_;
  const T *a_ = product_.a_data<T>(), *b_, *second_b_;
  int a_rows_[A::kCopies] = {}, b_column_, done_ = 0, part_ = 0;
};

// A pass of its own, so that its loads need not wait behind the epilogue's stores.
template <typename T, typename Own>
__device__ inline void add_addends(const Product& product, const Tile& tile,
                                   typename Own::ResultRow* result) {
  constexpr int kSize = gpu::Vector<T>::kSize, kVectors = Own::kTileN / kSize;
  constexpr int kStep = Own::kThreads / kVectors, kBatch = min(Own::kTileM / kStep, 8);
  const int v = threadIdx.x % kVectors;
#pragma unroll 1
  for (int top = threadIdx.x / kVectors; top < tile.rows.count; top += kBatch * kStep) {
    gpu::Vector<T> addends[kBatch];
    gpu::load<false>(addends, [&](int i) {
      return span_in<T>(product.epilogue.addends, product, tile, Own::kTileN, tile.rows.first,
                        top + i * kStep, v);
    });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      T* const own = result[top + i * kStep] + v * kSize;
      gpu::store_aligned(own, add(gpu::load_aligned(own), addends[i]));
    }
  }
}

template <typename T, Form kForm, typename Shape, typename Own = Block<T, kForm, Shape>>
__global__ void __launch_bounds__(Own::kThreads)
    product_kernel(Product product, Schedule schedule, bool aligned, int n_stage) {
#if PCO_PTX >= 800
  // With few rows, the first stages of weights come before anything else, so that the memory does
  // not idle. The fence drops what the L1 cache may hold of an earlier plan.
  constexpr bool kWeightsFirst = Shape::kTileM == kFewRows;
  constexpr int kStages = Shape::kStages, kFewerStages = Shape::kFewerStages;
  // The second of two such products starts this many steps before the first ends. Its first stages
  // then load while the first one finishes.
  constexpr int kLastSteps = 12;
  constexpr gpu::Next kNext = kWeightsFirst ? gpu::Next::kStartsLater : gpu::Next::kStartsNow;
  const Place place = kWeightsFirst ? schedule.own_place() : Place{};
  if (kWeightsFirst && product.follows_product) {
    __threadfence();
  } else {
    gpu::wait_for_previous_kernel(kNext);
  }
  extern __shared__ __align__(128) uint4 memory[];
  auto* stages = reinterpret_cast<typename Own::Stage*>(memory);
  auto* result = reinterpret_cast<typename Own::ResultRow*>(memory);
  const int n_row_tile = kWeightsFirst ? 0 : schedule.n_row_tile();
  if (!kWeightsFirst && blockIdx.x >= schedule.n_tile(n_row_tile)) return;
  const Tile tile = kWeightsFirst ? schedule.at(place) : schedule.at(blockIdx.x, n_row_tile);
  if (tile.rows.count == 0) return;

  Loader<T, kForm, Own> loader(product, tile);
  if constexpr (kWeightsFirst) {
    Loader<T, kForm, Own>(loader).template fill<false, true>(stages, n_stage, aligned);
    gpu::wait_for_previous_kernel(kNext);
  }
  loader.find_rows();
  // With many rows, a stage is refilled during the next step, between its products.
  constexpr int kLag = !kWeightsFirst;
  loader.template fill<true, !kWeightsFirst>(stages, n_stage - kLag, aligned);

  // Fragments are loaded one slice ahead of their use, also from one stage to the next.
  const int top = gpu::warp_in_block() / Shape::kWarpsAcross * Own::kDown * 16;
  const int left = gpu::warp_in_block() % Shape::kWarpsAcross * Own::kAcross * 16;
  Fragment a[2][Own::kDown], b[2][Own::kAcross];
  const auto load_fragments = [&](const typename Own::Stage& stage, int slice) {
#pragma unroll
    for (int i = 0; i < Own::kDown; ++i)
      a[slice % 2][i] = stage.a.template fragment<true>(top + 16 * i, slice);
#pragma unroll
    for (int j = 0; j < Own::kAcross; ++j)
      b[slice % 2][j] = stage.b.template fragment<false>(left + 16 * j, slice);
  };
  float sums[Own::kDown][Own::kAcross][8] = {};
  n_stage == kStages ? cute::cp_async_wait<kStages - 1 - kLag>()
                     : cute::cp_async_wait<kFewerStages - 1 - kLag>();
  __syncthreads();
  load_fragments(stages[0], 0);
  constexpr int kCount = Own::kDown * Own::kAcross;
  const auto multiply = [&](int slice, int first, int end) {
#pragma unroll
    for (int n = first; n < end; ++n) {
      const int i = n / Own::kAcross, j = n % Own::kAcross;
      multiply_add<T>(a[slice % 2][i], b[slice % 2][j], sums[i][j]);
    }
  };
  const auto multiply_all = [&](auto is_aligned) {
#pragma unroll 1
    for (int step = loader.n_step(), stage = 0, used = n_stage - 1; step > 0; --step) {
      if (kWeightsFirst && step <= kLastSteps) gpu::let_next_kernel_start();
#pragma unroll
      for (int slice = 0; slice < Own::kSlices - 1; ++slice) {
        load_fragments(stages[stage], slice + 1);
        if (kLag) loader.template copy_slice<decltype(is_aligned)::value>(stages[used], slice);
        multiply(slice, 0, kCount);
      }
      n_stage == kStages ? cute::cp_async_wait<kStages - 2>()
                         : cute::cp_async_wait<kFewerStages - 2>();
      __syncthreads();
      used = stage;
      stage = stage == n_stage - 1 ? 0 : stage + 1;
      load_fragments(stages[stage], 0);
      multiply(Own::kSlices - 1, 0, kCount / 2);
      // While the tensor cores are busy.
      if (!kLag) loader.template copy_next<decltype(is_aligned)::value>(stages[used]);
      multiply(Own::kSlices - 1, kCount / 2, kCount);
    }
  };
  aligned ? multiply_all(std::true_type{}) : multiply_all(std::false_type{});
  cute::cp_async_wait<0>();
  __syncthreads();

#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const int i = n / Own::kAcross, j = n % Own::kAcross;
    store_sums(sums[i][j], result, top + 16 * i, left + 16 * j);
  }
  __syncthreads();
  const TileEpilogue<T, Shape::kTileN, Own::kThreads, false> epilogue(product.epilogue, tile,
                                                                      threadIdx.x);
  const auto source = [&](int row, int v) {
    return gpu::load_aligned(result[row] + v * gpu::Vector<T>::kSize);
  };
  if constexpr (Shape::kTileN == kFewColumns) {
    epilogue.store(source);
  } else {
    if (kForm != Form::kWeightGrad && __builtin_expect(!!product.epilogue.addends[0], false)) {
      add_addends<T, Own>(product, tile, result);
      __syncthreads();
    }
    epilogue.template run<kForm>(source);
  }
#endif
}

template <typename T, Form kForm, typename Shape>
void launch(Gpu device, const Product& product, const Plan& plan) {
  using Own = Block<T, kForm, Shape>;
  constexpr int kStageBytes = sizeof(typename Own::Stage);
  const bool has_room =
      Shape::kStages * kStageBytes <= gpu::max_shared_memory() && !is_forced("two_stages");
  const int n_stage = has_room ? Shape::kStages : Shape::kFewerStages;
  const int bytes =
      max<int>(n_stage * kStageBytes, Shape::kTileM * sizeof(typename Own::ResultRow));
  const Schedule schedule(product, plan, Shape::kTileN);
  if (schedule.max_tiles() == 0) return;
  gpu::allow_shared_memory(product_kernel<T, kForm, Shape>, bytes);
  gpu::launch(device, {schedule.max_tiles(), Own::kThreads, bytes}, product_kernel<T, kForm, Shape>,
              product, schedule, has_aligned_rows(product), n_stage);
}

}  // namespace

void multiply_mma(Gpu device, const Product& product, const Plan& plan) {
  visit_up_to_float32(product.type, [&](auto element) {
    using T = decltype(element);
    if (plan.tile_m == kFewRows) {
      return launch<T, Form::kPlain, FewRows<T>>(device, product, plan);
    }
    visit_form(product.form, [&](auto form) {
      launch<T, decltype(form)::value, ManyRows<T>>(device, product, plan);
    });
  });
}

void multiply_few_columns(Gpu device, const Product& product, const Plan& plan) {
  visit_bool(product.type == FloatType::kBFloat16, [&](auto is_bfloat16) {
    using T = std::conditional_t<decltype(is_bfloat16)::value, BFloat16, Float16>;
    visit_form(product.form, [&](auto form) {
      launch<T, decltype(form)::value, FewColumns<T>>(device, product, plan);
    });
  });
}

}  // namespace pco::gemm::dense

pco::gemm::Arch pco::gemm::current_arch(Gpu) {
  const auto kernel = dense::product_kernel<Float16, Form::kPlain, dense::ManyRows<Float16>>;
  if (gpu::compiled_arch(reinterpret_cast<const void*>(kernel)) < 80) return Arch::kPortable;
  return gpu::is_sm90() ? Arch::kHopper : Arch::kAmpere;
}

#else

pco::gemm::Arch pco::gemm::current_arch(Gpu) { return Arch::kPortable; }

void pco::gemm::dense::multiply_mma(Gpu, const Product&, const Plan&) {
  throw DeviceError("this build has no tensor-core kernels");
}

void pco::gemm::dense::multiply_few_columns(Gpu device, const Product& product, const Plan& plan) {
  multiply_mma(device, product, plan);
}

#endif
