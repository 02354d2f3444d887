// The kernels among which attention_cpu.cc and attention_gpu.cu choose.
#pragma once

#include "transformer/attention/attention.h"

namespace pco::transformer {

// On the CPU, a task has up to kCpuTileRows rows. With up to kFewRows, a kernel also runs the same
// task for the next heads, `n_head` in all.
constexpr int kCpuTileRows = 192, kFewRows = 16, kMaxHeadsTogether = 8;
constexpr int kCpuScratchBytes = 656 << 10;  // For each thread, from a multiple of 64 on.
using CpuKernel = void(const Attention&, const Splits&, const Task&, int n_head, void* scratch);
CpuKernel attend_avx2, attend_avx512;

void attend_fma(Gpu, const Attention&, const Splits&);
// These take 16-bit arrays of one type, whose heads start at multiples of 16 bytes.
void attend_mma(Gpu, const Attention&, const Splits&);
void attend_wgmma(Gpu, const Attention&,
                  const Splits&);  // Without a mask, and for heads of up to 128.

}  // namespace pco::transformer
