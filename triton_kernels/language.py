"""The few primitives that differ between a GPU and Triton's interpreter."""

import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import triton

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from rnnfuse.triton_kernels import on_interpreter as primitives
else:
    from rnnfuse.triton_kernels import on_gpu as primitives  # type: ignore[no-redef]

convert = primitives.convert
divide = primitives.divide
dot = primitives.dot
exp = primitives.exp
hardware_reciprocal = primitives.hardware_reciprocal
hardware_tanh = primitives.hardware_tanh
prefetch_to_l2 = primitives.prefetch_to_l2
largest = primitives.largest
library = primitives.library
max_over = primitives.max_over
sum_over = primitives.sum_over
once = primitives.once
precise_tanh = primitives.precise_tanh
trip_count = primitives.trip_count

DeviceFunction = Callable[..., Any]


def definitions(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """Runs generated source with these globals, and returns them with what it has defined."""
    name = f"generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    path = f"<rnnfuse {name}>"
    # Triton reads a function's source from there.
    linecache.cache[path] = len(source), None, source.splitlines(True), path
    names = names | {"__name__": name}
    exec(compile(source, path, "exec"), names)
    return names


def device_function(function: DeviceFunction) -> DeviceFunction:
    """`triton.jit` for a function that only kernels call.

    The interpreter patches all of `triton.language` again at each call of a jitted function, which
    takes far longer than the function. Inside a kernel it is already patched.
    """
    return function if INTERPRETED else triton.jit(function)
