// A team of threads, from one to a block, takes a group. Each thread keeps a run of it in registers
// while the team finds the largest magnitude, so the input is read once. Hardware fp8 leaves memory
// bandwidth as the limit, and the software encoder comes close to the limit on instructions.
//
// A group too long for a block is cut into pieces, and takes an earlier launch for its magnitude.
// Scratch: then 4 bytes a group.
#include "common/memory.h"
#include "common/warp.cuh"
#include "quantization/gpu_stage.cuh"
#include "quantization/kernels.h"

namespace pco::quantization {
namespace {

using gpu::kWarp;

constexpr int kRun = 16;  // Elements: 16 bytes of fp8, and whole words of any format.
constexpr int kRuns = 2;
constexpr int kUsualThreads = 128;  // A block has as many teams as fit in these, and at least one.
constexpr int kMostThreads = 512;
constexpr int kPiece = kMostThreads * kRuns * kRun;

struct Teams {
  Divisor size;    // In threads.
  int in_block;    // Teams.
  Divisor pieces;  // Teams for a group.
  bool whole;      // Whether every run is whole and aligned.
  bool uniform;    // Whether all groups are alike, and of one piece. They are then quicker to find.
  bool staged;     // Whether some group's codes are not aligned.
  int64_t n_group, n_thread;
  uint32_t* amaxes;  // For each group, if it has several pieces.

  explicit Teams(const Quantize& work, void* scratch = nullptr)
      : amaxes(static_cast<uint32_t*>(scratch)) {
    const Layout& layout = work.layout;
    const int64_t threads = ceil_div(layout.group_size, kRun * kRuns);
    size = Divisor(size_for(lesser<int64_t>(threads, kMostThreads)));
    in_block = greater<int>(kUsualThreads / size.value(), 1);
    pieces = Divisor(ceil_div(threads, kMostThreads));
    uniform = pieces.value() == 1 && layout.width % layout.group_size == 0;
    // Runs can go out by words, but fp8 has the instructions to spare, and staging is faster.
    const int alignment = work.codec.format.bits() == 8 ? gpu::kVectorBytes : 4;
    staged = (layout.row_stride | layout.group_stride) % alignment != 0;
    n_group = layout.n_group();
    n_thread = n_group * pieces.value() * size.value();
    whole =
        gpu::misalignment(work.x) == 0 && layout.width % kRun == 0 && layout.group_size % kRun == 0;
  }

  // A power of two finds its magnitude faster, which makes up for a few idle threads.
  static int size_for(int needed) {
    const int power = 1 << bit_width(needed - 1);
    return 8 * needed >= 7 * power ? power : needed;
  }
};

// A thread's runs. Past the end of the group, they hold zeros.
template <typename T>
struct Share {
  static constexpr int kWidth = gpu::Vector<T>::kSize, kVectors = kRun / kWidth;
  int64_t index;  // Of the group.
  Layout::Group group;
  int64_t piece_start = 0;
  int starts[kRuns];  // From there,
  int size, n_byte;   // as are these.
  gpu::Vector<T> vectors[kRuns][kVectors] = {};

  __device__ Share(const Quantize& work, const Teams& teams) {
    const Layout& layout = work.layout;
    const int own_team = teams.size.divide_small(threadIdx.x), threads = teams.size.value();
    index = int64_t{blockIdx.x} * teams.in_block + own_team;
    if (teams.amaxes) {
      const int64_t team = index;
      index = teams.pieces.divide(team);
      piece_start = (team - index * teams.pieces.value()) * kPiece;
    }
    if (teams.uniform) {
      group = {index * layout.group_size, layout.group_size, layout.group_bytes,
               layout.codes + index * layout.group_stride,
               layout.scales + index * layout.scale_stride};
      size = layout.group_size, n_byte = layout.group_bytes;
    } else {
      group = layout.group(index);
      const int bits = work.codec.format.bits();
      const int64_t skipped_bytes = piece_start / 8 * bits;
      size = clamp<int64_t>(group.size - piece_start, 0, kPiece);
      n_byte = clamp<int64_t>(group.n_byte - skipped_bytes, 0, kPiece / 8 * bits);
      group.codes += skipped_bytes;
    }
    if (index >= teams.n_group) size = n_byte = 0;
    const T* x = static_cast<const T*>(work.x);
    const int64_t first = group.first + piece_start;
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      starts[r] = ((r - own_team) * threads + threadIdx.x) * kRun;
    }
    if (teams.whole) {
#pragma unroll
      for (int i = 0; i < kRuns * kVectors; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        if (starts[r] < size) vectors[r][v] = gpu::load_aligned(x + first + starts[r] + v * kWidth);
      }
      return;
    }
    load_unaligned(x, layout.n_row * layout.width, first);
  }

  // A run takes one more aligned vector than it has, and all runs are shifted alike.
  __device__ void load_unaligned(const T* x, int64_t n_element, int64_t first) {
    const int offset = gpu::misalignment(x + first), lead = offset / sizeof(T);
    const int past = lesser(starts[kRuns - 1] + kRun, size) + lead;
    if (first + starts[0] < lead || first - lead + ((past + kWidth - 1) & -kWidth) > n_element) {
#pragma unroll
      for (int i = 0; i < kRuns * kVectors; ++i) {
        const int r = i / kVectors, v = i % kVectors, start = starts[r] + v * kWidth;
        vectors[r][v] =
            gpu::assemble<T>([&](int e) { return start + e < size ? x[first + start + e] : T{}; });
      }
      return;
    }
    gpu::Vector<T> aligned[kRuns][kVectors + 1] = {};
#pragma unroll
    for (int i = 0; i < kRuns * (kVectors + 1); ++i) {
      const int r = i / (kVectors + 1), v = i % (kVectors + 1), start = starts[r] + v * kWidth;
      if (start < past) aligned[r][v] = gpu::load_aligned(x + first - lead + start);
    }
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        vectors[r][v] = gpu::join(aligned[r][v], aligned[r][v + 1], offset);
      const int left = size - starts[r];
      if (left >= kRun) continue;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) vectors[r][v].take({}, left - v * kWidth);
    }
  }

  __device__ float get(int r, int i) const {
    return static_cast<float>(vectors[r][i / kWidth].get(i % kWidth));
  }

  // As float32 bits. Magnitudes compare as integers, and two 16-bit ones at a time.
  __device__ uint32_t amax() const {
    uint32_t high = 0, low = 0;
#pragma unroll
    for (int w = 0; w < kRuns * kVectors * 4; ++w) {
      const uint32_t word = vectors[w / 4 / kVectors][w / 4 % kVectors].words[w % 4];
      high = greater(high, word * 2);
      if (sizeof(T) == 2) low = greater(low, word * (2 << 16));
    }
    const auto bits = static_cast<Unsigned<sizeof(T)>>(greater(high, low) >> (33 - 8 * sizeof(T)));
    return bit_cast<uint32_t>(static_cast<float>(bit_cast<T>(bits))) & ~kSignBit;
  }
};

// The whole block calls it. Teams whose size is no power of two straddle warps, and may leave the
// last one short, so they meet in shared memory alone.
__device__ inline uint32_t team_max(uint32_t value, const Teams& teams) {
  __shared__ uint32_t of_warps[kMostThreads / kWarp];
  const int size = teams.size.value();
  if (size & (size - 1)) {
    __shared__ uint32_t of_teams[kUsualThreads];
    uint32_t& own = of_teams[teams.size.divide_small(threadIdx.x)];
    if (threadIdx.x < teams.in_block) of_teams[threadIdx.x] = 0;
    __syncthreads();
    atomicMax(&own, value);
    __syncthreads();
    return own;
  }
  if (size < kWarp) {
    for (int distance = 1; distance < size; distance *= 2) {
      value = greater(value, gpu::shuffle_xor(value, distance));
    }
    return value;
  }
  value = gpu::warp_max(value);
  if (size == kWarp) return value;
  if (gpu::lane() == 0) of_warps[gpu::warp_in_block()] = value;
  __syncthreads();
  return gpu::warp_max(of_warps[gpu::warp_in_block() ^ (gpu::lane() & (size / kWarp - 1))]);
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads) amax_kernel(Quantize work, Teams teams) {
  gpu::begin_kernel();
  const Share<T> share(work, teams);
  const uint32_t amax = team_max(share.amax(), teams);
  if (threadIdx.x == 0) atomicMax(teams.amaxes + share.index, amax);
}

// Ada and later convert to OCP's fp8 in hardware, to the same bits as the encoder.
template <int kBits>
__device__ inline bool encode_in_hardware(const Format& format, const float (&values)[kRun],
                                          Codes<kBits, kRun>& codes) {
#if PCO_PTX >= 890
  if constexpr (kBits == 8) {
    if (format.reserved_codes == 0) return false;
    uint16_t pairs[kRun / 2];
    if (format.exponent_bits == 4) {
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
            : "=h"(pairs[i / 2])
            : "f"(values[i + 1]), "f"(values[i]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;"
            : "=h"(pairs[i / 2])
            : "f"(values[i + 1]), "f"(values[i]));
      }
    }
#pragma unroll
    for (int w = 0; w < kRun / 4; ++w)
      codes.words[w] = pairs[2 * w] | uint32_t{pairs[2 * w + 1]} << 16;
    return true;
  }
#endif
  return false;
}

// In the packed layout, a thread that is a team by itself leaves a gap for a scale.
template <int kBits>
using CodeStage = Stage<kRuns * Codes<kBits, kRun>::kBytes + sizeof(float)>;

template <typename T, int kBits, bool kStochastic>
__global__ void __launch_bounds__(kMostThreads) quantize_kernel(Quantize work, Teams teams) {
  gpu::begin_kernel();
  const Share<T> share(work, teams);
  const Layout::Group& group = share.group;
  const uint32_t amax = teams.amaxes ? teams.amaxes[share.index] : team_max(share.amax(), teams);
  const Scaling scaling(amax, work.codec.largest);
  const auto write_scale = [&] {
    if (share.starts[0] != 0 || share.piece_start != 0 || share.size == 0) return;
    store_scale(group.scale, scaling.scale);
    if (!scaling.is_finite && work.bad_from_end) {
      atomic_max(work.bad_from_end, teams.n_group - share.index);
    }
  };
  constexpr int kBytes = Codes<kBits, kRun>::kBytes;
  __shared__ CodeStage<kBits> stage;
  if (teams.staged) {
    const int64_t after = teams.n_thread - 1 - gpu::thread_in_grid();
    stage.open(group.codes, share.n_byte,
               after == 0 || (after > 0 && threadIdx.x == blockDim.x - 1));
  } else {
    write_scale();
  }
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    const int first_byte = static_cast<uint32_t>(share.starts[r]) / kRun * kBytes;
    if (first_byte >= share.n_byte) break;
    float values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = share.get(r, i) * scaling.multiplier;
    if (scaling.boost != 1) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        values[i] = share.get(r, i) * scaling.boost * scaling.multiplier;
    }
    Codes<kBits, kRun> codes = {};
    if (scaling.is_finite &&
        (kStochastic || !encode_in_hardware(work.codec.format, values, codes))) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        codes.put(i, kStochastic
                         ? work.codec.encode<kBits>(
                               values[i],
                               work.random(group.first, share.piece_start + share.starts[r], i))
                         : work.codec.encode<kBits>(values[i]));
      }
    }
    if (teams.staged) {
      stage.put(group.codes + first_byte, codes);
    } else {
      codes.store(group.codes + first_byte, share.n_byte - first_byte);
    }
  }
  if (!teams.staged) return;
  stage.write();
  write_scale();
}

}  // namespace

int64_t scratch_bytes(Gpu, const Quantize& work) {
  return Teams(work).pieces.value() > 1 ? work.layout.n_group() * sizeof(uint32_t) : 0;
}

void quantize(Gpu device, const Quantize& work, void* scratch) {
  const Teams teams(work, scratch);
  const int threads = teams.in_block * teams.size.value();
  const gpu::Grid grid{ceil_div(teams.n_thread, threads), threads};
  visit_up_to_float32(work.type, [&](auto element) {
    using T = decltype(element);
    if (teams.amaxes) {
      fill_zero(device, teams.amaxes, scratch_bytes(device, work));
      gpu::launch(device, grid, amax_kernel<T>, work, teams);
    }
    visit_bits(work.codec.format, [&](auto bits) {
      constexpr int kBits = decltype(bits)::value;
      const int stage_bytes = teams.staged ? CodeStage<kBits>::shared_bytes(threads) : 0;
      gpu::launch(
          device, {grid.blocks, threads, stage_bytes},
          work.stochastic ? quantize_kernel<T, kBits, true> : quantize_kernel<T, kBits, false>,
          work, teams);
    });
  });
}

}  // namespace pco::quantization
