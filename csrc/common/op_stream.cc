// The one file that sees Paddle's GPU declarations. With them, its other headers would want those
// of cuBLAS and cuDNN, which a machine that can build and run this library need not have.
#ifdef PCO_WITH_GPU
#define PADDLE_WITH_CUDA

#include "paddle/phi/api/include/tensor.h"

namespace pco {

void* current_stream(const paddle::Tensor& tensor) { return tensor.stream(); }

}  // namespace pco
#endif
