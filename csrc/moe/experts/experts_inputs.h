// The inputs of fused_experts, and the checks of their shapes. They come as one list, because a
// grad op with a list among several outputs fails in static programs.
#pragma once

#include "binding/products.h"
#include "moe/checks.h"
#include "moe/routing/top_k.h"

namespace pco::moe {

inline constexpr Op kExperts("fused_experts");

// The order in the list. If kUp is given, kGateUp and kGateUpBias hold only the gate's part, and
// so does its adapter.
enum Role {
  kX,
  kWeights,
  kGateUp,
  kUp,
  kDown,
  kGateUpBias,
  kUpBias,
  kDownBias,
  kGateUpA,
  kGateUpB,
  kUpA,
  kUpB,
  kDownA,
  kDownB,
  kRoleCount
};

// A number for each role. It may end before those of the adapters.
using ByRole = std::vector<int>;

inline bool is_wanted(const Tensors& grads) { return !grads.empty() && grads[0].numel() > 0; }

// The list, cut into its roles. T is Tensor, or Shape for shape inference.
template <typename T>
class ExpertInputs {
 public:
  using List = std::vector<T>;

  // `sizes` gives each role's number of tensors. Quantized matrices have no gradient, so their
  // fields come in a second list. The description of float matrices is empty.
  ExpertInputs(const List& list, const ByRole& sizes, Span<T> fields = {},
               const std::string& gate_up = kFloats, const std::string& down = kFloats)
      : gate_up_(gate_up), down_(down) {
    Span<T> floats = list;
    const int64_t n_tensor = floats.size + fields.size;
    bool fits = (sizes.size() == kGateUpA || sizes.size() == kRoleCount) && sizes[kX] == 1 &&
                sizes[kWeights] == 1 && sizes[kGateUp] && sizes[kDown] &&
                (sizes[kUpBias] > 0) == (sizes[kUp] && sizes[kGateUpBias]);
    for (int role = 0; fits && role < static_cast<int>(sizes.size()); ++role) {
      Span<T>& rest = is_quantized(role) ? fields : floats;
      fits = sizes[role] >= 0 && sizes[role] <= rest.size;
      if (fits) roles_[role] = rest.first(sizes[role]), rest = rest.after(sizes[role]);
    }
    if (fits && !floats && !fields) return;
    kExperts.fail("sizes ", Shape(sizes.begin(), sizes.end()), " do not fit ", n_tensor,
                  " operands");
  }

  Span<T> operator[](int role) const { return roles_[role]; }
  const T& x() const { return roles_[kX][0]; }
  const T& routing_weights() const { return roles_[kWeights][0]; }
  bool is_quantized(int role) const { return !description(role).empty(); }

  Weight<T> weight(Role role, const char* name) const {
    return roles_[role] ? Weight<T>(kExperts, name, roles_[role], description(role)) : Weight<T>();
  }

 private:
  static inline const std::string kFloats;

  const std::string& description(int role) const {
    return role == kDown ? down_ : role == kGateUp || role == kUp ? gate_up_ : kFloats;
  }

  const std::string &gate_up_, &down_;
  Span<T> roles_[kRoleCount];
};

// The two float32 matrices of an adapter, for each expert.
template <typename T>
struct AdapterPair {
  AdapterPair(const ExpertInputs<T>& inputs, Role first)
      : a(inputs.weight(first, "lora_A")), b(inputs.weight(Role(first + 1), "lora_B")) {}

  explicit operator bool() const { return a || b; }
  int64_t rank() const { return a.shape[1]; }

  void check(int64_t n_expert, int64_t n_in, int64_t n_out) {
    if (!*this) return;
    if (!a || !b) kExperts.fail("an adapter must have both lora_A and lora_B");
    a.check(n_expert, {n_in, kUnknown}, {"in", "rank"});
    b.check(n_expert, {rank(), n_out}, {"rank", "out"});
    for (const Shape& shape : {a.shape, b.shape}) {
      if (n_expert != 0 && count_of(shape) != 0 && count_of(shape) <= gemm::kMaxSize / 2) continue;
      kExperts.fail("an adapter's matrices must have 1 to 2^29 elements, but have shape ", shape);
    }
  }

  Weight<T> a, b;
};

// The experts' weights and the sizes of the block, after all shapes have been checked.
template <typename T>
struct CheckedExperts {
  CheckedExperts(const ExpertInputs<T>&, const Shape& counts, const Shape& rows,
                 const Shape& sources);

  Weight<T> gate_up, up, down, gate_up_bias, up_bias, down_bias;
  AdapterPair<T> adapters[3];  // Of `gate_up`, `up` and `down`.
  int64_t n_token, n_row, hidden, width, out;
};

template <typename T>
CheckedExperts<T>::CheckedExperts(const ExpertInputs<T>& inputs, const Shape& counts,
                                  const Shape& rows, const Shape& sources)
    : gate_up(inputs.weight(kGateUp, "gate_up")),
      up(inputs.weight(kUp, "gate_up")),
      down(inputs.weight(kDown, "down")),
      gate_up_bias(inputs.weight(kGateUpBias, "gate_up_bias")),
      up_bias(inputs.weight(kUpBias, "gate_up_bias")),
      down_bias(inputs.weight(kDownBias, "down_bias")),
      adapters{{inputs, kGateUpA}, {inputs, kUpA}, {inputs, kDownA}} {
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
  kExperts.check_shape("routing.weights", shape_of(inputs.routing_weights()), rows);
  const Shape x = shape_of(inputs.x());
  if (x.size() != 2 || !may_equal(x[0], rows[0])) {
    kExperts.fail("x must have shape [", rows[0], ", hidden], a row for each token, but has ", x);
  }
  const int64_t n_expert = counts[0];
  const char* const columns = up ? "width" : "2 * width";
  gate_up.check(n_expert, {x[1], kUnknown}, {"hidden", columns});
  const int64_t n_column = gate_up.shape[1];
  if (!up && n_column % 2 == 1) {
    kExperts.fail("gate_up must have as many gate as up columns, but has ", n_column, " in all");
  }
  up.check(n_expert, gate_up.shape, {"hidden", "width"});
  down.check(n_expert, {up || n_column < 0 ? n_column : n_column / 2, kUnknown}, {"width", "out"});
  n_token = max(x[0], rows[0]), n_row = count_of(sources);
  hidden = gate_up.shape[0], width = down.shape[0], out = down.shape[1];
  gate_up_bias.check(n_expert, {n_column}, {columns});
  up_bias.check(n_expert, {n_column}, {"width"});
  down_bias.check(n_expert, {out}, {"out"});
  if (adapters[1] && !up) kExperts.fail("up can have an adapter only if gate_up holds pairs");
  adapters[0].check(n_expert, hidden, n_column);
  adapters[1].check(n_expert, hidden, n_column);
  adapters[2].check(n_expert, width, out);
  kExperts.check_size("each buffer for this routing, gate_up and down",
                      {max(n_row, n_token), std::max({hidden, 2 * width, out})});
}

}  // namespace pco::moe
