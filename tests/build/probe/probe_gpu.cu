#include "gpu/launch.cuh"
#include "probe/probe.h"

namespace pco::probe {

__global__ void portable_kernel(int64_t* out, bool early) {
  gpu::wait_for_previous_kernel();
  out[0] = PCO_PTX, out[1] = early;
}

void probe(Gpu device, int64_t* out) {
#ifdef PCO_WITH_SM90
  if (gpu::is_sm90()) return probe_sm90(device, out);
#endif
  const bool early = gpu::compiled_arch(reinterpret_cast<const void*>(portable_kernel)) >= 90;
  gpu::launch(device, {1, 128}, portable_kernel, out, early);
}

}  // namespace pco::probe
