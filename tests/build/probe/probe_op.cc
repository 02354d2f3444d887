#include "binding/op.h"
#include "probe/probe.h"

static pco::Tensors forward(const pco::Tensor& x) {
  pco::Tensor out = pco::allocate({2}, pco::DataType::INT64, x.place());
  pco::Op("probe").run({{"x", x}},
                       [&](auto device) { pco::probe::probe(device, pco::int64s(out)); });
  return {out};
}

PD_BUILD_OP(pco_probe).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(forward));
