"""The passes of a cell that `rnnfuse.scan` has written, and the primitives that they call."""

import linecache
from functools import cache

import triton.language as tl

from rnnfuse.triton_kernels import numerics, unit
from rnnfuse.triton_kernels.language import DeviceFunction, device_function, divide, library


@cache
def passes(name: str, source: str) -> tuple[DeviceFunction, DeviceFunction]:
    path = f"<rnnfuse {name}>"
    # Triton reads a function's source from there.
    linecache.cache[path] = (len(source), None, source.splitlines(True), path)
    names = {"__name__": name, "tl": tl, "library": library, "divide": divide}
    names |= {"device_function": device_function}
    names |= {name: getattr(numerics, name) for name in ("sigmoid", "tanh", "zeros")}
    names |= {name: getattr(unit, name) for name in ("save", "emit", "refeed")}
    exec(compile(source, path, "exec"), names)
    return names["forward"], names["backward"]
