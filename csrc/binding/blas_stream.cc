#include "binding/blas_stream.h"

#ifdef PCO_WITH_GPU
#include <dlfcn.h>

#include "paddle/phi/api/include/context_pool.h"

#ifdef __HIP_PLATFORM_AMD__
using Handle = struct _rocblas_handle*;
constexpr char kGetStream[] = "rocblas_get_stream", kSetStream[] = "rocblas_set_stream";
#else
using Handle = struct cublasContext*;
constexpr char kGetStream[] = "cublasGetStream_v2", kSetStream[] = "cublasSetStream_v2";
#endif

// Paddle exports these, but its headers for them need those of cuBLAS and cuDNN. They are weak, so
// that the library also loads beside a Paddle that hides them.
namespace phi {
class GPUContext {
 public:
  using Visit = std::function<void(Handle)>;
  [[gnu::weak]] void CublasCall(const Visit&) const;
  [[gnu::weak]] void TensorCoreCublasCallIfAvailable(const Visit&) const;
};
namespace dynload {
[[gnu::weak]] void* GetCublasDsoHandle();
}
}  // namespace phi

namespace pco {
namespace {

const auto kCalls = {&phi::GPUContext::CublasCall,
                     &phi::GPUContext::TensorCoreCublasCallIfAvailable};

template <typename Stream, const char* kName>
void call(void* handle, Stream stream) {
  static void* const function = dlsym(phi::dynload::GetCublasDsoHandle(), kName);
  reinterpret_cast<int (*)(void*, Stream)>(function)(handle, stream);
}

}  // namespace

bool BlasOnStream::waits() {
  bool is_hidden = !phi::dynload::GetCublasDsoHandle;
  for (const auto with_handle : kCalls) is_hidden = is_hidden || !with_handle;
  return is_hidden;
}

BlasOnStream::BlasOnStream(Gpu device, const paddle::Place& place) : waits_(waits()) {
  if (waits_) {
    wait_for_gpu();
    return;
  }
  const auto* context = reinterpret_cast<const phi::GPUContext*>(
      paddle::experimental::DeviceContextPool::Instance().Get(place));
  for (const auto with_handle : kCalls) {
    (context->*with_handle)([&](Handle handle) {
      void* before = device.stream;
      call<void**, kGetStream>(handle, &before);
      if (before == device.stream) return;
      call<void*, kSetStream>(handle, device.stream);
      moved_.emplace_back(handle, before);
    });
  }
}

BlasOnStream::~BlasOnStream() {
  for (const auto& [handle, stream] : moved_) call<void*, kSetStream>(handle, stream);
  if (waits_) wait_for_gpu();
}

}  // namespace pco
#else
pco::BlasOnStream::~BlasOnStream() = default;
#endif
