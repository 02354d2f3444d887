// Macros for code that the host's compiler, nvcc and hipcc all compile.
#pragma once

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_runtime.h>
#endif

#if defined(__HIPCC__) || defined(__CUDACC__)
#define PCO_HOST_DEVICE __host__ __device__ inline __attribute__((always_inline))
#else
#define PCO_HOST_DEVICE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define PCO_DEVICE_PASS
#endif

// Whether features that only NVIDIA has may be used. Building with PCO_PORTABLE turns them off, so
// that the code which ROCm gets can be tested on an NVIDIA GPU.
#if defined(__CUDACC__) && !defined(__HIPCC__) && !defined(PCO_PORTABLE)
#define PCO_NVIDIA
#endif

// The NVIDIA architecture that this pass compiles for, such as 900, and otherwise 0. Code under
// `#if PCO_PTX` has a portable form beside it that gives the same bits.
#if defined(PCO_NVIDIA) && defined(__CUDA_ARCH__)
#define PCO_PTX __CUDA_ARCH__
#else
#define PCO_PTX 0
#endif
