// Paddle's BLAS on a GPU stays on the stream of the process's first matmul, whichever is current.
#pragma once

#include "binding/tensors.h"

namespace pco {

// For a scope, makes Paddle's BLAS run on the op's stream.
class BlasOnStream {
 public:
  BlasOnStream(Cpu, const paddle::Place&) {}
  BlasOnStream(Gpu, const paddle::Place&);
  ~BlasOnStream();
  BlasOnStream(const BlasOnStream&) = delete;
  BlasOnStream& operator=(const BlasOnStream&) = delete;

  // Whether it must wait for the GPU instead, because this Paddle hides its BLAS handles.
  static bool waits();

 private:
  std::vector<std::pair<void*, void*>> moved_;  // Handles, and the streams that they had.
  bool waits_ = false;
};

}  // namespace pco
