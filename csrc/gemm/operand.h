// One side of a product: its number type, where its elements are, and the scales that go with them.
#pragma once

#include "formats/schemes.h"

namespace pco::gemm {

using formats::Element;
using formats::ScaleType;

// An array for each expert: slices of one tensor, or the tensors of a list.
struct Arrays {
  char* base = nullptr;
  int64_t step = 0;                // In bytes. With 0, all experts share one array.
  const int64_t* index = nullptr;  // For a list: the steps from `base` to each expert's array.
  int64_t max_index = 0;

  static Arrays at(const void* data) { return {static_cast<char*>(const_cast<void*>(data))}; }

  PCO_HOST_DEVICE int64_t index_of(int expert) const { return index ? index[expert] : expert; }

  template <typename T>
  PCO_HOST_DEVICE T* of(int expert) const {
    return reinterpret_cast<T*>(base + step * index_of(expert));
  }

  bool are_aligned(int bytes) const {
    return reinterpret_cast<uintptr_t>(base) % bytes == 0 && step % bytes == 0;
  }
};

struct Operand {
  Element element;
  Arrays fields[formats::kFieldCount];  // Floats take the place of the codes.

  // The rest describes a quantized operand.
  EnumSet<formats::Field> stored;
  ScaleType scale_type;
  int group_size, block_rows;  // The columns and the rows that share a scale.
  int row_groups;              // The scales along a row.
  // The rows that share an outer scale or an order. 0 if the experts differ in it or in their type
  // of scale.
  int outer_rows;

  PCO_HOST_DEVICE const Arrays& elements() const { return fields[formats::kCodes]; }
  PCO_HOST_DEVICE const Arrays& scales() const { return fields[formats::kScales]; }

  // Whether one kernel can take both as parts of `b`.
  bool is_like(const Operand& other) const {
    return element == other.element && !(stored != other.stored) &&
           scale_type == other.scale_type && group_size == other.group_size &&
           block_rows == other.block_rows;
  }

  PCO_HOST_DEVICE formats::OuterScale stored_outer_scale(int expert, int row) const {
    return fields[formats::kOuterScales].of<formats::OuterScale>(expert)[row / outer_rows];
  }

  // The factor for a row's finished sum.
  float outer_scale(int expert, int row) const {
    return fields[formats::kOuterScales].base ? stored_outer_scale(expert, row).apply(1) : 1;
  }
};

}  // namespace pco::gemm
