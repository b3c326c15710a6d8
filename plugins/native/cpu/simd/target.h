// The headers in this folder are written once, and compiled by each instruction set's file. That file defines kLanes,
// includes vectors.h, defines what the others name as theirs to give, and includes those, all in an unnamed namespace.
//
// It names its instructions with these macros and not with a flag. A flag would reach the standard library's inline
// functions too, and the linker might then give such a copy to the code that runs on every CPU. For another
// architecture, the file is empty.
#pragma once

#include "cpu/kernels.h"

#define BNNRT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BNNRT_BEGIN_TARGET(features) \
  BNNRT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define BNNRT_END_TARGET BNNRT_PRAGMA(clang attribute pop)
#else
#define BNNRT_BEGIN_TARGET(features) BNNRT_PRAGMA(GCC push_options) BNNRT_PRAGMA(GCC target(features))
#define BNNRT_END_TARGET BNNRT_PRAGMA(GCC pop_options)
#endif

// For a loop over registers, which stay registers only if it is unrolled.
#define BNNRT_UNROLL BNNRT_PRAGMA(GCC unroll 16)
