"""The contract of a GPU kernel: what it is specialised on, and the memory it reads and writes.

Below, D is the number of directions, B the batch size and H the hidden width. State 0 has the
output's *width*, and the others H. Everything is dense. *Storage* is the input's dtype; *state* is
float32, or float64 for float64 input. Kernels use the caller's tensors where they are.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple, Protocol

import torch

from rnnfuse.backends.gpu.commands import Address, Arena, Command, EachStep, Number
from rnnfuse.cells.cell import Cell, Map
from rnnfuse.layer import Layer, LayerSpec


class Problem(NamedTuple):
    """What the choice of a kernel may depend on. Never the length."""

    cell: Cell
    hidden: int
    output_width: int
    dtype: torch.dtype
    tf32: bool
    batch: int
    directions: int
    device: torch.device

    @classmethod
    def of(cls, spec: LayerSpec) -> "Problem":
        return cls(
            cell=spec.cell,
            hidden=spec.hidden,
            output_width=spec.output_width,
            dtype=spec.dtype,
            tf32=spec.tf32,
            batch=spec.size,
            directions=spec.directions,
            device=spec.device,
        )

    def shape(self, entry: Map) -> tuple[int, int]:
        """Of a map's weights: the width of its result, and of its operand."""
        widths = self.hidden, self.output_width
        return widths[entry.narrow_result], widths[entry.narrow_operand]

    def alignment(self, dtype: torch.dtype) -> int:
        """The bytes that divide the address of every float that a kernel is handed."""
        return gcd(16, self.hidden * dtype.itemsize, self.output_width * dtype.itemsize)


def problem_of(layer: Layer) -> Problem:
    return Problem.of(LayerSpec.of(layer))


class EmittedColumns(NamedTuple):
    """Which slot of a row backward writes each adjoint and operand to; -1 for none."""

    adjoints: tuple[int, ...]
    operands: tuple[int, ...]
    width: int

    @classmethod
    def of(cls, cell: Cell, sums_vectors: bool) -> "EmittedColumns":
        """Only what is read afterwards. An operand that is on the tape is read there."""
        read = {*range(cell.inputs), *(entry.adjoint for entry in cell.maps)}
        if not sums_vectors:
            read |= {entry.adjoint for entry in cell.vectors}
        # Operands follow in the order of their maps, whose products can then be stacked.
        written = [cell.adjoints + m.operand for m in cell.maps if cell.taped[m.operand] < 0]
        order = [*sorted(read), *dict.fromkeys(written)]
        values = range(cell.adjoints + cell.operands)
        places = tuple(order.index(k) if k in order else -1 for k in values)
        return cls(places[: cell.adjoints], places[cell.adjoints :], len(order))


@dataclass(frozen=True)
class RecurrenceArgs:
    """One pass. Backward has the gradients of the states and sequences in their place.

    Sequence b has `lengths[b]` steps, or `STEPS`. At its step s it is at time t = s, or in a
    reversed direction t = length - 1 - s, and in row `offsets[t] + b` if there are offsets, else
    `t * time_stride + b * batch_stride`. Direction d is reversed if `reverse != (d == 1)`.

    In rows of padding a kernel reads nothing. It zeroes them in `emitted`, or going forward in
    `sequences` and the tape's operands. Any address in a list may turn out null.
    """

    problem: Problem
    backward: bool
    one_step: bool
    reverse: bool
    time_stride: Number
    batch_stride: Number
    offsets: Address | None  # int64 [steps]
    lengths: Address | None  # int64 [B], within [0, steps], in any order
    restarts: Address | None  # uint8 [rows, D]: enter in `cell.initial`; no gradient crosses
    dropout_mask: Address | None  # state [D, B, width]
    tape: Address | None  # storage [rows, D, cell.tape, H]; None in inference
    matrices: list[list[Address]]  # storage, for each direction and map
    vectors: list[list[Address]]  # storage [H], for each direction and vector; null is zero
    entering: list[Address]  # state or storage [D, B, width]; null is `cell.initial`, or zero
    leaving: list[Address]  # likewise, written
    sequences: list[Address]  # storage [rows, D, width]: of state 0, or of all

    inputs: Address | None = None  # forward: storage [rows, D, cell.inputs, H]
    shares_inputs: bool = False  # then those lack the D
    emitted: Address | None = None  # backward: storage [rows, D, EmittedColumns.width, H], written
    # Backward, if they are wanted and the kernel `sums_vectors`: shaped like `vectors`, written.
    vector_gradients: list[list[Address]] | None = None


def both_directions(by_direction: list[list[Address]]) -> list[Address]:
    """As a table of two rows, so that one kernel serves one direction and two."""
    return [*by_direction[0], *by_direction[-1]]


class Kernel(Protocol):
    """A recurrence for one `Problem`, or a smaller batch. All write the tape of `csrc/cells/`."""

    @property
    def name(self) -> str:
        """Backend, tier and tiling, such as `cuda/block rows=8`. Unique within a problem."""

    @property
    def sums_vectors(self) -> bool:
        """Whether it gives the gradients of biases and gains, or only writes their adjoints."""

    def commands(self, recurrence: RecurrenceArgs, scratch: Arena) -> list[Command | EachStep]:
        """Compiles and loads what they need. Each call gets its own `scratch`, uninitialised."""
