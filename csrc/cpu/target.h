// Compiles the functions between two macros for more instructions than the build assumes. Include
// shared headers first: the linker keeps one copy of an inline function, and any CPU may run it.
#pragma once

#define PCO_AVX2 "avx2,fma,f16c"
#define PCO_AVX512 "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"

#define PCO_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define PCO_BEGIN_TARGET(features) \
  PCO_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PCO_END_TARGET PCO_PRAGMA(clang attribute pop)
#else
#define PCO_BEGIN_TARGET(features) PCO_PRAGMA(GCC push_options) PCO_PRAGMA(GCC target(features))
#define PCO_END_TARGET PCO_PRAGMA(GCC pop_options)
#endif
