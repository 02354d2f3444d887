// The one file that sees Paddle's GPU declarations. With them, its other headers would want those
// of cuBLAS, cuDNN and Thrust, which a machine that can build and run this library need not have.
#ifdef PCO_WITH_GPU
#include "paddle/phi/common/data_type.h"

#ifdef __HIP_PLATFORM_AMD__
#define PADDLE_WITH_HIP
#else
#define PADDLE_WITH_CUDA
#endif

#include "paddle/phi/api/include/tensor.h"

namespace pco {

void* current_stream(const paddle::Tensor& tensor) { return tensor.stream(); }

}  // namespace pco
#endif
