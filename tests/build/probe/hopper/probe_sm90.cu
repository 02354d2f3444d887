#include "gpu/launch.cuh"
#include "probe/probe.h"

namespace pco::probe {

__global__ void hopper_kernel(int64_t* out, bool early) {
  gpu::wait_for_previous_kernel();
  asm volatile("wgmma.fence.sync.aligned;");  // It compiles for sm_90a alone.
  out[0] = 0x90a, out[1] = early;
}

void probe_sm90(Gpu device, int64_t* out) {
  const bool early = gpu::compiled_arch(reinterpret_cast<const void*>(hopper_kernel)) >= 90;
  gpu::launch(device, {1, 128}, hopper_kernel, out, early);
}

}  // namespace pco::probe
