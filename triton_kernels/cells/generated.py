"""The passes of a cell that `rnnfuse.scan` has written, and the primitives that they call."""

from functools import cache

import triton.language as tl

from rnnfuse.triton_kernels import numerics, unit
from rnnfuse.triton_kernels.language import (
    DeviceFunction,
    definitions,
    device_function,
    divide,
    library,
)


@cache
def passes(source: str) -> tuple[DeviceFunction, DeviceFunction]:
    names = {"tl": tl, "library": library, "divide": divide}
    names |= {"device_function": device_function}
    names |= {name: getattr(numerics, name) for name in ("sigmoid", "tanh", "zeros")}
    names |= {name: getattr(unit, name) for name in ("save", "emit", "refeed")}
    defined = definitions(source, names)
    return defined["forward"], defined["backward"]
