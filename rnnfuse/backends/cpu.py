"""The `cpu` backend: hands a layer to the C++ time loops in `csrc/cpu/`.

They compute in float32 or float64, and widen 16-bit tensors as they read them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rnnfuse import _cpu
from rnnfuse.backends import cpu_compiler
from rnnfuse.cells import Cell
from rnnfuse.layer import (
    KERNEL_DTYPES,
    Backend,
    BackendUnavailable,
    Layer,
    LayerSpec,
    state_dtype,
)
from rnnfuse.layer.quantised import DTYPES, Packing
from rnnfuse.layer.tensors import reader


def instruction_sets() -> list[str]:
    """Those that this processor has and the extension was built for, best first."""
    return list(_cpu.vector_bytes)


def release_memory() -> None:
    """Return idle tapes and this thread's scratch space to the system."""
    _cpu.release_memory()


def unavailable(device: torch.device) -> str | None:
    return None if device.type == "cpu" else f"it takes CPU tensors, and these are on {device}"


class Division(NamedTuple):
    """How threads share a call. `csrc/cpu/schedule.h` has the terms."""

    groups: int  # by direction
    shards: int  # by batch, within a group
    members: int  # by hidden unit, within a shard
    producers: int = 0  # 1 if each worker has a second thread for the input product


class CpuBackend(Backend):
    """Prepares layers for the time loops of one instruction set."""

    bounded = True
    interceptor: Callable[[bytes, list[object]], None] | None = None  # as in csrc/cpu/layer.h

    def __init__(
        self, isa: str | None = None, division: Division | None = None, fused_dot: bool = True
    ) -> None:
        """By default the best instruction set, and the division that the cost model prefers.

        Without `fused_dot`, it runs as on a processor with no dot product for int8 or bfloat16.
        """
        self.isa = isa or instruction_sets()[0]
        if self.isa not in instruction_sets():
            raise BackendUnavailable(f"this processor has {instruction_sets()}, not {isa}")
        self.vector_bytes = _cpu.vector_bytes[self.isa]
        self.fused_dot = _cpu.fused_dots.get(self.isa) if fused_dot else None
        self.bfloat_dot = fused_dot and self.isa in _cpu.bfloat_dots
        self._division = division

    def prepare(self, spec: LayerSpec) -> "CpuKernels":
        generated = spec.cell.generated
        input_matrix, matrices = self._matrices(spec.packing)
        native = _cpu.PreparedLayer(
            reader,
            spec,
            cell=0 if generated else list(_cpu.layouts).index(spec.cell.name),
            generated=cpu_compiler.load(generated.cpp, spec.dtype, self.isa) if generated else 0,
            dtype=KERNEL_DTYPES.index(spec.dtype),
            input_matrix=input_matrix,
            matrices=matrices,
            fused_dot=self._uses_dot(spec.packing.recurrent if spec.packing else spec.dtype),
            tape_width=self._tape_width(spec.cell, spec.directions, spec.hidden, spec.dtype),
            instruction_set=instruction_sets().index(self.isa),
            division=self._division,
            interceptor=self.interceptor,
        )
        return CpuKernels(native)

    def explain(self, layer: Layer) -> str:
        spec = LayerSpec.of(layer)
        native, weights = self.prepare(spec).native, ""
        if spec.packing:
            dot = f" on {self.fused_dot}" if self.fused_dot else ""
            weights = (
                f"int8 weights{dot}, "
                if spec.packing.recurrent == torch.int8
                else "float16 weights, "
            )
        division = native.divide(torch.get_num_threads(), layer.batch.steps, len(layer.x))
        *counts, producers = division
        shares = zip(("directions", "batch", "hidden units"), counts, strict=True)
        parts = [f"the {what} {ways} ways" for what, ways in shares if ways > 1]
        split = " and ".join(parts + ["the input product from the steps"] * producers)
        return f"cpu/{self.isa}, {weights}" + (
            f"threads splitting {split}" if split else "one thread"
        )

    def empty_tape(self, layer: Layer) -> list[Tensor]:
        x = layer.x
        width = self._tape_width(layer.cell, layer.directions, layer.hidden, x.dtype)
        return [x.new_empty(x.shape[0], width)]

    def exercise(self, dtype: torch.dtype) -> int:
        """Multiplies at this core's peak rate for `dtype`, and returns the number of operations."""
        is_int8, isa = dtype == torch.int8, instruction_sets().index(self.isa)
        kernel_dtype = KERNEL_DTYPES.index(torch.float32 if is_int8 else dtype)
        return _cpu.exercise(isa, kernel_dtype, int(is_int8), self._uses_dot(dtype))

    def _uses_dot(self, dtype: torch.dtype) -> bool:
        return bool({torch.int8: self.fused_dot, torch.bfloat16: self.bfloat_dot}.get(dtype))

    def _matrices(self, packing: Packing | None) -> tuple[int, int]:
        """The input matrix's and the others', as in `csrc/cpu/call.h`."""
        if packing is None:
            return 0, 0
        if packing.lanes * 4 != self.vector_bytes:
            raise ValueError(f"the weights were not packed for {self.isa}")
        return 1 + DTYPES.index(packing.input), 1 + DTYPES.index(packing.recurrent)

    def _tape_width(self, cell: Cell, directions: int, hidden: int, dtype: torch.dtype) -> int:
        lanes = self.vector_bytes // state_dtype(dtype).itemsize
        return directions * cell.tape * ((hidden + lanes - 1) // lanes * lanes)


class CpuKernels:
    """Both passes are native, in `csrc/cpu/layer.h`."""

    def __init__(self, native: _cpu.PreparedLayer) -> None:
        self.native = native
        self.forward = native.forward_pass()
        self.backward = native.backward_pass()
