"""The primitives of the loop-nest kernels that `rnnfuse.scan` writes.

Integers have 64 bits and wrap around, as PyTorch's do. Each function gives a harmless value for any
argument, since it also meets padding.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl

from rnnfuse.triton_kernels.language import (
    definitions,
    device_function,
    divide,
    exp,
    library,
    max_over,
    precise_tanh,
    sum_over,
    trip_count,
)


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    one = tl.full(x.shape, 1, x.dtype)
    return divide(one, one + exp(-x))


@device_function
def max_or_nan_over(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Triton's own maximum passes over NaN."""
    nan = sum_over(tl.where(x == x, 0, x), AXIS)
    return tl.where(nan == nan, max_over(x, AXIS), nan)


@device_function
def int_min(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@device_function
def int_max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@device_function
def int_less(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a < b).to(tl.int64)


@device_function
def int_equal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a == b).to(tl.int64)


@device_function
def int_where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition != 0, a, b)


@device_function
def int_wrap(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Into the range of a narrower type."""
    return ((value - least) & (most - least)) + least


@device_function
def int_floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's `//` truncates. It is undefined for 0, and for the least integer over -1."""
    divisor = tl.where((b == 0) | (b == -1), 1, b)
    is_rounded_up = (a % divisor != 0) & ((a < 0) != (b < 0))
    return tl.where(b == -1, 0 - a, a // divisor - is_rounded_up.to(tl.int64))


@device_function
def int_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - int_floor_divide(a, b) * b


@device_function
def in_range(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where((index >= 0) & (index < size), index, 0)


@device_function
def to_int(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 2.0**63, x, -(2.0**63)).to(tl.int64)


@device_function
def is_given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@device_function
def report(failed: tl.tensor, is_bad: tl.tensor) -> None:
    """Any number of threads may write the flag, since they all write the same value."""
    tl.store(failed + tl.full(is_bad.shape, 0, tl.int32), 1, is_bad)


@cache
def kernels(source: str) -> dict[str, Any]:
    """What the source defines, by name. It can call all that this file has."""
    names = {"triton": triton, "library": library, "tanh": precise_tanh, "trip_count": trip_count}
    return definitions(source, globals() | names)
