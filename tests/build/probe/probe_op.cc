#include "binding/register.h"
#include "probe/probe.h"

constexpr pco::Op kProbe("probe");

static pco::Tensors forward(const pco::Tensor& x) {
  pco::Tensor out = pco::allocate({2}, pco::DataType::INT64, x.place());
  kProbe.run({{"x", x}}, [&](auto device) { pco::probe::probe(device, pco::int64s(out)); });
  return {out};
}

PD_BUILD_OP(pco_probe).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PCO_KERNEL(kProbe, forward));
