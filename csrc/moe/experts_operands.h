// The operands of fused_experts, and the checks of their shapes. They come as one list, because a
// grad op with a list among several outputs fails in static programs.
#pragma once

#include <numeric>

#include "binding/products.h"
#include "moe/checks.h"
#include "moe/top_k.h"

namespace pco::moe {

inline constexpr Op kExperts("fused_experts");

// The order in the list. With kUp, kGateUp holds only the gate, and so does its bias.
enum Role { kX, kWeights, kGateUp, kUp, kDown, kGateUpBias, kUpBias, kDownBias, kRoleCount };

// A number for each role.
using ByRole = std::vector<int>;

// The list, cut into its roles. `sizes` gives each one's number of tensors.
template <typename Element>
class Operands {
 public:
  Operands(const std::vector<Element>& list, const ByRole& sizes) {
    const auto is_bad = [&](int64_t size) { return static_cast<size_t>(size) > list.size(); };
    if (sizes.size() != kRoleCount || std::any_of(sizes.begin(), sizes.end(), is_bad) ||
        std::accumulate(sizes.begin(), sizes.end(), size_t{0}) != list.size() || sizes[kX] != 1 ||
        sizes[kWeights] != 1 || !sizes[kGateUp] || !sizes[kDown] ||
        (sizes[kUpBias] > 0) != (sizes[kUp] && sizes[kGateUpBias])) {
      kExperts.fail("sizes ", Shape(sizes.begin(), sizes.end()), " do not fit ", list.size(),
                    " operands");
    }
    const Element* next = list.data();
    for (int role = 0; role < kRoleCount; next += sizes[role++])
      stacks_[role] = {next, sizes[role]};
  }

  Stack<Element> operator[](int role) const { return stacks_[role]; }
  const Element& x() const { return *stacks_[kX].first; }
  const Element& weights() const { return *stacks_[kWeights].first; }

 private:
  Stack<Element> stacks_[kRoleCount];
};

struct ExpertSizes {
  int64_t n_token, n_row, hidden, width, out;
};

inline ExpertSizes check_shapes(const Operands<Shape>& operands, const Shape& counts,
                                const Shape& rows, const Shape& sources) {
  if (rows.size() != 2 || rows[1] > kMaxChoices || counts.size() != 1 ||
      counts[0] > kMaxCountedExperts ||
      !(sources.size() == 1 || (sources.size() == 2 && may_equal(sources[0], counts[0])))) {
    kExperts.fail(
        "routing must come from route or assign, but its counts, rows and sources have shapes ",
        counts, ", ", rows, " and ", sources);
  }
  if (max(count_of(rows), count_of(sources)) > gemm::kMaxSize) {
    kExperts.fail("routing must have at most 2^30 choices, but its rows have shape ", rows);
  }
  kExperts.check_shape("routing.weights", operands.weights(), rows);
  const Shape& x = operands.x();
  if (x.size() != 2 || !may_equal(x[0], rows[0])) {
    kExperts.fail("x must have shape [", rows[0], ", hidden], a row for each token, but has ", x);
  }
  const auto check = [&](Role role, const char* name, const Shape& shape, const char* expected) {
    return operands[role] ? check_stack(kExperts, name, operands[role], counts[0], shape, expected)
                          : shape;
  };
  const bool separate = operands[kUp].n_tensor;
  const Shape first =
      check(kGateUp, "gate_up", {x[1], kUnknown}, separate ? "hidden, width" : "hidden, 2 * width");
  if (!separate && first[1] % 2 == 1) {
    kExperts.fail("gate_up must have as many gate as up columns, but has ", first[1], " in all");
  }
  check(kUp, "gate_up", first, "hidden, width");
  const int64_t width = separate || first[1] < 0 ? first[1] : first[1] / 2;
  const Shape down = check(kDown, "down", {width, kUnknown}, "width, out");
  check(kGateUpBias, "gate_up_bias", {first[1]}, separate ? "width" : "2 * width");
  check(kUpBias, "gate_up_bias", {first[1]}, "width");
  check(kDownBias, "down_bias", {down[1]}, "out");
  const ExpertSizes sizes{max(x[0], rows[0]), count_of(sources), first[0], down[0], down[1]};
  kExperts.check_size(
      "each buffer for this routing, gate_up and down",
      {max(sizes.n_row, sizes.n_token), std::max({sizes.hidden, 2 * sizes.width, sizes.out})});
  return sizes;
}

}  // namespace pco::moe
