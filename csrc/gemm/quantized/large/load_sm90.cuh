// Fills the stages of wgmma_sm90.cu. Each of the producer's warps takes a quarter of `a`, of the
// codes and of their scales.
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

  __device__ void start_run(int first_step) {
    convert();
    load(first_step + kRunSteps);
  }

  __device__ void write(int in_run, Stage<Decoder::kBits, kForm>& stage) const {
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
  __device__ static int first_row() { return threadIdx.x / (kScales * kRunSteps) * kScaledRows; }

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

template <typename T, typename Decoder, ScaleType kScale, Form kForm>
__device__ inline void produce(const Parameters& given, Shared<Decoder::kBits, kForm>& shared) {
  constexpr bool kIsPlain = kForm == Form::kPlain;
  constexpr int kBits = Decoder::kBits, kRowsBytes = kBox * 2 * kTileK;
  constexpr int kCodesBytes = kTileN * kTileK * kBits / 8 / kWarps;
  constexpr int kRanksBytes = kTileN * kRanks * sizeof(T) / kWarps;
  const Tiled& work = given.work;
  const bool gathers = kIsPlain && work.sources;
  const int warp = uniform(gpu::warp_in_block());
  const int n_step = uniform(given.n_step), part_steps = uniform(given.part_steps);
  Cursor at;
  const auto hand_over = [&](int bytes) {
    shared.ring.arrive_as_warp(at.stage, bytes, gathers);
    at.advance(kStages);
  };

  given.queue.for_each(shared.queue, [&](const Tile& tile) {
    RowGather<kTallRows> gather(work, tile, work.k * sizeof(T));
    ScaleReader<Decoder, kScale, kForm> scales(given, tile);
    const Tiled::Source own = work.source(half_of(tile, warp / 2), warp % 2 * kBox / 2);
    const StoredTerms<T> terms(work, half_of(tile, warp / 2), threadIdx.x % kBox);
    const auto matrix_of = [&](int part) -> int {
      return work.b[part].elements().index_of(tile.expert);
    };
    const int matrices[] = {matrix_of(kIsPlain ? own.part : 0), kIsPlain ? 0 : matrix_of(1)};
    const int top = tile.rows.first + warp * kBox;
    const bool has_rows = warp * kBox < tile.rows.count, loads_rows = has_rows && !gathers;

    const auto load_step = [&](int step, int in_run) {
      auto& stage = shared.stages[at.stage];
      shared.ring.wait_until_empty(at);
      const int part = !kIsPlain && step >= part_steps;
      const int start = (step - part * part_steps) * kTileK;
      if (cute::elect_one_sync()) {
        const BoxAt box =
            kIsPlain ? BoxAt{start / 16 * kBits, own.row, matrices[0]}
                     : BoxAt{tile.column * (kTileN / 16 * kBits), start + warp * (kTileK / kWarps),
                             part ? matrices[1] : matrices[0]};
        shared.ring.load(at.stage, given.codes[kIsPlain ? own.part : part], box,
                         &stage.weights[warp * kCodesBytes / 16]);
        if (loads_rows) {
          shared.ring.load(at.stage, given.a, {start, top + part * work.m, 0},
                           stage.a[warp * kBox]);
        }
      }
      if (gathers) gather.copy(in_run, stage.a);
      if (in_run == 0) scales.start_run(step);
      scales.write(in_run, stage);
      if (in_run == 0 && step == 0 && threadIdx.x == 0) shared.tiles[at.stage] = tile;
      if (kIsPlain && step == n_step - 1) stage.terms[threadIdx.x] = terms.get();
      hand_over(kCodesBytes + loads_rows * kRowsBytes);
    };
    for (int first = 0; first < n_step; first += kRunSteps) {
#pragma unroll
      for (int i = 0; i < kRunSteps; ++i) {
        if (i == 0 || first + i < n_step) load_step(first + i, i);
      }
      if (gathers) gather.start_next_run();
    }

    for (int step = 0; step < given.low_rank_steps; ++step) {
      auto& stage = shared.stages[at.stage];
      shared.ring.wait_until_empty(at);
      if (cute::elect_one_sync()) {
        const int rank = step * kRanks;
        shared.ring.load(at.stage, given.low_rank_b[kIsPlain ? own.part : 0],
                         kIsPlain ? BoxAt{own.row / 8 * 8, rank, tile.expert}
                                  : BoxAt{rank, own.row, tile.expert},
                         &stage.weights[warp * kRanksBytes / 16]);
        if (has_rows)
          shared.ring.load(at.stage, given.low_rank_a, {rank, top, 0}, stage.a[warp * kBox]);
      }
      hand_over(kRanksBytes + has_rows * kRowsBytes);
    }

    for (int result = 0; result < kConsumers; ++result)
      shared.ring.wait_until_empty(at), hand_over(0);
  });

  shared.ring.wait_until_empty(at);
  if (threadIdx.x == 0) shared.tiles[at.stage] = {};
  hand_over(0);
}

}  // namespace pco::gemm::quantized::large
