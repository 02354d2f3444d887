#include "gpu/for_each.cuh"
#include "models/steps.h"

namespace pco::models {
namespace {

// For each element of the result. Its reads are scattered, but it runs only while a model loads.
struct ConvertElement {
  Floats from, to;
  Divisor height, width;

  __device__ void operator()(int64_t i) const {
    const int64_t out_row = height.divide(i), row = i - out_row * height.value();
    const int64_t matrix = width.divide(out_row), column = out_row - matrix * width.value();
    to.set(i, from.get<float>((matrix * height.value() + row) * width.value() + column));
  }
};

}  // namespace

void convert(Gpu device, const Convert& work) {
  for_each(device, work.n_matrix * work.height * work.width,
           ConvertElement{work.from, work.to, Divisor(work.height), Divisor(work.width)});
}

// Without these, hipcc's clang leaves the kernels of the two steps undefined.
template struct Join<uint16_t>;
template struct Join<Bytes16>;

}  // namespace pco::models

template void pco::for_each(Gpu, int64_t, const models::Embed&);
template void pco::for_each(Gpu, int64_t, const models::ScaleAdd&);
template void pco::for_each(Gpu, int64_t, const models::Join<uint16_t>&);
template void pco::for_each(Gpu, int64_t, const models::Join<Bytes16>&);
template void pco::for_each(Gpu, int64_t, const models::Advance&);
