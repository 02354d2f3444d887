// Pass 1 packs the mask to bits and counts each tile. A running sum of the counts gives each tile
// its first index in `value`, so that pass 2 can hand tiles to threads.
// Scratch: 1 bit a cell and 8 bytes a tile.
#include "cpu/threads.h"

#include <algorithm>
#include <numeric>

#include "core/memory.h"
#include "scatter/scatter.h"
#include "scatter/scatter_simd_cpu.h"

namespace pco::scatter {
namespace {

constexpr int kWord = Selection::kWordCells;
constexpr int kTile = Selection::kElementTileCells;
// Shorter rows are faster as single elements than as one memcpy each.
constexpr int64_t kMinRowBytes = 32;

template <typename T>
void read_into(const Broadcast& array, int64_t begin, int64_t n, T* to) {
  const T* data = static_cast<const T*>(array.data);
  for (int64_t done = 0; done < n;) {
    const IndexMap::Segment segment = array.map.segment(begin + done);
    const int64_t length = std::min(segment.length, n - done);
    if (array.map.strides[0] == 0) {
      std::fill_n(to + done, length, data[segment.offset]);
    } else {
      std::copy_n(data + segment.offset, length, to + done);
    }
    done += length;
  }
}

// Returns `n` elements of a broadcast array. If they are not contiguous there, it copies them to
// `buffer`.
template <typename T>
const T* read(const Broadcast& array, int64_t begin, int64_t n, T* buffer) {
  const IndexMap::Segment segment = array.map.segment(begin);
  if (array.map.strides[0] == 1 && segment.length >= n) {
    return static_cast<const T*>(array.data) + segment.offset;
  }
  read_into(array, begin, n, buffer);
  return buffer;
}

PCO_CPU_CLONES void pack_tiles(const Selection& selection, int64_t first, int64_t end) {
  const int tile_cells = selection.tile_words * kWord;
  uint8_t buffer[kTile];
  for (int64_t tile = first; tile < end; ++tile) {
    const int n = std::min<int64_t>(tile_cells, selection.n_cell - tile * tile_cells);
    const uint8_t* mask = read(selection.mask, tile * tile_cells, n, buffer);
    int count = 0;
    for (int w = 0; w < selection.tile_words; ++w) {
      const int left = n - w * kWord;
      const uint32_t word = left > 0 ? pack_word(mask + w * kWord, std::min(left, kWord)) : 0;
      selection.words[tile * selection.tile_words + w] = word;
      count += popcount(word);
    }
    selection.offsets[tile + 1] = count;
  }
}

// A tile of single elements. Selected ones that get no value count as not selected.
struct Tile {
  int64_t begin;
  int size;
  int64_t source;
  int count;

  Tile(const Selection& selection, int64_t index, int64_t n_value, int64_t cutoff)
      : begin(index * kTile),
        size(std::min<int64_t>(kTile, selection.n_cell - begin)),
        source(std::min(selection.offsets[index], n_value)),
        count(std::min(selection.offsets[index + 1], n_value) - source),
        words_(selection.words + begin / kWord),
        reach_(clamp<int64_t>(cutoff - begin, 0, kTile)) {}

  // Calls `step(start, bits, n)` for each word.
  template <typename Step>
  void for_words(Step step) const {
    for (int start = 0; start < size; start += kWord) {
      const int reach = reach_ - start;
      const uint32_t reached = reach >= kWord ? ~0u : low_bits(std::max(reach, 0));
      step(start, words_[start / kWord] & reached, std::min(size - start, kWord));
    }
  }

 private:
  const uint32_t* words_;
  int reach_;
};

template <typename T>
void scatter_elements(const Selection& selection, int64_t n_value, const Broadcast& x,
                      const T* value, T* out) {
  const int64_t cutoff = selection.cutoff(n_value);
  cpu::parallel_for(selection.n_tile, 2 * kTile * sizeof(T), [&](int64_t first, int64_t end) {
    T x_buffer[kTile], padded[kTile + kWord];
    for (int64_t index = first; index < end; ++index) {
      const Tile tile(selection, index, n_value, cutoff);
      T* to = out + tile.begin;
      if (tile.count == 0) {
        if (out != x.data) read_into(x, tile.begin, tile.size, to);
        continue;
      }
      const T* kept = read(x, tile.begin, tile.size, x_buffer);
      const T* dense = value + tile.source;
      if (tile.source + tile.count + kWord > n_value) {
        std::fill_n(std::copy_n(dense, tile.count, padded), kWord, T{});
        dense = padded;
      }
      tile.for_words([&](int start, uint32_t bits, int n) {
        dense += expand_word(bits, n, kept + start, dense, to + start);
      });
    }
  });
}

template <typename T>
void gather_elements(const Selection& selection, int64_t n_value, const T* grad, T* x_grad,
                     T* value_grad) {
  const int64_t cutoff = selection.cutoff(n_value);
  cpu::parallel_for(selection.n_tile, 2 * kTile * sizeof(T), [&](int64_t first, int64_t end) {
    // The inner loop writes past its last value, and must not reach the next thread's values.
    const int64_t own_end = std::min(selection.offsets[end], n_value);
    T discarded[kTile], padded[kTile + kWord];
    for (int64_t index = first; index < end; ++index) {
      const Tile tile(selection, index, n_value, cutoff);
      const bool has_room = tile.source + tile.count + kWord <= own_end;
      T* dense = has_room ? value_grad + tile.source : padded;
      T* kept = x_grad ? x_grad + tile.begin : discarded;
      tile.for_words([&](int start, uint32_t bits, int n) {
        dense += compress_word(bits, n, grad + tile.begin + start, kept + start, dense);
      });
      if (!has_room) std::copy_n(padded, tile.count, value_grad + tile.source);
    }
  });
}

// Cuts the output into pieces of rows, and calls `taken(begin, n, source)` for those that come from
// `value` and `kept(begin, n)` for the rest. Threads share elements, since there may be few rows.
template <typename Taken, typename Kept>
void for_row_pieces(const Selection& selection, const Problem& problem, Taken taken, Kept kept) {
  const int64_t length = selection.cell_size.value();
  cpu::parallel_for(problem.size, 2 * problem.element_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin / length; begin < end; ++row) {
      const int64_t n = std::min(end, (row + 1) * length) - begin;
      int64_t source = selection.row_source(row), n_taken = 0;
      if (source >= 0) {
        source += begin - row * length;
        n_taken = clamp<int64_t>(problem.n_value - source, 0, n);
      }
      if (n_taken > 0) taken(begin, n_taken, source);
      if (n_taken < n) kept(begin + n_taken, n - n_taken);
      begin += n;
    }
  });
}

}  // namespace

Selection plan(Cpu, const Problem& problem, Arena& arena) {
  const int64_t row = row_length(problem.mask);
  const bool by_rows = row * problem.element_bytes >= kMinRowBytes;
  return Selection(problem.mask, problem.size, by_rows ? row : 1, arena);
}

void select(Cpu, const Selection& selection) {
  cpu::parallel_for(selection.n_tile, selection.tile_words * kWord,
                    [&](int64_t first, int64_t end) { pack_tiles(selection, first, end); });
  selection.offsets[0] = 0;
  std::partial_sum(selection.offsets, selection.offsets + selection.n_tile + 1, selection.offsets);
}

void scatter(Cpu, const Problem& problem, const Selection& selection, const Broadcast& x,
             const void* value_bytes, void* out_bytes) {
  visit_size(problem.element_bytes, [&](auto element) {
    using T = decltype(element);
    const T* value = static_cast<const T*>(value_bytes);
    T* out = static_cast<T*>(out_bytes);
    if (!selection.by_rows()) return scatter_elements(selection, problem.n_value, x, value, out);
    for_row_pieces(
        selection, problem,
        [&](int64_t i, int64_t n, int64_t source) { std::copy_n(value + source, n, out + i); },
        [&](int64_t i, int64_t n) {
          if (out != x.data) read_into(x, i, n, out + i);
        });
  });
}

void gather(Cpu cpu, const Problem& problem, const Selection& selection, const void* grad_bytes,
            void* x_grad_bytes, void* value_grad_bytes) {
  visit_size(problem.element_bytes, [&](auto element) {
    using T = decltype(element);
    const T* grad = static_cast<const T*>(grad_bytes);
    T* x_grad = static_cast<T*>(x_grad_bytes);
    T* value_grad = static_cast<T*>(value_grad_bytes);
    const int64_t used = std::min(selection.total(), problem.n_value);
    fill_zero(cpu, value_grad + used, (problem.n_value - used) * sizeof(T));
    if (!selection.by_rows()) {
      return gather_elements(selection, problem.n_value, grad, x_grad, value_grad);
    }
    for_row_pieces(
        selection, problem,
        [&](int64_t i, int64_t n, int64_t source) {
          std::copy_n(grad + i, n, value_grad + source);
          if (x_grad) std::fill_n(x_grad + i, n, T{});
        },
        [&](int64_t i, int64_t n) {
          if (x_grad) std::copy_n(grad + i, n, x_grad + i);
        });
  });
}

}  // namespace pco::scatter
