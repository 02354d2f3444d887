// A group is read twice: for its largest magnitude, and then from the cache for its codes. Outer
// scales take an earlier pass over the whole input.
#include <algorithm>
#include <mutex>

#include "cpu/for_each.h"
#include "formats/codes_cpu.h"
#include "quantization/quantize.h"

namespace pco::quantization {
namespace {

template <typename T>
PCO_CPU_CLONES uint32_t finite_amax(const T* x, int64_t size) {
  uint32_t amax = 0;
  for (int64_t i = 0; i < size; ++i) amax = max(amax, magnitude_bits(x[i]));
  if (amax < kExponentBits) return amax;
  amax = 0;  // Only the loop above vectorizes, so it goes first.
  for (int64_t i = 0; i < size; ++i) amax = max(amax, finite_magnitude_bits(x[i]));
  return amax;
}

template <typename T>
void find_outer_scales(const Quantize& work) {
  const Layout& layout = work.layout;
  const int64_t matrix_size = layout.outer_rows.value() * layout.width;
  std::mutex mutex;
  cpu::parallel_for(layout.n_row * layout.width, sizeof(T), [&](int64_t first, int64_t end) {
    for (int64_t matrix = first / matrix_size; first < end; ++matrix) {
      const int64_t size = min(end, (matrix + 1) * matrix_size) - first;
      const uint32_t amax = finite_amax(static_cast<const T*>(work.x) + first, size);
      first += size;
      const std::lock_guard lock(mutex);
      float& outer = layout.outer_scales[matrix].multiplier;
      outer = max(outer, outer_scale_for(amax, work.codec.largest));
    }
  });
}

// Writes the codes of a finite group whose elements start at `first`. Returns where they end.
template <typename T, int kBits, typename Scaling>
PCO_HOST_DEVICE uint8_t* encode_group(const Quantize& work, const Scaling& scaling, int64_t first,
                                      int64_t size, uint8_t* bytes) {
  const Codec codec = work.codec;
  const RandomBits random = work.random;
  const T* x = static_cast<const T*>(work.x) + first;
  uint32_t codes[kBlock + Bundle<kBits>::kCodes];
  for (int64_t done = 0; done < size; done += kBlock) {
    const int n = std::min<int64_t>(kBlock, size - done);
    const auto scaled = [&](int i) {
      return static_cast<float>(x[done + i]) * scaling.boost * scaling.multiplier;
    };
    if (work.stochastic) {
      for (int i = 0; i < n; ++i) codes[i] = codec.encode<kBits>(scaled(i), random(first, done, i));
    } else if (Scaling::kMayExceed) {
      for (int i = 0; i < n; ++i) codes[i] = codec.encode_saturating<kBits>(scaled(i));
    } else {
      for (int i = 0; i < n; ++i) codes[i] = codec.encode<kBits>(scaled(i));
    }
    std::fill_n(codes + n, Bundle<kBits>::kCodes, 0);
    const int n_byte = ceil_div(n * kBits, 8);
    pack<kBits>(codes, n_byte, bytes);
    bytes += n_byte;
  }
  return bytes;
}

// `size` is that of the block's groups.
template <typename T, typename S>
PCO_HOST_DEVICE void quantize_block(const Quantize& work, const Layout::Block& block,
                                    int64_t size) {
  const Layout& layout = work.layout;
  const Layout::Group& top = block.top;
  const int64_t n_row = S::kGroupSize > 0 ? 1 : block.n_row;
  uint32_t amax = 0;
  for (int64_t r = 0; r < n_row; ++r) {
    const T* x = static_cast<const T*>(work.x) + top.first + r * layout.width;
    for (int64_t i = 0; i < size; ++i) amax = max(amax, magnitude_bits(x[i]));
  }
  const float outer = S::kHasOuterScale ? layout.outer_scale(block.row).multiplier : 1;
  const Scaling<S::kScaleType> scaling(amax, work.codec.largest, outer);
  scaling.store(top.scale);
  if (!scaling.is_finite) work.invalid.report(top.first);
  for (int64_t r = 0; r < n_row; ++r) {
    uint8_t* const codes = top.codes + r * layout.row_stride;
    uint8_t* const end =
        scaling.is_finite
            ? encode_group<T, S::kBits>(work, scaling, top.first + r * layout.width, size, codes)
            : codes;
    std::fill(end, codes + top.n_byte, 0);
  }
}

// Whole groups of a small fixed size, whose elements, codes and scales all follow each other. Each
// step takes all of them, so that even the divisions for their scales vectorize.
template <typename T, typename S, int kGroups>
PCO_HOST_DEVICE void quantize_run(const Quantize& work, const Layout::Block& block) {
  constexpr int kSize = S::kGroupSize;
  const Codec codec = work.codec;
  const Layout::Group top = block.top;
  const T* x = static_cast<const T*>(work.x) + top.first;
  const float outer = S::kHasOuterScale ? work.layout.outer_scale(block.row).multiplier : 1;
  uint32_t amaxes[kGroups], codes[kGroups * kSize];
  for (int g = 0; g < kGroups; ++g) {
    uint32_t amax = 0;
#pragma omp simd reduction(max : amax)
    for (int i = 0; i < kSize; ++i) amax = max(amax, magnitude_bits(x[g * kSize + i]));
    amaxes[g] = amax;
  }
  float multipliers[kGroups];
  uint32_t scales[kGroups];  // As wide as the floats, so that they fill a vector too.
#pragma omp simd
  for (int g = 0; g < kGroups; ++g) {
    const Scaling<S::kScaleType> scaling(amaxes[g], codec.largest, outer);
    uint8_t byte;
    scaling.store(&byte);
    scales[g] = byte, multipliers[g] = scaling.multiplier;
  }
  for (int g = 0; g < kGroups; ++g) {
#pragma omp simd
    for (int i = 0; i < kSize; ++i) {
      codes[g * kSize + i] =
          codec.encode_saturating<S::kBits>(static_cast<float>(x[g * kSize + i]) * multipliers[g]);
    }
    if (amaxes[g] < kExponentBits) continue;
    work.invalid.report(top.first + g * kSize);
    std::fill_n(codes + g * kSize, kSize, 0);
  }
  std::copy_n(scales, kGroups, top.scale);
  pack<S::kBits>(codes, kGroups * kSize * S::kBits / 8, top.codes);
}

template <typename T, typename S>
PCO_CPU_CLONES void quantize_blocks(const Quantize& work, int64_t first, int64_t end) {
  for (int64_t index = first; index < end; ++index) {
    const Layout::Block block = work.layout.block(index);
    if constexpr (S::kGroupSize > 0) {
      constexpr int kGroups = 8;
      const int64_t left = (block.row + 1) * work.layout.width - block.top.first;
      if (!work.stochastic && work.layout.scale_stride == 1 && index + kGroups <= end &&
          left >= kGroups * S::kGroupSize) {
        quantize_run<T, S, kGroups>(work, block);
        index += kGroups - 1;
        continue;
      }
    }
    // Loops as short as a fixed group vectorize only if their length is a constant.
    if (S::kGroupSize > 0 && block.top.size == S::kGroupSize) {
      quantize_block<T, S>(work, block, S::kGroupSize);
    } else {
      quantize_block<T, S>(work, block, block.top.size);
    }
  }
}

}  // namespace

int64_t scratch_bytes(Cpu, const Quantize&) { return 0; }

void quantize(Cpu, const Quantize& work, void*) {
  const Layout& layout = work.layout;
  if (layout.outer_scales) {
    visit_up_to_float32(work.type,
                        [&](auto element) { find_outer_scales<decltype(element)>(work); });
  }
  for_ranges(work, layout.n_block(), layout.block_rows.value() * layout.group_size,
             [&](auto element, auto traits, int64_t first, int64_t end) {
               quantize_blocks<decltype(element), decltype(traits)>(work, first, end);
             });
}

}  // namespace pco::quantization

template void pco::for_each(Cpu, int64_t, const quantization::ResetOuterScale&);
