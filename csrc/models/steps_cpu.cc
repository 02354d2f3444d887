#include "cpu/for_each.h"
#include "models/steps.h"

namespace pco::models {
namespace {

constexpr int64_t kTile = 32;

// Rows that lie a power of two apart share a set of the cache, so the tile passes through a buffer.
template <typename From, typename To>
PCO_CPU_CLONES void transpose_tile(const From* from, int64_t from_pitch, To* to, int64_t to_pitch,
                                   int height, int width) {
  From tile[kTile][kTile];
  for (int row = 0; row < height; ++row) {
    for (int column = 0; column < width; ++column)
      tile[column][row] = from[row * from_pitch + column];
  }
  for (int column = 0; column < width; ++column) {
    for (int row = 0; row < height; ++row) {
      if constexpr (std::is_same_v<From, To>) {
        to[column * to_pitch + row] = tile[column][row];
      } else {
        to[column * to_pitch + row] = static_cast<To>(static_cast<float>(tile[column][row]));
      }
    }
  }
}

template <typename From, typename To>
PCO_CPU_CLONES void cast(const From* from, To* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(static_cast<float>(from[i]));
}

template <typename From, typename To>
void convert_all(const Convert& work, const From* from, To* to) {
  const int64_t height = work.height, width = work.width;
  if (height == 1) {
    return cpu::parallel_for(
        work.n_matrix * width, sizeof(From) + sizeof(To),
        [&](int64_t first, int64_t end) { cast(from + first, to + first, end - first); });
  }
  const int64_t across = ceil_div(width, kTile);
  cpu::parallel_for(work.n_matrix * across, height * kTile * (sizeof(From) + sizeof(To)),
                    [&](int64_t first, int64_t end) {
                      for (int64_t strip = first; strip < end; ++strip) {
                        const int64_t start = strip / across * height * width;
                        const int64_t left = strip % across * kTile;
                        for (int64_t top = 0; top < height; top += kTile) {
                          transpose_tile(from + start + top * width + left, width,
                                         to + start + left * height + top, height,
                                         min(kTile, height - top), min(kTile, width - left));
                        }
                      }
                    });
}

}  // namespace

void convert(Cpu, const Convert& work) {
  visit_up_to_float32(work.from.type, [&](auto from) {
    visit_up_to_float32(work.to.type, [&](auto to) {
      convert_all(work, static_cast<const decltype(from)*>(work.from.data),
                  static_cast<decltype(to)*>(work.to.data));
    });
  });
}

}  // namespace pco::models

template void pco::for_each(Cpu, int64_t, const models::Embed&);
template void pco::for_each(Cpu, int64_t, const models::ScaleAdd&);
template void pco::for_each(Cpu, int64_t, const models::Join<uint16_t>&);
template void pco::for_each(Cpu, int64_t, const models::Join<Bytes16>&);
template void pco::for_each(Cpu, int64_t, const models::Advance&);
