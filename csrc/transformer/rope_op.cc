#include "binding/register.h"
#include "transformer/rope.h"

namespace pco::transformer {
namespace {

constexpr Op kRope("rope");

Shapes rope_shapes(const Shape& x, const Shape& positions, const Shape& frequencies, bool, float) {
  if (x.size() != 4 || x[3] > kMaxRopeHeadSize) {
    kRope.fail("x must have shape [batch, tokens, heads, size], with a size of at most ",
               kMaxRopeHeadSize, ", but has ", x);
  }
  kRope.check_shape("positions", positions, {x[0], x[1]});
  if (frequencies.size() != 1 || (x[3] >= 0 && frequencies[0] > x[3] / 2)) {
    kRope.fail("frequencies must have one axis, at most half as long as the last of x, ", x,
               ", but has shape ", frequencies);
  }
  return {x};
}

Dtypes rope_dtypes(DataType x, DataType, DataType) { return {x}; }

// With a direction of -1, `x` is the output's gradient.
template <int kDirection>
Tensors apply(const Tensor& x, const Tensor& positions, const Tensor& frequencies,
              bool is_interleaved, float scale) {
  const Argument given{kDirection > 0 ? "x" : "the output gradient", x};
  Tensor out;
  kRope.run({given, {"positions", positions}, {"frequencies", frequencies}}, [&](auto device) {
    const Shape shape = rope_shapes(x.shape(), positions.shape(), frequencies.shape(), false, 0)[0];
    kRope.check_dtype({"frequencies", frequencies}, DataType::FLOAT32);
    out = allocate(shape, x.dtype(), x.place());
    if (x.numel() == 0) return;
    rotate(device, {kRope.up_to_float32(given), shape[0] * shape[1], shape[2],
                    static_cast<int>(shape[3]), static_cast<int>(frequencies.numel()),
                    is_interleaved, kRope.integers({"positions", positions}),
                    static_cast<const float*>(data_of(frequencies)), scale, kDirection, x.data(),
                    out.data()});
  });
  return {out};
}

}  // namespace
}  // namespace pco::transformer

using namespace pco::transformer;
using paddle::Grad;

PD_BUILD_OP(pco_rope)
    .Inputs({"X", "Positions", "Frequencies"})
    .Attrs({"interleaved: bool", "scale: float"})
    .Outputs({"Out"})
    .SetKernelFn(PCO_KERNEL(kRope, apply<1>))
    .SetInferShapeFn(PCO_INFER_SHAPES(rope_shapes, 1))
    .SetInferDtypeFn(PD_INFER_DTYPE(rope_dtypes));

PD_BUILD_GRAD_OP(pco_rope)
    .Inputs({Grad("Out"), "Positions", "Frequencies"})
    .Attrs({"interleaved: bool", "scale: float"})
    .Outputs({Grad("X")})
    .SetKernelFn(PCO_KERNEL(kRope, apply<-1>))
    .SetInferShapeFn(PD_INFER_SHAPE(rope_shapes));

PCO_REFUSE_DOUBLE_GRAD(pco_rope, kRope, "X", "Out");
