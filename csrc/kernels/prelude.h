// Everything that lanes.h and loops.h include. An isa_*.cpp file includes this before it raises
// the compiler's target, so that no shared inline function is built with newer instructions.
#pragma once

#include <cfloat>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/kernels.h"

#define RINGREDUCE_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define RINGREDUCE_BEGIN_TARGET(features) \
  RINGREDUCE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define RINGREDUCE_END_TARGET RINGREDUCE_PRAGMA(clang attribute pop)
#else
#define RINGREDUCE_BEGIN_TARGET(features) \
  RINGREDUCE_PRAGMA(GCC push_options) RINGREDUCE_PRAGMA(GCC target(features))
#define RINGREDUCE_END_TARGET RINGREDUCE_PRAGMA(GCC pop_options)
#endif
