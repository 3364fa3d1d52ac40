// The functions of cells/functions.h, on scalars: CUDA's own, at full precision.
#pragma once

#include "cuda/math.h"

namespace rnnfuse::lane {

// Rounded as PyTorch rounds it. Fused with a following sum, a * a - a * a would not be zero.
#ifdef __CUDA_ARCH__
RNNFUSE_INLINE float mul(float a, float b) { return __fmul_rn(a, b); }
RNNFUSE_INLINE double mul(double a, double b) { return __dmul_rn(a, b); }
#else
template <class T>
RNNFUSE_INLINE T mul(T a, T b) {
  volatile T product = a * b;
  return product;
}
#endif

#define RNNFUSE_LIBRARY(name, function)                \
  template <class... Rest>                             \
  RNNFUSE_INLINE float name(float x, Rest... rest) {   \
    return ::function##f(x, rest...);                  \
  }                                                    \
  template <class... Rest>                             \
  RNNFUSE_INLINE double name(double x, Rest... rest) { \
    return ::function(x, rest...);                     \
  }

RNNFUSE_LIBRARY(sqrt, sqrt)
RNNFUSE_LIBRARY(exp, exp)
RNNFUSE_LIBRARY(expm1, expm1)
RNNFUSE_LIBRARY(log, log)
RNNFUSE_LIBRARY(log1p, log1p)
RNNFUSE_LIBRARY(pow, pow)
RNNFUSE_LIBRARY(fmod, fmod)
RNNFUSE_LIBRARY(erf, erf)
RNNFUSE_LIBRARY(sin, sin)
RNNFUSE_LIBRARY(cos, cos)
RNNFUSE_LIBRARY(atan, atan)
RNNFUSE_LIBRARY(floor, floor)
RNNFUSE_LIBRARY(round, rint)
#undef RNNFUSE_LIBRARY

}  // namespace rnnfuse::lane
