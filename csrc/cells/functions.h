// The primitives of rnnfuse/scan/compiler/expressions.py that built-in cells do without, for any
// value type. Include cpu/functions.h or cuda/functions.h first, which have them for the lanes of
// one.
#pragma once

#include "cells/tape.h"

namespace rnnfuse {

#define RNNFUSE_LANEWISE(name, expression)                                \
  template <class... V>                                                   \
  RNNFUSE_INLINE auto name(V... values) {                                 \
    return lanewise([](auto... lanes) { return expression; }, values...); \
  }
#define RNNFUSE_FUNCTION(name) RNNFUSE_LANEWISE(name, lane::name(lanes...))

RNNFUSE_LANEWISE(div, (... / lanes))
RNNFUSE_FUNCTION(mul)
RNNFUSE_FUNCTION(sqrt)
RNNFUSE_FUNCTION(exp)
RNNFUSE_FUNCTION(expm1)
RNNFUSE_FUNCTION(log)
RNNFUSE_FUNCTION(log1p)
RNNFUSE_FUNCTION(pow)
RNNFUSE_FUNCTION(fmod)
RNNFUSE_FUNCTION(erf)
RNNFUSE_FUNCTION(sin)
RNNFUSE_FUNCTION(cos)
RNNFUSE_FUNCTION(atan)
RNNFUSE_FUNCTION(floor)
RNNFUSE_FUNCTION(round)

#define RNNFUSE_SELECTION(name, comparison)                                              \
  template <class V>                                                                     \
  RNNFUSE_INLINE V name(V a, V b, V then, V otherwise) {                                 \
    auto choose = [](auto a, auto b, auto x, auto y) { return a comparison b ? x : y; }; \
    return lanewise(choose, a, b, then, otherwise);                                      \
  }

RNNFUSE_SELECTION(if_less, <)
RNNFUSE_SELECTION(if_at_most, <=)
RNNFUSE_SELECTION(if_equal, ==)

#undef RNNFUSE_LANEWISE
#undef RNNFUSE_FUNCTION
#undef RNNFUSE_SELECTION

}  // namespace rnnfuse
