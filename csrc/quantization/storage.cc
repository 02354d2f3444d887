#include "quantization/storage.h"

namespace pco::quantization {
namespace {

// All but the last `count` axes.
Shape leading(const Shape& shape, size_t count) {
  return Shape(shape.begin(), shape.end() - std::min(count, shape.size()));
}

uint8_t* as_bytes(const void* data) { return static_cast<uint8_t*>(const_cast<void*>(data)); }

}  // namespace

const Scheme* find_scheme(const std::string& name) {
  for (const Scheme& scheme : kSchemes) {
    if (name == scheme.name) return &scheme;
  }
  return nullptr;
}

Storage::Storage(const Op& op, const std::string& name, const Description& given)
    : shape(given.shape), packed(op.choose("layout", given.layout, {"planar", "packed"}) == 1) {
  if (!find_scheme(given.format)) op.fail("format cannot be '", given.format, "'");
  scheme = *find_scheme(given.format);
  const int64_t least = min(given.block_rows, given.group_size);
  if (least < 1) op.fail("group_size must be at least 1, but is ", least);
  if (scheme.group_size && (given.block_rows > 1 || given.group_size != scheme.group_size)) {
    op.fail("group_size must be ", scheme.group_size, " for ", scheme.name, ", but is (",
            given.block_rows, ", ", given.group_size, ")");
  }
  if (packed && (scheme.scale_type != ScaleType::kFloat32 || given.block_rows > 1)) {
    op.fail("layout must be 'planar' for blocks and for scales of one byte, but is 'packed'");
  }
  if (width() < 0) op.fail(name, " must have a last axis of known size, but has shape ", shape);
  if (shape.size() > kMaxRank || is_too_large(shape)) {
    op.check_rank((name + ".shape").c_str(), shape);
    op.check_size((name + ".shape").c_str(), shape);
  }
  group_size = scheme.group_size ? scheme.group_size : clamp<int64_t>(width(), 1, given.group_size);
  block_rows = height() < 0 ? given.block_rows : clamp<int64_t>(height(), 1, given.block_rows);
  outer_rows = max<int64_t>(height(), 1);
}

Shape Storage::codes_shape() const {
  if (packed) return {n_scale(), group_stride()};
  Shape codes = leading(shape, 1);
  codes.push_back(row_stride());
  return codes;
}

int64_t Storage::n_matrix() const { return count_of(leading(shape, 2)); }

int64_t Storage::n_scale() const {
  if (n_matrix() < 0 || height() < 0) return kUnknown;
  return n_matrix() * ceil_div(height(), block_rows) * row_groups();
}

int64_t Storage::group_stride() const {
  return bytes_for(group_size) + (packed ? size_of(scheme.scale_type) : 0);
}

int64_t Storage::last_bytes() const {
  return bytes_for(packed ? group_size : width() - (row_groups() - 1) * group_size);
}

int64_t Storage::row_stride() const {
  if (packed || row_groups() == 0) return row_groups() * group_stride();
  return (row_groups() - 1) * group_stride() + last_bytes();
}

Layout Storage::layout(const void* codes, const void* scales, const void* outer_scales) const {
  return {n_matrix() * height(),
          width(),
          group_size,
          Divisor(row_groups()),
          last_bytes(),
          bytes_for(group_size),
          row_stride(),
          group_stride(),
          packed ? group_stride() : size_of(scheme.scale_type),
          as_bytes(codes),
          packed ? as_bytes(codes) + bytes_for(group_size) : as_bytes(scales),
          scheme.scale_type,
          Divisor(height()),
          Divisor(block_rows),
          Divisor(ceil_div(height(), block_rows)),
          static_cast<OuterScale*>(const_cast<void*>(outer_scales)),
          Divisor(outer_rows)};
}

}  // namespace pco::quantization
