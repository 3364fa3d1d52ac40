"""The primitives of `language.py`, compiled."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

library = libdevice


@triton.jit
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own float32 division is approximate."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.dot(a, b, total, input_precision=S.precision, out_dtype=S.carried)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return libdevice.exp(x)


@triton.jit
def hardware_reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def hardware_tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def once() -> tl.tensor:
    """A trip count of 1 that Triton cannot see and LLVM can."""
    return tl.minimum(tl.num_programs(0), 1)


@triton.jit
def precise_tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@triton.jit
def prefetch_to_l2(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def trip_count(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    return tl.max(x)


@triton.jit
def max_over(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(x, AXIS, keep_dims=True)


@triton.jit
def sum_over(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The axis is kept."""
    return tl.sum(x, AXIS, keep_dims=True)
