// The operands of fused_experts, and the checks of their shapes. They come as one list, because a
// grad op with a list among several outputs fails in static programs.
#pragma once

#include "moe/checks.h"
#include "moe/routing/top_k.h"
#include "moe/weights.h"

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
  using List = std::vector<Element>;

  Operands(const List& list, const ByRole& sizes) { cut(sizes, stack_of(list), {}); }

  // Quantized matrices have no gradient, so their tensors come in a second list. The description of
  // float matrices is empty.
  Operands(const List& list, const ByRole& sizes, const List& stored, const std::string& gate_up,
           const std::string& down)
      : gate_up_(gate_up.empty() ? nullptr : &gate_up), down_(down.empty() ? nullptr : &down) {
    cut(sizes, stack_of(list), stack_of(stored));
  }

  // Their shapes, which `kept` is to hold.
  Operands<Shape> shapes(Shapes& kept) const {
    return mapped(kept, true, [](int, const Tensor& operand) { return operand.shape(); });
  }

  // An uninitialized gradient for each operand in the first list. It is empty unless `wanted`.
  Operands gradients(const ByRole& wanted, Tensors& kept) const {
    kExperts.check_shape("wanted", {static_cast<int64_t>(wanted.size())}, {kRoleCount});
    return mapped(kept, false, [&](int role, const Tensor& operand) {
      return allocate(wanted[role] ? operand.shape() : Shape{0}, operand.dtype(), x().place());
    });
  }

  Stack<Element> operator[](int role) const { return stacks_[role]; }
  const Element& x() const { return *stacks_[kX].first; }
  const Element& weights() const { return *stacks_[kWeights].first; }

  GivenWeight<Element> matrices(Role role) const {
    return {stacks_[role], role == kDown ? down_ : gate_up_};
  }

 private:
  template <typename>
  friend class Operands;

  Operands() = default;

  bool is_stored(int role) const {
    return role == kDown ? down_ : (role == kGateUp || role == kUp) ? gate_up_ : nullptr;
  }

  void cut(const ByRole& sizes, Stack<Element> list, Stack<Element> stored) {
    const int64_t n_operand = list.n_tensor + stored.n_tensor;
    bool fits = sizes.size() == kRoleCount && sizes[kX] == 1 && sizes[kWeights] == 1 &&
                sizes[kGateUp] && sizes[kDown] &&
                (sizes[kUpBias] > 0) == (sizes[kUp] && sizes[kGateUpBias]);
    for (int role = 0; fits && role < kRoleCount; ++role) {
      Stack<Element>& rest = is_stored(role) ? stored : list;
      fits = sizes[role] >= 0 && sizes[role] <= rest.n_tensor;
      stacks_[role] = {rest.first, sizes[role]};
      if (fits) rest = {rest.first + sizes[role], rest.n_tensor - sizes[role]};
    }
    if (fits && !list && !stored) return;
    kExperts.fail("sizes ", Shape(sizes.begin(), sizes.end()), " do not fit ", n_operand,
                  " operands");
  }

  template <typename Result, typename Function>
  Operands<Result> mapped(std::vector<Result>& kept, bool with_stored, Function function) const {
    Operands<Result> result;
    result.gate_up_ = gate_up_, result.down_ = down_;
    for (int role = 0; role < kRoleCount; ++role) {
      const int64_t count = with_stored || !is_stored(role) ? stacks_[role].n_tensor : 0;
      for (int64_t i = 0; i < count; ++i) kept.push_back(function(role, stacks_[role].first[i]));
      result.stacks_[role].n_tensor = count;
    }
    const Result* next = kept.data();
    for (Stack<Result>& stack : result.stacks_) stack.first = next, next += stack.n_tensor;
    return result;
  }

  const std::string *gate_up_ = nullptr, *down_ = nullptr;  // The descriptions, if quantized.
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
  const Shape first = check_weight(kExperts, "gate_up", operands.matrices(kGateUp), counts[0],
                                   {x[1], kUnknown}, "hidden", separate ? "width" : "2 * width");
  if (!separate && first[1] % 2 == 1) {
    kExperts.fail("gate_up must have as many gate as up columns, but has ", first[1], " in all");
  }
  if (separate)
    check_weight(kExperts, "gate_up", operands.matrices(kUp), counts[0], first, "hidden", "width");
  const int64_t width = separate || first[1] < 0 ? first[1] : first[1] / 2;
  const Shape down = check_weight(kExperts, "down", operands.matrices(kDown), counts[0],
                                  {width, kUnknown}, "width", "out");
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
