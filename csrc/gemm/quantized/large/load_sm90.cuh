// Fills the stages of wgmma_sm90.cu. One warpgroup loads `a`, and another the weights, since a warp
// has no time for both. Each of their warps takes a quarter.
#pragma once

#include "gemm/quantized/large/stages_sm90.cuh"
#include "gemm/sm90/gather_sm90.cuh"

namespace pco::gemm::quantized::large {

// Turns scales into a stage's factors. A warp loads those of a run of steps at once,
// during the run before. Each lane has one scale of 8 neighbouring rows, for one of these steps.
template <typename Decoder, ScaleType kScale, Form kForm>
class ScaleReader {
 public:
  __device__ ScaleReader(const Parameters& given, const Tile& tile)
      : given_(given), expert_(tile.expert), column_(gpu::lane() % kScales * kScaledColumns) {
    const Tiled& work = given.work;
    if constexpr (kForm == Form::kPlain) {
      const Tiled::Source from = work.source(half_of(tile, first_row() / kBox), first_row() % kBox);
      first_ =
          work.scales_of<kIsInteger>(tile, from.b, from.row / kScaledRows * kScaledRows, kScale);
    } else {
      column_ = min(tile.column * kTileN + column_, work.n - 1);
    }
    load(0);
  }

  // A step has no time for both converting and loading.
  __device__ void write(int step, int in_run, Stage<Decoder::kBits, kForm>& stage) {
    if (in_run == 0) convert();
    if (in_run == 1) load(step - 1 + kRunSteps);
    if (in_run != own_step()) return;
    auto* to = reinterpret_cast<uint4*>(&stage.factors[gpu::lane() % kScales][first_row()]);
    to[0] = {factors_[0], factors_[1], factors_[2], factors_[3]};
    to[1] = {factors_[4], factors_[5], factors_[6], factors_[7]};
  }

 private:
  static constexpr int kScales = Slab<kForm>::kScales;
  static constexpr bool kIsInteger = Decoder::kIsInteger;
  // Here the outer scale may change along K, so it cannot wait for the finished sums.
  static constexpr bool kHasOuter = kForm == Form::kTransposed && kScale == ScaleType::kE4M3;

  __device__ static int own_step() { return gpu::lane() / kScales % kRunSteps; }
  __device__ static int first_row() {
    return threadIdx.x % kWarpgroup / (kScales * kRunSteps) * kScaledRows;
  }

  __device__ void load(int first_step) {
    const Tiled& work = given_.work;
    const int step = min(first_step + own_step(), given_.n_step - 1);
    RowScales own = first_;
    int column = column_;
    if constexpr (kForm == Form::kPlain) {
      column = min(step * kTileK + column, work.k - 1);
    } else {
      const int part = step >= given_.part_steps;
      const int row =
          min((step - part * given_.part_steps) * kTileK + first_row(), work.k - kScaledRows);
      own = work.scales_of<kIsInteger>({expert_}, work.b[part], row, kScale);
      if constexpr (kHasOuter) outer_ = work.b[part].stored_outer_scale(expert_, row);
    }
#pragma unroll
    for (int i = 0; i < kScaledRows; ++i) {
      stored_[i] = Decoder::load(work, kScale, own, column);
      own.scales += given_.scales_pitch, own.zeros += work.b[0].row_groups;
    }
  }

  __device__ void convert() {
#pragma unroll
    for (int i = 0; i < kScaledRows; ++i) {
      if constexpr (kHasOuter) {
        factors_[i] = Decoder::factors_times(stored_[i], outer_.apply(1));
      } else {
        factors_[i] = Decoder::factors(given_.work, kScale, stored_[i]);
      }
    }
  }

  const Parameters& given_;
  int expert_, column_;
  RowScales first_ = {};
  StoredScales stored_[kScaledRows];
  formats::OuterScale outer_;
  uint32_t factors_[kScaledRows];
};

struct Step {
  int index, in_run;
  int part, start;  // Where it is along K.
  bool is_last;
};

// A tile's rows of `a`.
template <typename T, Form kForm>
class RowLoader {
 public:
  static constexpr bool kLoadsRows = true;

  __device__ RowLoader(const Parameters& given, const Tile& tile, int warp)
      : given_(given),
        gather_(given.work, tile, given.work.k * sizeof(T)),
        first_(warp * kBox),
        top_(tile.rows.first + first_),
        has_rows_(first_ < tile.rows.count) {}

  // These return the bytes that they have asked TMA for.
  template <typename Shared>
  __device__ int load(Shared& shared, int stage, Step step) {
    if (!given_.gathers<kForm>())
      return load_box(shared, stage, given_.a, {step.start, top_ + step.part * given_.work.m, 0});
    gather_.copy(step.in_run, shared.stages[stage].a);
    if (step.in_run == kRunSteps - 1) gather_.start_next_run();
    return 0;
  }

  template <typename Shared>
  __device__ int load_low_rank(Shared& shared, int stage, int rank) const {
    return load_box(shared, stage, given_.low_rank_a, {rank, top_, 0});
  }

 private:
  template <typename Shared>
  __device__ int load_box(Shared& shared, int stage, const CUtensorMap& map, BoxAt box) const {
    if (!has_rows_) return 0;
    if (cute::elect_one_sync()) shared.ring.load(stage, map, box, shared.stages[stage].a[first_]);
    return kBox * kTileK * sizeof(T);
  }

  const Parameters& given_;
  RowGather<kTallRows> gather_;
  int first_, top_;
  bool has_rows_;
};

// The same for its codes, and all that goes with them.
template <typename T, typename Decoder, ScaleType kScale, Form kForm>
class WeightLoader {
 public:
  static constexpr bool kLoadsRows = false;

  __device__ WeightLoader(const Parameters& given, const Tile& tile, int warp)
      : given_(given),
        tile_(tile),
        warp_(warp),
        own_(given.work.source(half_of(tile, warp / 2), warp % 2 * kBox / 2)),
        matrices_{matrix_of(kIsPlain ? own_.part : 0), kIsPlain ? 0 : matrix_of(1)},
        scales_(given, tile),
        terms_(given.work, kIsPlain ? half_of(tile, warp / 2) : Tile{},
               kIsPlain ? threadIdx.x % kBox : 0) {}

  __device__ int load(Shared<Decoder::kBits, kForm>& shared, int stage, Step step) {
    constexpr int kBits = Decoder::kBits, kBytes = kTileN * kTileK * kBits / 8 / kWarps;
    auto& to = shared.stages[stage];
    if (cute::elect_one_sync()) {
      const BoxAt box = kIsPlain ? BoxAt{step.start / 16 * kBits, own_.row, matrices_[0]}
                                 : BoxAt{tile_.column * (kTileN / 16 * kBits),
                                         step.start + warp_ * (kTileK / kWarps),
                                         step.part ? matrices_[1] : matrices_[0]};
      shared.ring.load(stage, given_.codes[kIsPlain ? own_.part : step.part], box,
                       &to.weights[warp_ * kBytes / 16]);
    }
    scales_.write(step.index, step.in_run, to);
    if (step.in_run == 0 && step.index == 0 && gpu::lane() == 0 && warp_ == 0)
      shared.tiles[stage] = tile_;
    if (kIsPlain && step.is_last) to.terms[threadIdx.x % kWarpgroup] = terms_.get();
    return kBytes;
  }

  __device__ int load_low_rank(Shared<Decoder::kBits, kForm>& shared, int stage, int rank) const {
    constexpr int kBytes = kTileN * kRanks * sizeof(T) / kWarps;
    if (cute::elect_one_sync()) {
      const BoxAt box = kIsPlain ? BoxAt{own_.row / 8 * 8, rank, tile_.expert}
                                 : BoxAt{rank, own_.row, tile_.expert};
      shared.ring.load(stage, given_.low_rank_b[kIsPlain ? own_.part : 0], box,
                       &shared.stages[stage].weights[warp_ * kBytes / 16]);
    }
    return kBytes;
  }

 private:
  static constexpr bool kIsPlain = kForm == Form::kPlain;

  __device__ int matrix_of(int part) const {
    return given_.work.b[part].elements().index_of(tile_.expert);
  }

  const Parameters& given_;
  const Tile& tile_;
  const int warp_;
  const Tiled::Source own_;
  const int matrices_[2];
  ScaleReader<Decoder, kScale, kForm> scales_;
  const StoredTerms<T> terms_;  // Only Form::kPlain has any.
};

// `warp` counts within its warpgroup.
template <typename Loader, int kBits, Form kForm>
__device__ __forceinline__ void produce(const Parameters& given, Shared<kBits, kForm>& shared,
                                        int warp) {
  const bool has_copies = Loader::kLoadsRows && given.gathers<kForm>();
  const int n_step = uniform(given.n_step), part_steps = uniform(given.part_steps);
  Cursor at;
  const auto fill = [&](auto load) {
    shared.ring.wait_until_empty(at);
    shared.ring.arrive_as_warp(at.stage, load(), has_copies);
    at.advance(kStages);
  };
  // A tile's stages for results are handed over late, so that the next one's lookups start early.
  int n_owed = 0;
  const auto hand_over_results = [&] {
#pragma unroll 1
    for (; n_owed > 0; --n_owed) fill([] { return 0; });
  };
  given.queue.for_each<kProducers>(shared.queue, [&](const Tile& tile, auto draw_next) {
    Loader loader(given, tile, warp);
    hand_over_results();
    for (int first = 0; first < n_step; first += kRunSteps) {
      if (first + kRunSteps >= n_step) draw_next();
#pragma unroll
      for (int i = 0; i < kRunSteps; ++i) {
        const int index = first + i, part = kForm != Form::kPlain && index >= part_steps;
        const Step step{index, i, part, (index - part * part_steps) * kTileK, index == n_step - 1};
        if (i == 0 || index < n_step) fill([&] { return loader.load(shared, at.stage, step); });
      }
    }
#pragma unroll 1
    for (int step = 0; step < given.low_rank_steps; ++step)
      fill([&] { return loader.load_low_rank(shared, at.stage, step * kRanks); });
    n_owed = given.result_stages();
  });
  hand_over_results();
  fill([&] { return threadIdx.x == 0 ? (shared.tiles[at.stage] = {}, 0) : 0; });
}

}  // namespace pco::gemm::quantized::large
