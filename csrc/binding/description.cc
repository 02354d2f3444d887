#include "binding/description.h"

#include <cstdlib>

namespace pco {
namespace {

// All but the last `count` axes.
Shape leading(const Shape& shape, size_t count) {
  return Shape(shape.begin(), shape.end() - std::min(count, shape.size()));
}

}  // namespace

Description::Description(const Op& op, const char* name, const std::string& format,
                         const std::string& layout, int64_t rows, int64_t columns, Shape sizes)
    : shape(std::move(sizes)) {
  const int arrangement = op.choose("layout", layout, {"planar", "packed", "reordered"});
  packed = arrangement == 1, reordered = arrangement == 2;
  const formats::Scheme* found = formats::find_scheme(format);
  if (!found) op.fail("format cannot be '", format, "'");
  scheme = *found;
  if (min(rows, columns) < 1) op.fail("group_size must be at least 1, but is ", min(rows, columns));
  if (scheme.group_size && (rows > 1 || columns != scheme.group_size)) {
    op.fail("group_size must be ", scheme.group_size, " for ", scheme.name, ", but is (", rows,
            ", ", columns, ")");
  }
  if (packed && (scheme.scale_type != formats::ScaleType::kFloat32 || rows > 1)) {
    op.fail("layout must be 'planar' for blocks and for scales of one byte, but is 'packed'");
  }
  if (scheme.is_integer() && (packed || rows > 1)) {
    op.fail(scheme.name, " has neither blocks nor the packed layout");
  }
  if (reordered && (!scheme.is_integer() || shape.size() < 2)) {
    op.fail(name, " can have an order only as matrices of integers");
  }
  width = size_from_end(shape, 0);
  if (width < 0) op.fail(name, " must have a last axis of known size, but has shape ", shape);
  if (shape.size() > kMaxRank || is_too_large(shape)) {
    const std::string shape_name = std::string(name) + ".shape";
    op.check_rank(shape_name.c_str(), shape);
    op.check_size(shape_name.c_str(), shape);
  }
  group_size = scheme.group_size ? scheme.group_size : clamp<int64_t>(width, 1, columns);
  block_rows = rows;
  update_sizes();
}

Description Description::parse(const Op& op, const char* name, const std::string& text) {
  const size_t first = text.find(' '), second = text.find(' ', first + 1);
  Shape numbers;
  const char* next = second == text.npos ? "" : text.c_str() + second;
  for (char* end;; next = end) {
    const int64_t number = std::strtoll(next, &end, 10);
    if (end == next) break;
    numbers.push_back(number);
  }
  const bool has_fp8_activations = next == std::string_view(" activations=fp8");
  if (numbers.size() < 2 || (*next && !has_fp8_activations))
    op.fail("'", text, "' does not describe a quantized tensor");
  Description parsed(op, name, text.substr(0, first), text.substr(first + 1, second - first - 1),
                     numbers[0], numbers[1], Shape(numbers.begin() + 2, numbers.end()));
  parsed.has_fp8_activations = has_fp8_activations;
  return parsed;
}

void Description::update_sizes() {
  n_matrix = count_of(leading(shape, 2));
  height = size_from_end(shape, 1);
  if (height >= 0) block_rows = clamp<int64_t>(height, 1, block_rows);
  outer_rows = max<int64_t>(height, 1);
}

Shape Description::shape_of(Field field) const {
  const bool is_stored = fields().contains(field), is_known = n_matrix >= 0 && height >= 0;
  const int64_t n_group =
      is_known ? n_matrix * ceil_div(height, block_rows) * row_groups() : kUnknown;
  const formats::Per per = formats::kFields[field].per;
  if (per == formats::Per::kGroup) return {is_stored ? n_group : 0, 1};
  if (per == formats::Per::kPart)
    return {is_stored ? n_matrix : 0, field == formats::kOrder ? width : 2};
  if (packed) return {n_group, group_stride()};
  Shape codes = leading(shape, 1);
  codes.push_back(row_stride());
  return codes;
}

}  // namespace pco
